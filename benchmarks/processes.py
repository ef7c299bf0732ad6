"""Time and peak memory of a command, start-up included."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    result: Any
    """The JSON that the command printed."""


def measure(
    *arguments: object, expect: int = 0, settings: dict[str, str] | None = None
) -> Measurement:
    start = time.perf_counter()
    command, environment = [sys.executable, *map(str, arguments)], os.environ | (settings or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != expect:
        raise SystemExit(f"failed: {' '.join(map(str, arguments))}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Measurement(
        time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, json.loads(printed or "{}")
    )


def certmark(*arguments: object, expect: int = 0) -> Measurement:
    return measure("-m", "certmark", *arguments, "--json", expect=expect)
