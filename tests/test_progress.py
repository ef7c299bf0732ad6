import logging
import queue
from logging.handlers import QueueHandler

import pytest

from certmark import progress as module
from certmark.progress import duration_text, log, progress


def test_a_log_gets_the_time_left_even_while_a_step_hangs(monkeypatch, caplog):
    lines = queue.Queue()
    monkeypatch.setattr(module, "_SECONDS_TO_FIRST_LINE", 0.01)
    monkeypatch.setattr(log, "handlers", [QueueHandler(lines)])
    with caplog.at_level(logging.INFO, "certmark"), progress("Counting", 10) as advance:
        assert lines.get(timeout=60).message.startswith("Counting: 0 of 10, ")
        advance(4)
        while not (line := lines.get(timeout=60).message).startswith("Counting: 4 of 10"):
            pass
    assert line.endswith(" left")


def test_tasks_that_overlap_share_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress("Outer", 2), progress("Inner [x]", 2) as advance:
        advance(1)
    printed = capsys.readouterr()
    assert "Outer" in printed.err and "Inner [x]" in printed.err and not printed.out


@pytest.mark.parametrize(("seconds", "text"), [(0.2, "1 s"), (600, "10 min"), (9000, "2.5 h")])
def test_a_duration_is_in_its_own_unit(seconds, text):
    assert duration_text(seconds) == text
