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
from certmark.errors import CertmarkError, RunError, one_line
from certmark.lazy import torch
from certmark.models.client import Client
from certmark.noise import GridSampler, Sampler
from certmark.noise.on_device import DeviceNoise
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
    size = votes_at_once(client, int(np.prod(shape)))
    if client.pays:
        return PaidCounter(client, sampler, shape, size)
    if client.runtime.on_gpu:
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
    """Any classifier on a GPU. The noise is drawn there, and only the outputs come back."""

    workers = 1

    def __init__(self, client: Client, sampler: Sampler, shape: Shape) -> None:
        self._client, self._device = client, client.runtime.device
        self._spec, self._sampler, self._shape = client.model.spec, sampler, shape
        if isinstance(sampler, GridSampler):
            self._noise = DeviceNoise(sampler, self._device)
        self.capacity = self.room = self.batch_size = _capacity(_DEVICE_PIXELS, shape, 16384)
        self._format = torch.channels_last  # for the trial on the next line
        self._format = fastest_format(self._outputs, torch.zeros(2, *shape, device=self._device))

    def count(self, chunks: Sequence[Chunk]) -> list[Votes]:
        exact, runtime = not isinstance(self._sampler, GridSampler), self._client.runtime
        if len(chunks) > 1 and exact:
            return [votes for chunk in chunks for votes in self.count([chunk])]
        try:
            noisy = torch.cat([self.noisy(chunk) for chunk in chunks])
            outputs = self._outputs(noisy)
        except (CertmarkError, MemoryError):
            raise
        except Exception as error:
            raise RunError(f"the model failed on {self._device}: {one_line(error)}") from error
        if exact and runtime.short_of_memory:
            raise RunError(
                "the device's memory ran short, and a smaller batch could tip a vote under "
                "splitting noise; free the device and run again, or give --device cpu"
            )
        decoder = self._client.decoder
        labels = decoder.labels(decoder.values(outputs, len(noisy), lambda: None)).tolist()
        return [Votes(labels[span]) for span in _spans(chunks)]

    def noisy(self, chunk: Chunk) -> torch.Tensor:
        if isinstance(self._sampler, GridSampler):
            return self._noise.draw(chunk.image, chunk.seed, chunk.draws)
        if chunk.image.dtype != np.uint8:
            self._sampler.check([chunk.image.astype(np.float32)])  # which refuses it
        numbers = torch.arange(chunk.first, chunk.first + chunk.draws, device=self._device)
        return self._sampler.noise.split(torch.tensor(chunk.image, device=self._device), numbers)

    def _outputs(self, noisy: torch.Tensor) -> object:
        inputs = self._spec.prepare(noisy).contiguous(memory_format=self._format)
        return self._client.runtime.forward(inputs)
