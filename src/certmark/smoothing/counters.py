"""The inner loop: draw noisy images, classify them, count the votes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from certmark.data.images import Batch, Shape
from certmark.devices import fastest_format
from certmark.errors import RunError
from certmark.lazy import torch
from certmark.models.client import Client
from certmark.noise import GridSampler, Sampler
from certmark.stats.stopping import Votes

_HOST_PIXELS = 2**18  # a megabyte of noisy images stays in the cache
_DEVICE_PIXELS = 2**23
_PAID_AT_ONCE = 64  # as in a request to a server: a crash loses no more


@dataclass(frozen=True)
class Chunk:
    """Some draws for one image. Their noise follows from `seed` alone."""

    image: NDArray[np.uint8] | NDArray[np.float32]
    seed: int
    draws: int
    first: int = 0
    """How many of the image's draws came before these."""


class VoteCounter(Protocol):
    @property
    def capacity(self) -> int:
        """The most draws in a chunk. It depends on the shape alone, since it decides the noise."""

    @property
    def room(self) -> int:
        """The most draws in one call."""

    @property
    def workers(self) -> int: ...

    @property
    def batch_size(self) -> int: ...

    def count(self, chunks: Sequence[Chunk]) -> list[Votes]: ...


def votes_at_once(client: Client, dimension: int) -> int:
    """The most noisy images that the model is given in one call, before any tuning."""
    size = client.runtime.batch_size(dimension)
    return min(size, _PAID_AT_ONCE) if client.pays and not client.runtime.address else size


def counter_for(client: Client, sampler: Sampler, shape: Shape) -> VoteCounter:
    size, reading = votes_at_once(client, int(np.prod(shape))), client.decoder.reading
    if client.pays:
        return PaidCounter(client, sampler, shape, size)
    gives_scores = reading and reading.classes and len(reading.chosen) < 2
    if client.runtime.on_gpu and gives_scores and not client.decoder.by_class:
        return DeviceCounter(client, sampler, shape)
    return HostCounter(client, sampler, shape, size)


def _capacity(pixels: int, shape: Shape, most: int) -> int:
    fitting = max(1, pixels // int(np.prod(shape)))
    return min(most, max(8, 1 << (fitting.bit_length() - 1)))


def _spans(chunks: Sequence[Chunk]) -> list[slice]:
    ends = accumulate((chunk.draws for chunk in chunks), initial=0)
    return [slice(start, end) for start, end in pairwise(ends)]


@dataclass(frozen=True)
class HostCounter:
    """Any classifier, with the noise drawn on the CPU."""

    client: Client
    sampler: Sampler
    shape: Shape
    batch_size: int

    @property
    def capacity(self) -> int:
        return _capacity(_HOST_PIXELS, self.shape, 4096)

    @property
    def room(self) -> int:
        return self.capacity

    @property
    def workers(self) -> int:
        return self.client.runtime.workers

    def count(self, chunks: Sequence[Chunk]) -> list[Votes]:
        if len(chunks) > 1 and not isinstance(self.sampler, GridSampler):
            # A pass always has the same place in a batch of the same size, and so the same vote.
            return [votes for chunk in chunks for votes in self.count([chunk])]
        spans = _spans(chunks)
        noisy = np.empty((spans[-1].stop, *self.shape), np.float32)
        for chunk, span in zip(chunks, spans, strict=True):
            self.sampler.fill(noisy[span], chunk.image, chunk.seed, chunk.first)
        labels = self._labels(noisy)
        return [Votes(labels[span]) for span in spans]

    def _labels(self, noisy: Batch) -> list[int]:
        starts = range(0, len(noisy), self.batch_size)
        parts = [self.client.votes(noisy[at : at + self.batch_size]) for at in starts]
        return [*np.concatenate(parts).tolist()]


@dataclass(frozen=True)
class PaidCounter(HostCounter):
    """A model under a budget. Its client keeps the votes, and runs requests side by side."""

    @property
    def room(self) -> int:
        return self.capacity * 2 * self.client.runtime.workers

    @property
    def workers(self) -> int:
        return 1

    def _labels(self, noisy: Batch) -> list[int]:
        size = len(noisy) if self.client.runtime.address else self.batch_size
        parts = [self.client.query(noisy[at : at + size]) for at in range(0, len(noisy), size)]
        return [label for part in parts for label in part.labels.tolist()]


class DeviceCounter:
    """A module that gives scores, with noise, images and votes all on the module's device."""

    workers = 1

    def __init__(self, client: Client, sampler: Sampler, shape: Shape) -> None:
        model, self._device = client.model, client.runtime.device
        assert model.reading is not None
        self._runtime, self._reading = client.runtime, model.reading
        self._spec, self._sampler, self._shape = model.spec, sampler, shape
        self._generator = torch.Generator(self._device)
        if isinstance(sampler, GridSampler):
            # PyTorch compares signed integers. Flipping the top bit keeps the thresholds in order.
            signed = (sampler.thresholds ^ np.uint64(2**63)).view(np.int64)
            self._thresholds = torch.from_numpy(signed).to(self._device)
        # By a plain 255, CUDA would multiply by 1/255, and differ from the host in the last bit.
        self._white = torch.tensor(255.0, dtype=torch.float32, device=self._device)
        self.capacity = self.room = self.batch_size = _capacity(_DEVICE_PIXELS, shape, 16384)
        self._format = torch.channels_last  # for the trial on the next line
        self._format = fastest_format(self._labels, torch.zeros(2, *shape, device=self._device))

    def count(self, chunks: Sequence[Chunk]) -> list[Votes]:
        while True:
            try:
                return self._count(chunks)
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise RunError("out of device memory, even one image at a time") from None
                self.batch_size //= 2  # and again, with the same seeds and so the same noise

    def _count(self, chunks: Sequence[Chunk]) -> list[Votes]:
        if len(chunks) > 1 and not isinstance(self._sampler, GridSampler):
            return [votes for chunk in chunks for votes in self._count([chunk])]
        noisy = torch.cat([self.noisy(chunk) for chunk in chunks])
        labels = torch.cat([self._labels(batch) for batch in noisy.split(self.batch_size)])
        unreadable = max(2, self._reading.width)
        tallies = [labels[span].bincount(minlength=unreadable + 1) for span in _spans(chunks)]
        counts = torch.stack(tallies).tolist()
        if any(row[unreadable] for row in counts):
            raise RunError("the model answered with NaN or infinity")
        return [Votes({label: n for label, n in enumerate(row) if n}) for row in counts]

    def noisy(self, chunk: Chunk) -> torch.Tensor:
        shape = chunk.draws, *self._shape
        if chunk.image.dtype != np.uint8:  # off the grid, each pixel has its own distribution
            noisy = np.empty(shape, np.float32)
            self._sampler.fill(noisy, chunk.image, chunk.seed, chunk.first)
            return torch.from_numpy(noisy).to(self._device)
        image = torch.tensor(chunk.image, device=self._device)
        if not isinstance(self._sampler, GridSampler):
            numbers = torch.arange(chunk.first, chunk.first + chunk.draws, device=self._device)
            return self._sampler.noise.split(image, numbers)
        self._generator.manual_seed(chunk.seed % 2**64)
        bits = torch.empty(shape, dtype=torch.int64, device=self._device)
        bits.random_(-(2**63), None, generator=self._generator)
        levels = torch.bucketize(bits, self._thresholds, right=True, out_int32=True)
        levels += image.int() - self._sampler.reach
        if self._sampler.limits is not None:
            levels.clamp_(*self._sampler.limits)
        return levels / self._white

    def _labels(self, noisy: torch.Tensor) -> torch.Tensor:
        """One more than the last class marks an answer that cannot be read."""
        inputs = self._spec.prepare(noisy).clone(memory_format=self._format)
        scores = self._reading.scores(self._runtime.forward(inputs), len(noisy))
        if scores.numel() != len(noisy) * self._reading.width:
            raise RunError(f"the model was sent {len(noisy)} images and answered {scores.shape}")
        table = scores.reshape(len(noisy), -1)
        best, labels = table.max(1)
        if self._reading.width == 1:
            labels = (best > self._reading.threshold).long()
        return torch.where(best < torch.inf, labels, max(2, self._reading.width))
