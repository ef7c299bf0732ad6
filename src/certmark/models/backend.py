"""What an adapter must provide, and the adapter for a plain function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.errors import InputError
from certmark.models.meter import Meter
from certmark.models.spec import Spec
from certmark.models.top_k import as_rows, is_top_k


class Backend(Protocol):
    @property
    def runtime(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def sha256(self) -> str | None:
        """Identifies what runs. None if certmark cannot see inside it."""

    @property
    def workers(self) -> int:
        """How many threads may usefully call `run` at once."""

    def run(self, batch: Batch) -> NDArray[Any]:
        """The raw outputs for a batch that is already scaled, normalised and laid out."""


class Remote(ABC):
    """A backend that answers a batch in parts, may have to send a part again, and is paid for."""

    address: str
    """Safe to print."""
    variant: bytes
    """Tells apart models whose URLs differ only in what is not printed."""
    runtime: str
    workers: int
    is_8_bit: bool
    """Whether pixels are rounded to 8 bits on their way to it."""
    precision = "unknown"
    sha256 = None

    @abstractmethod
    def check(self, spec: Spec) -> None:
        """Refuse preprocessing whose result cannot be sent."""

    @abstractmethod
    def ask(self, batch: Batch, meter: Meter, keep: Callable[[slice, NDArray[Any]], None]) -> None:
        """Charge `meter` before each attempt, and `keep` the outputs for some rows as they come."""

    def run(self, batch: Batch) -> NDArray[Any]:
        raise InputError(f"{self.address} can only be queried, under a count of queries")


def main_output(output: Any) -> Any:
    """The scores, from a model that returns them among other things."""
    if is_top_k(output):
        raise InputError("the model gives only its top classes, so it can only be queried")
    if isinstance(output, Mapping):
        return next(iter(output.values())) if len(output) == 1 else output["logits"]
    if isinstance(output, tuple):
        return output[0]
    return output


def to_numpy(output: Any) -> NDArray[Any]:
    if is_top_k(output):
        return as_rows(output)
    output = main_output(output)
    if isinstance(output, torch.Tensor):
        output = output.detach().cpu()
        return np.asarray(output.float() if output.dtype == torch.bfloat16 else output)
    return np.asarray(output)


@dataclass(frozen=True)
class FunctionBackend:
    """Any callable. It is given a float32 tensor, and may return a tensor, an array or a list."""

    function: Callable[[torch.Tensor], Any]
    sha256: None = None
    runtime: str = "Python function"
    precision: str = "unknown"
    workers: int = 1

    def run(self, batch: Batch) -> NDArray[Any]:
        with torch.no_grad():
            return to_numpy(self.function(torch.tensor(batch)))
