"""Progress on standard error, with the time left: bars in a terminal, and lines in a log."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("certmark")

_SECONDS_TO_FIRST_LINE, _MOST_SECONDS_BETWEEN_LINES = 2.0, 30.0


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


@contextmanager
def progress(task: str | None, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount of finished work. No `task` shows nothing.

    A `total` of 0 is for work that cannot be counted.
    """
    if task is None:
        yield lambda amount: None
        return
    console = Console(stderr=True)
    shown = _bars.bar if console.is_terminal or console.is_jupyter else _lines
    with shown(task, total, done) as advance:
        yield advance


@contextmanager
def _lines(task: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """A thread writes them, so that the first comes on time even if a step is slow."""
    before, started, ended = done, time.monotonic(), threading.Event()
    latest = started

    def advance(amount: int) -> None:
        nonlocal done, latest
        done, latest = done + amount, time.monotonic()

    def write() -> None:
        wait = _SECONDS_TO_FIRST_LINE
        while not ended.wait(wait):
            wait, count = min(2 * wait, _MOST_SECONDS_BETWEEN_LINES), f"{done:,} of {total:,}"
            if before < done < total:
                left = (latest - started) * (total - done) / (done - before)
                log.info("%s: %s, about %s left", task, count, duration_text(left))
            else:
                spent = duration_text(time.monotonic() - started)
                log.info("%s: %s%s so far", task, f"{count}, " * bool(total), spent)

    if not total:
        log.info("%s", task)
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield advance
    finally:
        ended.set()
        writer.join()


@dataclass
class _Bars:
    """A terminal has room for one live display, so tasks that overlap are rows of the same one."""

    _display: "Progress | None" = None
    _lock = threading.Lock()

    @contextmanager
    def bar(self, task: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
        from rich import progress as rich

        with self._lock:
            if self._display is None:
                self._display = rich.Progress(
                    rich.TextColumn("{task.description}", markup=False),
                    rich.BarColumn(),
                    rich.MofNCompleteColumn(),
                    rich.TimeRemainingColumn(),
                    console=Console(stderr=True),
                    transient=True,
                    redirect_stdout=False,
                )
                self._display.start()
            display = self._display
            row = display.add_task(task, total=total or None, completed=done)
        try:
            yield lambda amount: display.advance(row, amount)
        finally:
            with self._lock:
                display.remove_task(row)
                if not display.tasks:
                    display.stop()
                    self._display = None


_bars = _Bars()
