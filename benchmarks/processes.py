"""Time and peak memory of a command, start-up included."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    result: Any
    """The JSON that the command printed."""
    cpu_seconds: float
    status: int


def measure(
    *arguments: object,
    expect: int | tuple[int, ...] = 0,
    settings: dict[str, str] | None = None,
    python: str = sys.executable,
    use: Callable[[subprocess.Popen], None] | None = None,
) -> Measurement:
    """`use` is for a server: it is given the process, and ends it."""
    start = time.perf_counter()
    command, environment = [python, *map(str, arguments)], os.environ | (settings or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        if use:
            use(child)
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (expect if isinstance(expect, tuple) else (expect,)):
        raise SystemExit(f"failed: {' '.join(map(str, arguments))}")
    unit = 1 if sys.platform == "darwin" else 1024
    seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss * unit / 1e6
    result, cpu_seconds = json.loads(printed or "{}"), usage.ru_utime + usage.ru_stime
    return Measurement(seconds, megabytes, result, cpu_seconds, child.returncode)


def certmark(*arguments: object, expect: int = 0) -> Measurement:
    return measure("-m", "certmark", *arguments, "--json", expect=expect)
