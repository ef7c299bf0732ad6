"""One step's gradients: in mixed precision where that pays, and in pieces that fit the memory.

Both choices follow from sizes and never from timing, so a resumed run makes them alike.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from certmark.data.images import Indices
from certmark.devices import has_bfloat16, seeded
from certmark.errors import RunError
from certmark.process_group import ProcessGroup
from certmark.training.trainable import Learner


class Forward(Protocol):
    def __call__(self, images: Tensor, frozen: torch.nn.Module | None = None) -> Tensor:
        """The network's outputs, or a `frozen` one's, in the precision that the step uses."""


Objective = Callable[[Forward, Indices, float], Tensor]
"""The loss on some rows, at a share of the way through. It calls the network once, and draws from
PyTorch's own generator."""

# Bytes of activations. With AVX512-BF16, steps above the first took 50 to 65% of float32's time;
# those below it take a few milliseconds either way.
_WORTH_MIXING = 2**23
_CPU_ROOM = 2**28
_FLOPS_PER_BYTE = 20  # below it, as for MobileNets, a CPU took 40% longer in bfloat16
_MOST_ROUNDING = 0.05  # of the outputs' spread
_FEWEST_ROWS = 3  # marking adds a probe to every three
_ROWS_FOR_STATISTICS = 16  # batch normalisation learns worse from fewer (Wu and He, 2018)
_ROOMS_FOR_STATISTICS = 8


class Gradients:
    def __init__(
        self,
        network: Learner,
        objective: Objective,
        batch: Indices,
        group: ProcessGroup,
        *,
        update_statistics: bool,
    ) -> None:
        """`batch` is as large as this rank's batches will be."""
        self._learner, self._objective, self._device = network, objective, network.device
        self._network: torch.nn.Module = network.eval()
        self.mixed, self.pieces = False, 1
        self._plan(batch, update_statistics and network.has_statistics)
        network.update_statistics(update_statistics)
        if group.size > 1:
            self.mixed, self.pieces = group.from_leader(lambda: (self.mixed, self.pieces))
            self._network = DistributedDataParallel(network, find_unused_parameters=True)

    def compute(self, rows: Indices, seed: int, share_done: float) -> Tensor:
        """Leaves the gradients on the parameters, and returns the loss. If the device's memory
        runs out all the same, this and later batches are taken in smaller pieces."""
        while True:
            self._learner.zero_grad()
            try:
                with seeded(seed, self._device):
                    return self._accumulate(rows, share_done)
            except torch.OutOfMemoryError:
                # A rank cannot take a step again by itself, and batch statistics need two images.
                if self._network is not self._learner or 4 * self.pieces > len(rows):
                    raise RunError("out of device memory while training") from None
                self.pieces *= 2

    def _accumulate(self, rows: Indices, share_done: float) -> Tensor:
        pieces, total = np.array_split(rows, self.pieces), torch.zeros((), device=self._device)
        unshared = getattr(self._network, "no_sync", nullcontext)
        for piece in pieces:
            with nullcontext() if piece is pieces[-1] else unshared():
                loss = self._objective(self._forward, piece, share_done) * (len(piece) / len(rows))
                loss.backward()
            total += loss.detach()
        return total

    def _forward(self, images: Tensor, frozen: torch.nn.Module | None = None) -> Tensor:
        """Weights, losses and all else in the objective stay in float32."""
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self.mixed):
            outputs: Tensor = (self._network if frozen is None else frozen)(images)
        return outputs.float()

    def _plan(self, batch: Indices, statistics: bool) -> None:
        few, more = np.resize(batch, 2), np.resize(batch, 4)
        (least, exact), (most, _) = self._trial(few), self._trial(more)
        size = (most - least) / 2 * len(batch)  # the weights are in both trials
        if size >= _WORTH_MIXING and has_bfloat16(self._device):
            self.mixed, gains = True, False
            with suppress(Exception):  # a module's own code can refuse bfloat16 in any way
                _, rounded = self._trial(few, backward=True)
                with FlopCounterMode(display=False) as counter:
                    self._trial(few)
                dense = counter.get_total_flops() >= _FLOPS_PER_BYTE * (most - least)
                pairs = zip(rounded, exact, strict=True)
                close = all((new - old).std() <= _MOST_ROUNDING * old.std() for new, old in pairs)
                gains = close and (dense or self._device.type == "cuda")
            self.mixed, size = gains, size / (1 + gains)
        room = _CPU_ROOM
        if self._device.type == "cuda":
            room = torch.cuda.get_device_properties(self._device).total_memory // 2
        while (rows := len(batch) // (2 * self.pieces)) >= _FEWEST_ROWS:
            harms = statistics and rows < _ROWS_FOR_STATISTICS
            if size / self.pieces <= room * (_ROOMS_FOR_STATISTICS if harms else 1):
                break
            self.pieces *= 2

    def _trial(self, rows: Indices, *, backward: bool = False) -> tuple[int, list[Tensor]]:
        """The bytes that the objective keeps for its backward pass, and each network's outputs."""
        kept, outputs = dict[int, int](), list[Tensor]()

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        def forward(images: Tensor, frozen: torch.nn.Module | None = None) -> Tensor:
            outputs.append(self._forward(images, frozen))
            return outputs[-1]

        counting = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
        with seeded(0, self._device), torch.enable_grad(), counting:
            loss = self._objective(forward, rows, 1.0)
        if backward:
            loss.backward()
        return sum(kept.values()), [each.detach() for each in outputs]
