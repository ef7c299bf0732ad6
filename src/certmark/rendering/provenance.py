"""What is needed to repeat a run, with nothing in it that must stay secret."""

import platform
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, field_validator

from certmark.files import file_sha256, is_key
from certmark.settings.values import NOT_IN_A_LINE
from certmark.urls import HIDDEN, is_url, redacted

_LIBRARIES = "certmark", "torch", "onnxruntime", "numpy", "scipy", "pillow"
# The seed of any run may be the one that made a key's secret.
_SECRET_OPTION = re.compile("seed|passphrase|secret|token$")
# A short secret can be found from its hash, so only files that are known to be none are hashed.
_HASHED_OPTIONS = {
    *("", "--weights", "--base", "--classes", "--innocent", "--substitute", "--hardened"),
    *("--claim", "--scheme", "--data", "--images", "--outside", "--decoys"),
    *("--authority", "--judge", "--beacon", "--owner"),
    *("--first", "--second", "--signer", "--suspect"),
}
# For text in a file that certmark may not have written. A query that is hidden already keeps the
# quote that closes its word of a command.
_URL = re.compile(rf"(?i)(https?://)(?:[^\s/?#]*@)?([^\s?#]*)([?#](?!{HIDDEN}'(?!\S))\S*)?")

Given = tuple[str, str | None]
"""An option and its value. An argument has the name "", and a flag has no value."""


class Provenance(BaseModel):
    command: str
    time: AwareDatetime
    versions: dict[str, str]
    files: dict[str, str]
    """The SHA-256 of each input file."""

    @field_validator("command")
    @staticmethod
    def _without_credentials(command: str) -> str:
        """Earlier versions stored what followed a space in a password or a query."""
        with suppress(ValueError):
            words = shlex.split(command)
            if (safe := [redacted(each) if is_url(each) else each for each in words]) != words:
                return shlex.join(safe)
        return command

    @staticmethod
    def now(command: str = "", given: Sequence[Given] = ()) -> "Provenance":
        words = (word for name, value in given for word in _words(name, value))
        inputs = (value for name, value in given if value and name in _HASHED_OPTIONS)
        return Provenance(
            command=shlex.join(["certmark", *command.split(), *words]),
            time=datetime.now(UTC).replace(microsecond=0),
            versions=_versions(),
            files=_hashes(inputs),
        )

    @staticmethod
    def of_files(paths: Iterable[Path]) -> "Provenance":
        """With no command, and the files' names without their folders."""
        files = {Path(name).name: each for name, each in _hashes(map(str, paths)).items()}
        return Provenance.now().model_copy(update={"command": "", "files": files})


def printable(text: str) -> str:
    """Without the parts of a URL that hold credentials, or the bytes of a name that are no text."""
    text = _URL.sub(lambda url: url[1] + url[2] + (f"?{HIDDEN}" if url[3] else ""), text)
    return text.encode(errors="backslashreplace").decode()


def as_line(text: str) -> str:
    """Another party's text, which must not pass for lines of our own in a terminal."""
    return NOT_IN_A_LINE.sub("�", printable(text))


def all_printable(value: object) -> object:
    if isinstance(value, Mapping):
        return {all_printable(name): all_printable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(all_printable, value)]
    return printable(value) if isinstance(value, str) else value


@cache
def _versions() -> dict[str, str]:
    machine = f"{platform.system()} {platform.machine()}"
    libraries = {name: version(name) for name in _LIBRARIES}
    return libraries | {"python": platform.python_version(), "platform": machine}


def _words(name: str, value: str | None) -> list[str]:
    if value is None:
        return [name]
    shown = HIDDEN if _SECRET_OPTION.search(name) else printable(redacted(value))
    return [name, shown] if name else [shown]


def _hashes(names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in names:
        path = Path(re.sub(r"(?<=\.py):[\w.]+$", "", name))
        with suppress(OSError):  # the job is done, and a missing hash must not lose its result
            if path.is_file() and not is_key(path):  # a key changes as it gains recipients
                found[printable(str(path))] = file_sha256(path)
    return found
