"""Progress on standard error: a bar in a terminal, a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("certmark")

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(task: str | None, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each amount of finished work. No `task` shows nothing."""
    if task is None:
        yield lambda amount: None
        return
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        columns = TextColumn(task), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            row = bar.add_task(task, total=total, completed=done)
            yield lambda amount: bar.advance(row, amount)
        return

    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %d of %d", task, done, total)

    yield advance
