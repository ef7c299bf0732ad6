"""Running many images' stopping rules at once, so that every batch is full and every core busy.

Every image gets its first look before any gets a second. Then the draws go to the image where they
are worth most. Noise is indexed by run, image and draw. So a verdict does not depend on that order,
on which images share a batch, on the number of threads, or on whether the run was interrupted.
"""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.errors import InputError
from certmark.noise.grid import grid_levels
from certmark.randomness import derive_seed
from certmark.smoothing.counters import Chunk, VoteCounter
from certmark.stats.stopping import Pause, Sampling, Verdict, Votes


class Job(NamedTuple):
    place: int
    """Which of the run's images it is."""
    image: Batch | Callable[[], Batch]
    """Or what reads it, so that it need not be held while it waits."""
    sampling: Sampling[Verdict]
    secret: bytes
    """Its noise follows from this and its place."""
    earlier: Sequence[Votes] = ()
    """The `votes` that an earlier run left."""


class Standing(NamedTuple):
    """What an image's votes have proved so far."""

    place: int
    verdict: Verdict
    draws: int
    votes: tuple[Votes, ...] | None
    """Those of each of the rule's requests, of which the last may be short. None: it is done."""


class _Tally:
    def __init__(self, job: Job) -> None:
        self.job, self.verdict, self.done = job, Verdict(None, 0.0, 0), False
        self.worth: float | None = None
        self.wanted, self.counted = next(job.sampling), 0
        self._votes, self._pixels = [Votes()], list[NDArray[np.uint8] | Batch]()
        for votes in job.earlier:
            if not self.done:
                self.take(votes)
        self.sent = self.counted

    def next_chunk(self, draws: int) -> Chunk:
        if not self._pixels:
            image = self.job.image() if callable(self.job.image) else self.job.image
            self._pixels.append(image if (levels := grid_levels(image)) is None else levels)
        seed = derive_seed(self.job.secret, self.job.place, self.sent, bits=128)
        self.sent += draws
        return Chunk(self._pixels[0], seed, draws, self.sent - draws)

    def take(self, votes: Votes) -> bool:
        """Whether they complete the rule's request."""
        self._votes[-1] = self._votes[-1] + votes
        self.counted += votes.total()
        if self.counted > self.wanted:
            raise InputError(f"the stored votes of image {self.job.place} are damaged")
        if self.counted < self.wanted:
            return False
        try:
            more = self.job.sampling.send(self._votes[-1])
        except StopIteration as stop:
            self.verdict, self.done = stop.value, True
            return True
        self._votes.append(Votes())
        self.wanted += more
        if isinstance(more, Pause):
            self.verdict, self.worth = more.verdict, more.worth
            self._pixels.clear()
        return True

    @property
    def standing(self) -> Standing:
        votes = None if self.done else tuple(filter(None, self._votes))
        return Standing(self.job.place, self.verdict, self.counted, votes)


def sample_all(
    jobs: Iterable[Job], counter: VoteCounter, deadline: float = math.inf
) -> Iterator[Standing]:
    """Each change in a job's standing, until all are done or `time.monotonic` says `deadline`."""
    new = map(_Tally, jobs)
    ready: deque[_Tally] = deque()
    paused: list[tuple[float, int, _Tally]] = []
    changed: list[_Tally] = []
    running: deque[tuple[list[_Tally], Future[list[Votes]]]] = deque()

    def queue(tally: _Tally) -> None:
        if tally.done:
            return
        if tally.worth is None:
            ready.appendleft(tally)
        else:
            heapq.heappush(paused, (-tally.worth, tally.job.place, tally))

    def next_load() -> list[tuple[_Tally, Chunk]]:
        load, room = [], counter.room
        while room > 0:
            while not ready and (tally := next(new, None)):
                changed.extend([tally] * bool(tally.counted))
                queue(tally)
            if not ready:
                if not paused:
                    break
                ready.append(heapq.heappop(paused)[-1])
            draws = min(counter.capacity, (tally := ready[0]).wanted - tally.sent)
            if draws > room:
                break
            load.append((tally, tally.next_chunk(draws)))
            room -= draws
            if tally.sent == tally.wanted:
                ready.popleft()
        return load

    threaded = counter.workers > 1
    pool = ThreadPoolExecutor(counter.workers)
    try:
        while time.monotonic() < deadline:
            while len(running) < (3 * counter.workers if threaded else 1) and (load := next_load()):
                chunks = [chunk for _, chunk in load]
                if threaded:
                    future = pool.submit(counter.count, chunks)
                else:  # a user's function or CUDA context may be tied to this thread
                    future = Future()
                    future.set_result(counter.count(chunks))
                running.append(([tally for tally, _ in load], future))
            if running:
                tallies, future = running.popleft()
                for tally, votes in zip(tallies, future.result(), strict=True):
                    if tally.take(votes):
                        queue(tally)
                changed += tallies
            if not changed:
                return
            yield from (tally.standing for tally in dict.fromkeys(changed))
            changed.clear()
    finally:
        pool.shutdown(cancel_futures=True)
