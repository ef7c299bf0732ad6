"""Where a draw's time goes, and how near the machine's matrix-product rate the loop comes.

python benchmarks/inner_loop.py MODEL [--weights FILE] --sigma 0.25 [--input-shape C,H,W]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from certmark.smoothing.voters import HostVoter
from torch.utils.flop_counter import FlopCounterMode

import certmark
from certmark.noise import parse_noise
from certmark.noise.grid import GridSampler
from certmark.smoothing.smoothed import Smoothed
from certmark.smoothing.tuning import draws_per_second, fastest


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def matrix_product_rate() -> float:
    """Float32 operations a second, by the better of NumPy's and PyTorch's libraries."""
    matrix = torch.rand(3072, 3072)
    seconds = min(
        best_seconds(lambda each=each: each @ each, 6) for each in (matrix, matrix.numpy())
    )
    return 2 * len(matrix) ** 3 / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--input-shape", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--sigma", type=float, required=True)
    given = parser.parse_args()
    model = certmark.load_model(given.model, weights=given.weights, input_shape=given.input_shape)
    shape, sampler = model.spec.input_shape, GridSampler(parse_noise(f"gaussian:{given.sigma}"))
    with FlopCounterMode(display=False) as counter:
        model.module.eval()(torch.zeros(1, *shape))

    graph = Smoothed(model, sampler, shape).classifier
    voter = fastest(HostVoter(graph, sampler, shape, graph.batch_size(int(np.prod(shape)))))
    rate = draws_per_second(voter, seconds=5)
    noisy, image = np.empty((voter.capacity, *shape), np.float32), np.zeros(shape, np.uint8)
    noise = best_seconds(lambda: sampler.fill(noisy, image, 0), 200) / len(noisy)
    reached, peak = rate * counter.get_total_flops(), matrix_product_rate()
    print(f"{rate:,.0f} draws a second, at batch {voter.batch_size} on {voter.workers} threads")
    share = noise * rate / voter.workers
    print(f"noise: {noise / image.size * 1e9:.1f} ns a pixel, {share:.0%} of the time")
    print(f"{reached / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s, or {reached / peak:.0%}")


if __name__ == "__main__":
    main()
