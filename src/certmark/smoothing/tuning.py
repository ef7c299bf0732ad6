"""Choosing the batch size and the use of threads by timing them. Neither changes the noise."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from certmark.models.client import Client
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.noise import GridSampler
from certmark.smoothing.counters import Chunk, HostCounter, VoteCounter

_SECONDS_PER_TRIAL = 0.15
_MOST_PIXELS = 2**18
_CLEAR_WIN = 1.03  # a short timing is noisy, so the usual choice stands unless it is beaten


def fastest(usual: VoteCounter) -> VoteCounter:
    """Only a graph is timed: anything else might be charged for by the query. Under splitting
    noise, which has no α, even the rounding of each vote must stay as it is."""
    if type(usual) is not HostCounter or (graph := usual.client.runtime.graph) is None:
        return usual
    if not isinstance(usual.sampler, GridSampler):
        return usual
    # A larger batch of large images is no faster, and trying one would raise the peak memory.
    most = min(usual.capacity, max(usual.batch_size, _MOST_PIXELS // math.prod(usual.shape)))
    sizes = {min(most, max(1, usual.batch_size * eighths // 8)) for eighths in (1, 3, 32)}
    candidates = [replace(usual, batch_size=size) for size in sorted(sizes - {usual.batch_size})]
    if usual.workers > 1:
        shared = replace(usual.client.model, runtime=OnnxRuntime(graph, usual.workers))
        candidates.append(replace(usual, client=Client(shared)))
    rates = [(draws_per_second(usual) * _CLEAR_WIN, usual)]
    rates += [(draws_per_second(counter), counter) for counter in candidates]
    return max(rates, key=lambda entry: entry[0])[1]


def draws_per_second(counter: HostCounter, seconds: float = _SECONDS_PER_TRIAL) -> float:
    load = [Chunk(np.full(counter.shape, 128, np.uint8), 0, counter.capacity)]

    def work(_: int) -> float:
        counter.count(load)  # the first call at a size plans its memory
        start, draws = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            counter.count(load)
            draws += counter.capacity
        return draws / elapsed

    with ThreadPoolExecutor(counter.workers) as pool:
        return sum(pool.map(work, range(counter.workers)))
