"""Certifying on a GPU: draws a second, and their share of the card's bfloat16 matrix rate.

python benchmarks/gpu.py [--models resnet20:32 resnet50:224] [--device cpu]

The weights are random, since speed does not depend on them. certmark runs modules eagerly: the
other rows show what compilation and CUDA graphs would add. The goal is 60%.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from certmark.devices import choose_device
from certmark.errors import CertmarkError
from certmark.models.architectures import build
from certmark.models.canaries import fixed_canaries
from certmark.models.client import Client
from certmark.models.loading import as_classifier
from certmark.noise import parse_noise, sampler_for
from certmark.smoothing.counters import Chunk, DeviceCounter

FORMS = {
    "eager float32": ("float32", None),
    "eager bfloat16": ("bfloat16", None),
    "compiled bfloat16": ("bfloat16", "default"),
    "compiled with graphs": ("bfloat16", "reduce-overhead"),
}
WARM_UP = 3  # calls: one compiles, and the next two record a graph
LAST_START = 300  # seconds after which no compilation begins, so that `make gpu` ends in time


def calls_per_second(work: Callable[[], object], seconds: float) -> float:
    """`work` must wait for the device."""
    for _ in range(WARM_UP):
        work()
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < start + seconds:
        work()
        calls += 1
    return calls / (time.perf_counter() - start)


def matrix_rate(device: torch.device, seconds: float) -> float:
    side, products = (8192, 20) if device.type == "cuda" else (512, 1)
    matrix = torch.randn(side, side, device=device).bfloat16()

    def work() -> float:
        return [(matrix @ matrix)[0, 0] for _ in range(products)][-1].item()

    return 2 * side**3 * products * calls_per_second(work, seconds)


def rows(name: str, device: torch.device, peak: float, seconds: float, end: float) -> Iterator[str]:
    architecture, side = name.split(":")
    shape, sampler = (3, int(side), int(side)), sampler_for(parse_noise("gaussian:0.25"))
    torch.manual_seed(0)
    module = build(architecture, shape, 10).eval()
    with FlopCounterMode(display=False) as flops:
        module(torch.zeros(1, *shape))
    model = as_classifier(module, str(device))
    for form, (precision, mode) in FORMS.items():
        if mode and time.monotonic() > end:
            yield f"{form:22} not run, for want of time"
            continue
        client = Client(replace(model, runtime=model.runtime.in_precision(precision)))
        client.query(fixed_canaries(shape))
        counter = DeviceCounter(client, sampler, shape)
        chunk = Chunk(np.full(shape, 128, np.uint8), 0, counter.capacity)
        if mode:
            torch.compiler.reset()
            client.model.module.compile(mode=mode, dynamic=False)
        rate = chunk.draws * calls_per_second(lambda c=counter, k=chunk: c.count([k]), seconds)
        share = rate * flops.get_total_flops() / peak
        yield f"{form:22} {rate:11,.0f} draws a second at batch {chunk.draws:,}: {share:.1%}"
    rate = chunk.draws * calls_per_second(lambda: counter.noisy(chunk).max().item(), seconds)
    yield f"{'the noise alone':22} {rate:11,.0f} draws a second"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet20:32", "resnet50:224"])
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--seconds", type=float, default=3, help="for each timing")
    given, end = parser.parse_args(), time.monotonic() + LAST_START
    try:
        device = choose_device(given.device)
    except CertmarkError as error:
        parser.error(str(error))
    peak = matrix_rate(device, given.seconds)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{card}, PyTorch {torch.__version__}: {peak / 1e12:.3g} TFLOP/s in bfloat16")
    for name in given.models:
        for row in rows(name, device, peak, given.seconds, end):
            print(f"{name:14} {row}", flush=True)


if __name__ == "__main__":
    main()
