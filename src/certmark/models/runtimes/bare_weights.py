"""A file whose weights can be read, though it cannot be run."""

import hashlib
from pathlib import Path
from typing import Any

from certmark.data.images import Batch
from certmark.errors import InputError
from certmark.models.runtimes import Runtime


class BareWeights(Runtime):
    name = "none"

    def __init__(self, path: Path, obstacle: InputError) -> None:
        self.obstacle, self._path = obstacle, path

    @property
    def sha256(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def run(self, batch: Batch) -> Any:
        raise InputError(str(self.obstacle))
