"""The runtime for any Python callable."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from certmark.data.images import Batch
from certmark.lazy import torch
from certmark.models.runtimes import Runtime


@dataclass(frozen=True)
class FunctionRuntime(Runtime):
    function: Callable[[torch.Tensor], Any]
    name = "Python function"

    def run(self, batch: Batch) -> Any:
        with torch.no_grad():
            return self.function(torch.tensor(batch))
