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
from dataclasses import dataclass, replace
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
_ABOUT_THE_INPUT = re.compile(r"shape|dimension|rank|input|channel", re.IGNORECASE)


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

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


class Dispatcher(Generic[Reply]):
    """Learns which of a protocol's `formats` the server takes, and how many images at once.

    Refused images are charged too, so it starts with one and doubles. A model whose batch has a
    `fixed` size is always sent that many.
    """

    def __init__(self, address: str, pace: Pace, formats: int = 1, fixed: int | None = None):
        self._address, self._pace, self._fixed = address, pace, fixed
        self._formats = deque(range(formats))
        self._largest_answered, self._ceiling = 0, 2**62

    def run(
        self,
        count: int,
        most: int,
        send: Callable[[slice, int], Reply],
        keep: Callable[[slice, Reply], None],
        meter: Meter,
    ) -> None:
        """`send` gets some rows, at `most` so many, and the number of a format.

        After an error nothing more is sent, but the replies under way are kept before it is raised.
        """
        waiting, running = deque([_Part(0, count)]), dict[Future[Reply], _Part]()
        error: BaseException | None = None
        pool = ThreadPoolExecutor(self._pace.concurrency)
        while running or (waiting and not error):
            try:
                lanes = int(self._pace.lanes) if self._largest_answered else 1
                has_room = not error and len(waiting) > 0 and len(running) < lanes
                if has_room and self._pace.delay == 0:
                    part = self._take(waiting, most)
                    meter.charge(self._fixed or part.size)
                    self._pace.started()
                    running[pool.submit(send, part.rows, self._formats[0])] = part
                elif not running:
                    time.sleep(self._pace.delay)
                else:
                    timeout = self._pace.delay if has_room else None
                    for done in wait(running, timeout, FIRST_COMPLETED).done:
                        self._finish(running.pop(done), done, keep, meter, waiting)
            except BaseException as raised:
                if isinstance(raised, KeyboardInterrupt) and error:  # the user will not wait
                    raise
                error = error or raised
        pool.shutdown()
        if error:
            raise error

    def _take(self, waiting: deque[_Part], most: int) -> _Part:
        size = self._fixed or min(most, self._ceiling, max(1, 2 * self._largest_answered))
        part = waiting.popleft()
        if part.size > size:
            waiting.appendleft(replace(part, start=part.start + size))
        return replace(part, stop=min(part.stop, part.start + size))

    def _finish(
        self,
        part: _Part,
        done: Future[Reply],
        keep: Callable[[slice, Reply], None],
        meter: Meter,
        waiting: deque[_Part],
    ) -> None:
        try:
            reply = done.result()
        except Failure as failure:
            if not failure.sent:
                meter.charge(-(self._fixed or part.size))
            waiting.appendleft(self._again(part, failure))
        else:
            self._largest_answered = max(self._largest_answered, part.size)
            self._pace.answered()
            keep(part.rows, reply)

    def _again(self, part: _Part, failure: Failure) -> _Part:
        if failure.too_large and part.size > 1 and not self._fixed:
            self._ceiling = min(self._ceiling, (part.size + 1) // 2)
            return part
        proven = self._largest_answered > 0
        if not proven and failure.may_be_the_format and len(self._formats) > 1:
            if not failure.may_pass:
                self._formats.popleft()
                return part
            # Some servers give a 500 for a format that they cannot read, and others now and then.
            if part.failures % 3 == 1:
                self._formats.rotate(-1)
        retries = self._pace.retries
        if not proven and not failure.busy:
            retries = min(retries, _RETRIES_BEFORE_ANY_ANSWER)
        if not failure.may_pass or part.failures >= retries:
            raise self._final(failure, part.failures + 1, proven) from failure
        if (failure.retry_after or 0) > _LONGEST_RETRY_AFTER:
            raise RunError(
                f"{self._address} asks for a wait of {failure.retry_after:,.0f} s "
                f"({failure.reason}); run the same command again then"
            )
        self._pace.failed(failure, part.failures + 1)
        return replace(part, failures=part.failures + 1)

    def _final(self, failure: Failure, tries: int, proven: bool) -> CertmarkError:
        what = f"{self._address} failed{f' {tries} times' * (tries > 1)}: {failure.reason}"
        if proven or failure.busy or failure.status is None:
            return RunError(what)
        if failure.status in (401, 403):
            return InputError(f"{what}; name the variable that holds its token with --token-env")
        if failure.status in (404, 405):
            return InputError(f"{what}; check the URL's path, and --protocol")
        if failure.may_be_the_format and _ABOUT_THE_INPUT.search(failure.reason):
            return InputError(f"{what}; check --input-shape, --layout and --input-name")
        return RunError(what) if failure.may_pass else InputError(what)
