"""Saved training state, so that a killed run goes on where it was."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from certmark.errors import reading
from certmark.files import write_atomically
from certmark.randomness import digest


@dataclass(frozen=True)
class Checkpoint:
    path: Path | None
    """None: nothing is saved."""

    @staticmethod
    def beside(out: Path | None, *job: object) -> "Checkpoint":
        """`job` is all that the result depends on. It is in the name, so jobs never mix."""
        if out is None:
            return Checkpoint(None)
        tag = digest(*map(repr, job))[:8].hex()
        return Checkpoint(out.with_name(f"{out.name}.{tag}.checkpoint"))

    def load(self) -> dict[str, Any] | None:
        if self.path is None or not self.path.exists():
            return None
        with reading(self.path, "a checkpoint (delete it to start again)"):
            state: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
        return state

    def save(self, state: dict[str, Any]) -> None:
        if self.path is not None:
            file = io.BytesIO()
            torch.save(state, file)
            write_atomically(self.path, file.getvalue(), private=True)

    def discard(self) -> None:
        if self.path is not None:
            self.path.unlink(missing_ok=True)
