"""The one query interface: images in, classes and logits out."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from certmark.data.images import Batch, Images, Indices, Shape, shape_text
from certmark.data.loading import DataLike, DataSource, open_data
from certmark.data.request import Request
from certmark.errors import CertmarkError, InputError, RunError, one_line
from certmark.models.answers import Answers, Reading, as_table, looks_multi_label
from certmark.models.backend import Backend
from certmark.models.card import Card
from certmark.models.meter import Meter
from certmark.models.module import ModuleBackend
from certmark.models.spec import Spec
from certmark.models.top_k import are_rows, as_scores
from certmark.noise import Noise, parse_noise
from certmark.progress import progress
from certmark.randomness import digest

_CACHE_PIXELS = 2**17
_CUDA_PIXELS = 2**22


@dataclass(eq=False)
class Classifier:
    """A model with its preprocessing. `certmark.load_model` makes one."""

    backend: Backend
    spec: Spec = field(default_factory=Spec)
    card: Card | None = None
    files: tuple[Path, ...] = ()
    name: str | None = None
    """The user's word for which model this is, where certmark cannot see inside it."""
    arguments: tuple[str, ...] = ("MODEL",)
    """What opens the same model on the command line."""
    resize: bool = False
    reading: Reading | None = None
    accept_multi_label: bool = False
    answers_by_name: bool = False
    """If so, the order of the class names decides what its answers mean."""
    meter: Meter = field(default_factory=Meter)

    def with_backend(self, backend: Backend) -> "Classifier":
        return replace(self, backend=backend)

    def on(self, device: torch.device) -> "Classifier":
        return self.with_backend(self.module_backend.on(device))

    @property
    def queries(self) -> int:
        return self.meter.sent

    @property
    def module_backend(self) -> ModuleBackend:
        if not isinstance(self.backend, ModuleBackend):
            raise InputError("this model is not a PyTorch module")
        return self.backend

    @property
    def module(self) -> nn.Module:
        """The PyTorch module, without the preprocessing in `spec`."""
        return self.module_backend.module

    @property
    def classes(self) -> int | None:
        """Known by the first answers at the latest, unless the model gives only labels."""
        from_names = len(self.spec.class_names) if self.spec.class_names else None
        from_card = self.card.classes if self.card else None
        return (self.reading and self.reading.classes) or from_card or from_names

    @property
    def noise(self) -> str | None:
        """The noise that the model was trained under, if its file says."""
        return self.card.noise if self.card else None

    def noise_or_own(self, noise: str | Noise | None) -> Noise | None:
        if noise is not None and str(noise) != self.noise:
            return parse_noise(noise)
        return self.card.trained_noise() if self.card else None

    @property
    def identity(self) -> str | None:
        """Tells this model from others, so that saved work is never mixed up. None: it cannot."""
        if self.backend.sha256 is None and self.name is None:
            return None
        settings = self.spec.model_dump_json(exclude={"class_names"})
        return digest(self.backend.sha256 or "", self.name or "", settings).hex()

    def settled_spec(self, shape: Shape) -> Spec:
        """The spec with nothing left to work out. Needs a query first."""
        assert self.reading is not None
        splits = self.reading.width == 1 and self.reading.outputs != "labels"
        return self.spec.updated(
            {
                "input_shape": shape,
                "layout": self.spec.layout or "nchw",
                "pixel_scale": self.spec.pixel_scale or 1,
                "outputs": self.reading.outputs,
                "threshold": self.reading.threshold if splits else None,
            }
        )

    def open_data(self, data: DataLike, *, labels: bool = True) -> DataSource:
        request = Request(self.spec.input_shape, self.resize, self.spec.class_names, labels)
        return open_data(data, request)

    def batch_size(self, dimension: int) -> int:
        on_cuda = isinstance(self.backend, ModuleBackend) and self.backend.device.type == "cuda"
        return max(4, min(4096, (_CUDA_PIXELS if on_cuda else _CACHE_PIXELS) // dimension))

    def raw(self, images: Batch) -> NDArray[Any]:
        """One call of the model. Threads may share it."""
        self.meter.charge(len(images))
        try:
            outputs = self.backend.run(self.spec.prepare(images))
        except (CertmarkError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if self.reading is not None:
                raise RunError(f"the model failed: {one_line(error)}") from error
            raise InputError(
                f"the model failed on its first images, of shape {shape_text(images.shape[1:])}: "
                + one_line(error)
            ) from error
        if are_rows(outputs):
            self.answers_by_name |= any(isinstance(each, str) for each in outputs[0])
            kind = self.reading.outputs if self.reading else self.spec.outputs
            outputs = as_scores(outputs, self.spec.class_names, kind)
        return as_table(outputs, len(images))

    def query(self, images: Batch) -> Answers:
        size = self.batch_size(images[0].size)
        batches = [images[start : start + size] for start in range(0, len(images), size)]
        if self.backend.workers == 1:
            tables = [self.raw(batch) for batch in batches]
        else:
            with ThreadPoolExecutor(self.backend.workers) as pool:
                tables = list(pool.map(self.raw, batches))
        if len({table.shape[1] for table in tables}) > 1:
            raise RunError("the model gives different numbers of outputs for different batches")
        table = np.concatenate(tables)
        self.reading = self.reading or self._first_reading(table)
        return self.reading.answers(table)

    def stream(self, images: Images) -> Iterator[Answers]:
        with progress("Querying", len(images)) as advance:
            for block in images.blocks():
                yield self.query(block)
                advance(len(block))

    def labels(self, images: Images) -> Indices:
        return np.concatenate([answers.labels for answers in self.stream(images)])

    def _first_reading(self, table: NDArray[Any]) -> Reading:
        if (
            self.spec.outputs != "logits"
            and not self.accept_multi_label
            and looks_multi_label(table)
        ):
            raise InputError(
                "the model's scores lie from 0 to 1 but add up to more than 1: multi-label models "
                "are not supported (if the scores are logits, give --outputs logits)"
            )
        reading = Reading.of(table, self.spec)
        names = self.spec.class_names
        if names and reading.classes not in (None, len(names)):
            raise InputError(f"{len(names)} class names for a model with {reading.classes} classes")
        return reading
