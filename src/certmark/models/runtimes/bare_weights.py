"""A file whose weights can be read, though it cannot be run."""

from pathlib import Path
from typing import Any

from certmark.data.images import Batch
from certmark.errors import InputError
from certmark.files import file_sha256
from certmark.models.runtimes import Runtime


class BareWeights(Runtime):
    name = "none"

    def __init__(self, path: Path, obstacle: InputError) -> None:
        self.obstacle, self._path = obstacle, path

    @property
    def sha256(self) -> str:
        return file_sha256(self._path)

    def run(self, batch: Batch) -> Any:
        raise InputError(str(self.obstacle))
