"""Choosing the batch size and the use of threads by timing them. Neither changes the noise."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from certmark.models.onnx_graph import OnnxBackend
from certmark.smoothing.voters import Chunk, HostVoter

_SECONDS_PER_TRIAL = 0.15
_MOST_PIXELS = 2**18
_CLEAR_WIN = 1.03  # a short timing is noisy, so the usual choice stands unless it is beaten


def fastest(usual: HostVoter) -> HostVoter:
    # A larger batch of large images is no faster, and trying one would raise the peak memory.
    most = min(usual.capacity, max(usual.batch_size, _MOST_PIXELS // math.prod(usual.shape)))
    sizes = {min(most, max(1, usual.batch_size * eighths // 8)) for eighths in (1, 3, 32)}
    candidates = [replace(usual, batch_size=size) for size in sorted(sizes - {usual.batch_size})]
    backend = usual.classifier.backend
    if isinstance(backend, OnnxBackend) and backend.workers > 1:
        shared = OnnxBackend(backend.graph, threads_per_call=backend.workers)
        candidates.append(replace(usual, classifier=usual.classifier.with_backend(shared)))
    rates = [(draws_per_second(usual) * _CLEAR_WIN, usual)]
    rates += [(draws_per_second(voter), voter) for voter in candidates]
    return max(rates, key=lambda entry: entry[0])[1]


def draws_per_second(voter: HostVoter, seconds: float = _SECONDS_PER_TRIAL) -> float:
    load = [Chunk(np.full(voter.shape, 128, np.uint8), 0, voter.capacity)]

    def work(_: int) -> float:
        voter.count(load)  # the first call at a size plans its memory
        start, draws = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            voter.count(load)
            draws += voter.capacity
        return draws / elapsed

    with ThreadPoolExecutor(voter.workers) as pool:
        return sum(pool.map(work, range(voter.workers)))
