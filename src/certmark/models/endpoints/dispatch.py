"""Getting many images answered: batches, concurrency, pacing and retries.

Only the exchanges run in threads. Charging, keeping answers and every decision happen in the
caller's thread. A retry sends the same images again.
"""

import random
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from certmark.errors import CertmarkError, InputError, RunError
from certmark.models.endpoints.connection import Failure
from certmark.models.meter import Meter
from certmark.progress import log

Reply = TypeVar("Reply")

_LONGEST_BACKOFF = 30
_LONGEST_RETRY_AFTER = 600
_WAIT_WORTH_A_LINE = 5
_RETRIES_BEFORE_ANY_ANSWER = 5  # until then, a mistake is likelier than an outage
_ANSWERS_PER_LANE = 32
_REFUSALS_IN_A_ROW = 20  # a server that refuses four images in five opens so once in 87 runs
_TRIES_FOR_A_500 = 3  # a server that fails one request in five at random loses 1% of the images
_ANSWERS_PER_RISK = 8  # about one image in so many is sent in a request that is refused
_ABOUT_THE_INPUT = re.compile(r"shape|dimension|rank|input|channel|feature", re.IGNORECASE)
_ANY_SIZE = 2**62


class Pace:
    """When the next request may start. A busy server gets fewer at once, until it recovers."""

    def __init__(self, concurrency: int, rate: float | None, retries: int) -> None:
        self.concurrency, self.retries = concurrency, retries
        self.lanes = float(concurrency)
        self._gap, self._next = 1 / rate if rate else 0.0, 0.0

    @property
    def delay(self) -> float:
        return max(0.0, self._next - time.monotonic())

    def hold(self, seconds: float) -> None:
        self._next = max(self._next, time.monotonic() + seconds)

    def started(self) -> None:
        self.hold(self._gap)

    def answered(self) -> None:
        self.lanes = min(self.concurrency, self.lanes + 1 / _ANSWERS_PER_LANE)

    def failed(self, failure: Failure, times: int) -> None:
        if failure.busy:
            self.lanes = max(1.0, self.lanes / 2)
        backoff = min(_LONGEST_BACKOFF, 0.1 * 2 ** min(times - 1, 16)) * random.uniform(0.5, 1)
        if times == 1 and (not failure.busy or failure.retry_after is not None):
            backoff = 0  # a lone failure is no reason to stop the other lanes
        seconds = max(backoff, failure.retry_after or 0)
        if seconds >= _WAIT_WORTH_A_LINE:
            log.info("Trying again in %.0f s: %s", seconds, failure.reason)
        self.hold(seconds)


@dataclass(frozen=True)
class _Part:
    start: int
    stop: int
    failures: int = 0
    most: int = _ANY_SIZE

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@dataclass
class _Work(Generic[Reply]):
    keep: Callable[[slice, Reply], None]
    refused: Callable[[int], None] | None
    meter: Meter
    waiting: deque[_Part]
    doubted: list[tuple[_Part, bool]] = field(default_factory=list)
    """Images refused since the last answer, and whether for good. An outage would look the same."""

    def settle(self) -> None:
        for part, for_good in self.doubted:
            if for_good and self.refused:
                self.refused(part.start)
            else:
                self.waiting.appendleft(part)
        self.doubted.clear()


class Dispatcher(Generic[Reply]):
    """Learns which of a protocol's `formats` the server takes, and how many images at once.

    Refused images are charged too, so it starts with one and doubles. A model whose batch has a
    `fixed` size is always sent that many. `advice` is for a user whose images are not understood.
    """

    def __init__(
        self, address: str, pace: Pace, formats: int = 1, fixed: int | None = None, advice: str = ""
    ) -> None:
        self._address, self._pace, self._fixed, self._advice = address, pace, fixed, advice
        self._formats, self._failures = deque(range(formats)), dict[int, Failure]()
        self._largest_answered, self._ceiling = 0, _ANY_SIZE
        self._answered = self._refusals = self._in_a_row = 0
        self._patience = _REFUSALS_IN_A_ROW

    def largest_request(self, most: int) -> int:
        return self._fixed or min(most, self._ceiling)

    def stop_growing(self) -> None:
        self._ceiling = min(self._ceiling, max(1, self._largest_answered))

    def run(
        self,
        count: int,
        most: int,
        send: Callable[[slice, int], Reply],
        keep: Callable[[slice, Reply], None],
        meter: Meter,
        refused: Callable[[int], None] | None = None,
    ) -> None:
        """`send` gets some rows, at `most` so many, and the number of a format.

        After an error nothing more is sent, but the replies under way are kept before it is raised.
        """
        work = _Work(keep, refused, meter, deque([_Part(0, count)]))
        running: dict[Future[Reply], _Part] = {}
        error: BaseException | None = None
        pool = ThreadPoolExecutor(self._pace.concurrency)
        while running or ((work.waiting or work.doubted) and not error):
            try:
                lanes = int(self._pace.lanes) if self._largest_answered else 1
                has_room = not error and len(work.waiting) > 0 and len(running) < lanes
                if has_room and self._pace.delay == 0:
                    part = self._take(work.waiting, most)
                    meter.charge(self._fixed or part.size)
                    self._pace.started()
                    running[pool.submit(send, part.rows, self._formats[0])] = part
                elif running:
                    timeout = self._pace.delay if has_room else None
                    for done in wait(running, timeout, FIRST_COMPLETED).done:
                        self._finish(running.pop(done), done, work)
                elif work.waiting:
                    time.sleep(self._pace.delay)
                else:
                    work.settle()
            except BaseException as raised:
                if isinstance(raised, KeyboardInterrupt) and error:  # the user will not wait
                    raise
                error = error or raised
        pool.shutdown()
        if error:
            raise error

    def _take(self, waiting: deque[_Part], most: int) -> _Part:
        if self._refusals:
            most = min(most, self._answered // (_ANSWERS_PER_RISK * self._refusals))
        part = waiting.popleft()
        size = min(part.most, self.largest_request(max(1, min(most, 2 * self._largest_answered))))
        if part.size > size:
            waiting.appendleft(replace(part, start=part.start + size))
        return replace(part, stop=min(part.stop, part.start + size))

    def _finish(self, part: _Part, done: Future[Reply], work: _Work[Reply]) -> None:
        try:
            reply = done.result()
        except Failure as failure:
            if not failure.sent:
                work.meter.charge(-(self._fixed or part.size))
            if not self._largest_answered:
                self._failures[self._formats[0]] = failure
            if failure.too_large and part.size > 1 and not self._fixed:
                self._ceiling = min(self._ceiling, (part.size + 1) // 2)
                work.waiting.appendleft(part)
            elif work.refused and self._is_refusal(failure):
                self._doubt(part, failure, work)
            else:
                work.waiting.appendleft(self._again(part, failure))
        else:
            self._largest_answered = max(self._largest_answered, part.size)
            self._answered += part.size
            # A server that refuses much has long runs of refusals.
            self._patience, self._in_a_row = max(self._patience, 4 * self._in_a_row), 0
            self._failures.clear()
            self._pace.answered()
            work.keep(part.rows, reply)
            work.settle()

    @property
    def _seeking_format(self) -> bool:
        return not self._largest_answered and len(self._formats) > 1

    def _is_refusal(self, failure: Failure) -> bool:
        return failure.may_be_the_image or (self._seeking_format and failure.status == 415)

    def _doubt(self, part: _Part, failure: Failure, work: _Work[Reply]) -> None:
        if self._seeking_format:  # an image is refused only if it is in every format
            self._formats.rotate(-1)
            if self._formats[0] != min(self._formats):
                work.waiting.appendleft(part)
                return
        self._refusals += not part.failures
        if part.size > 1:
            # Images are paid for, not requests, so singly is cheapest, unless they are padded.
            most = (part.size + 1) // 2 if self._fixed else 1
            work.waiting.appendleft(replace(part, most=most))
            return
        self._in_a_row += not (part.failures and self._largest_answered)
        if self._in_a_row >= self._patience:
            raise self._final(failure, f"refused {self._in_a_row} images in a row") from failure
        may_pass = any(each.may_pass for each in (failure, *self._failures.values()))
        if may_pass and self._largest_answered:  # an outage gets about a minute to end
            self._pace.failed(failure, max(part.failures + 1, self._in_a_row // 2))
        tries = min(_TRIES_FOR_A_500, self._pace.retries + 1) if may_pass else 1
        work.doubted.append((replace(part, failures=part.failures + 1), part.failures + 1 >= tries))

    def _again(self, part: _Part, failure: Failure) -> _Part:
        if self._seeking_format and failure.may_be_the_format:
            if not failure.may_pass:
                self._formats.popleft()
                return part
            # Some servers give a 500 for a format that they cannot read, and others now and then.
            if part.failures:
                self._formats.rotate(-1)
        retries, tries = self._pace.retries, part.failures + 1
        if not self._largest_answered and not failure.busy:
            retries = min(retries, _RETRIES_BEFORE_ANY_ANSWER)
        if not failure.may_pass or tries > retries:
            raise self._final(failure, "failed" + f" {tries} times" * (tries > 1)) from failure
        if (failure.retry_after or 0) > _LONGEST_RETRY_AFTER:
            raise RunError(
                f"{self._address} asks for a wait of {failure.retry_after:,.0f} s "
                f"({failure.reason}); run the same command again then"
            )
        self._pace.failed(failure, tries)
        return replace(part, failures=tries)

    def _final(self, failure: Failure, event: str) -> CertmarkError:
        what = f"{self._address} {event}: {failure.reason}"
        if self._largest_answered or failure.busy or failure.status in (None, 200):
            return RunError(what)
        if failure.status in (401, 403):
            return InputError(f"{what}; name the variable that holds its token with --token-env")
        if failure.status in (404, 405):
            return InputError(f"{what}; check the URL's path, and --protocol")
        if not failure.may_be_the_format:
            return RunError(what) if failure.may_pass else InputError(what)
        # Only a format that the server could read draws a complaint about what is really wrong.
        best, *others = sorted(self._failures.values(), key=_uselessness)
        what = f"{self._address} {event}: {best.reason}"
        if others and others[0].reason != best.reason:
            what += f" (sent in another form, {others[0].reason})"
        if best.may_pass and not _ABOUT_THE_INPUT.search(best.reason):
            return RunError(f"{what}; unless it is down, {self._advice}" if self._advice else what)
        return InputError(f"{what}; {self._advice}" if self._advice else what)


def _uselessness(failure: Failure) -> tuple[bool, bool]:
    return not _ABOUT_THE_INPUT.search(failure.reason), failure.may_pass
