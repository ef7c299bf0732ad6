"""The runtime for any Python callable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from certmark.data.images import Batch
from certmark.models.runtimes import Runtime


@dataclass(frozen=True)
class FunctionRuntime(Runtime):
    function: Callable[[torch.Tensor], Any]
    name = "Python function"

    def run(self, batch: Batch) -> Any:
        with torch.no_grad():
            return self.function(torch.tensor(batch))
