"""How long jobs will take, from a timing of each network on this device."""

import time
from collections import Counter
from collections.abc import Sequence

import torch

from certmark.data.images import Shape
from certmark.devices import choose_device, seeded
from certmark.models.architectures import build
from certmark.recipes.lab import Job, Lab

_SECONDS_FOR_ANY_JOB = 1.5
_SECONDS_OF_TIMING = 0.2


def estimate_seconds(jobs: Sequence[Job], lab: Lab) -> float:
    images: Counter[tuple[str, Shape]] = Counter()
    for each in (each for job in jobs for each in job.passes(lab)):
        images[each.arch, lab.open(each.data).train.shape] += round(each.images)
    device = choose_device(lab.device)
    computing = sum(count * _seconds_an_image(*kind, device) for kind, count in images.items())
    return computing + _SECONDS_FOR_ANY_JOB * len(jobs)


def _seconds_an_image(arch: str, shape: Shape, device: torch.device) -> float:
    with seeded(0):
        network = build(arch, shape, 10).to(device)
    batch = torch.zeros(8 if device.type == "cpu" else 256, *shape, device=device)
    with torch.no_grad():
        network(batch).sum().item()  # the first call is slow; `item` waits for a GPU
        start, done = time.perf_counter(), 0
        while not done or time.perf_counter() - start < _SECONDS_OF_TIMING:
            network(batch).sum().item()
            done += len(batch)
    return (time.perf_counter() - start) / done
