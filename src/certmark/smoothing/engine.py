"""Running many images' stopping rules at once, so that every batch is full and every core busy.

Noise is indexed by run, image and draw. So a verdict does not depend on which images share a
batch, on the number of threads, or on whether the run was interrupted.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.noise.grid import grid_levels
from certmark.randomness import derive_seed
from certmark.smoothing.counters import Chunk, VoteCounter
from certmark.stats.stopping import Sampling, Verdict, Votes


class Job(NamedTuple):
    place: int
    """Which of the run's images it is."""
    image: Batch
    sampling: Sampling[Verdict]
    secret: bytes
    """Its noise follows from this and its place."""


@dataclass
class _Tally:
    index: int
    image: NDArray[np.uint8] | Batch
    sampling: Sampling[Verdict]
    secret: bytes
    wanted: int
    """Draws that the rule has asked for so far; `sent` and `counted` follow it."""
    sent: int = 0
    counted: int = 0
    votes: Votes = field(default_factory=Votes)


def sample_all(
    jobs: Iterable[Job], counter: VoteCounter, most_open: int | None = None
) -> Iterator[tuple[int, Verdict]]:
    """Each job's index and verdict, as it finishes. At most `most_open` are under way at once."""
    waiting, under_way = (_start(*job) for job in jobs), 0
    ready: deque[_Tally] = deque()
    running: deque[tuple[list[tuple[_Tally, Chunk]], Future[list[Votes]]]] = deque()

    def next_load() -> list[tuple[_Tally, Chunk]]:
        """Images under way come first, so that an interruption loses little."""
        nonlocal under_way
        load, room = [], counter.room
        while room > 0:
            if not ready:
                if under_way == most_open or (new := next(waiting, None)) is None:
                    break
                ready.append(new)
                under_way += 1
            tally = ready[0]
            draws = min(counter.capacity, tally.wanted - tally.sent)
            if draws > room:
                break
            seed = derive_seed(tally.secret, tally.index, tally.sent, bits=128)
            load.append((tally, Chunk(tally.image, seed, draws, tally.sent)))
            tally.sent, room = tally.sent + draws, room - draws
            if tally.sent == tally.wanted:
                ready.popleft()
        return load

    threaded = counter.workers > 1
    pool = ThreadPoolExecutor(counter.workers)
    try:
        while True:
            while len(running) < (3 * counter.workers if threaded else 1) and (load := next_load()):
                chunks = [chunk for _, chunk in load]
                if threaded:
                    future = pool.submit(counter.count, chunks)
                else:  # a user's function or CUDA context may be tied to this thread
                    future = Future()
                    future.set_result(counter.count(chunks))
                running.append((load, future))
            if not running:
                return
            load, future = running.popleft()
            for (tally, chunk), votes in zip(load, future.result(), strict=True):
                tally.votes.update(votes)
                tally.counted += chunk.draws
                if tally.counted < tally.wanted:
                    continue
                try:
                    tally.wanted += tally.sampling.send(tally.votes)
                except StopIteration as done:
                    under_way -= 1
                    yield tally.index, done.value
                else:
                    tally.votes = Votes()
                    ready.appendleft(tally)
    finally:
        pool.shutdown(cancel_futures=True)


def _start(index: int, image: Batch, sampling: Sampling[Verdict], secret: bytes) -> _Tally:
    levels = grid_levels(image)
    return _Tally(index, image if levels is None else levels, sampling, secret, next(sampling))
