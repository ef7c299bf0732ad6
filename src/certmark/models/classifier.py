"""A model as a value. It never counts, caches or changes: a `Client` asks it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from certmark.data.images import Batch, Shape
from certmark.data.loading import DataLike, DataSource, open_data
from certmark.data.request import Request
from certmark.errors import InputError
from certmark.lazy import torch
from certmark.models.answers import Answers, Reading
from certmark.models.card import Card
from certmark.models.runtimes import Runtime
from certmark.models.spec import Spec
from certmark.noise import Noise, parse_noise
from certmark.randomness import digest


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model with its preprocessing. `certmark.load_model` makes one."""

    runtime: Runtime
    spec: Spec = field(default_factory=Spec)
    card: Card | None = None
    files: tuple[Path, ...] = ()
    name: str | None = None
    """The user's word for which model this is, where certmark cannot see inside it."""
    arguments: tuple[str, ...] = ("MODEL",)
    """What opens the same model on the command line."""
    resize: bool = False
    """Whether arrays of another size are resized, as pictures always are."""
    reading: Reading | None = None
    """How its outputs are read, if a client has seen some."""

    @property
    def backend(self) -> Runtime:
        return self.runtime

    @property
    def module(self) -> torch.nn.Module:
        """The PyTorch module, without the preprocessing in `spec`."""
        if self.runtime.module is None:
            raise InputError("this model is not a PyTorch module")
        return self.runtime.module

    @property
    def classes(self) -> int | None:
        from_names = len(self.spec.class_names) if self.spec.class_names else None
        from_card = self.card.classes if self.card else None
        return (self.reading and self.reading.classes) or from_card or from_names

    @property
    def noise(self) -> str | None:
        """The noise that the model was trained under, if its file says."""
        return self.card.noise if self.card else None

    @property
    def identity(self) -> str | None:
        """Tells this model from others, so that saved work is never mixed up. None: it cannot."""
        runtime = self.runtime
        if runtime.sha256 is None and self.name is None:
            return None
        settings = self.spec.model_dump_json(exclude={"class_names"})
        variant = [] if runtime.variant is None else [runtime.variant]
        return digest(runtime.sha256 or "", self.name or "", settings, *variant).hex()

    def query(self, images: Batch) -> Answers:
        """The answers to one NCHW batch from 0 to 1. A job that asks more has its own client."""
        from certmark.models.client import Client

        return Client(self).query(images)

    def on(self, device: torch.device) -> Classifier:
        return replace(self, runtime=self.runtime.on(device))

    def with_module(self, module: torch.nn.Module) -> Classifier:
        """The same kind of model, with other weights."""
        return replace(self, runtime=self.runtime.with_module(module))

    def noise_or_own(self, noise: str | Noise | None) -> Noise | None:
        if noise is not None and str(noise) != self.noise:
            return parse_noise(noise)
        return self.card.trained_noise() if self.card else None

    def settled_spec(self, shape: Shape) -> Spec:
        """The spec with nothing left to work out."""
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
        spec = self.spec
        request = Request(spec.input_shape, self.resize, spec.class_names, labels, spec.framing)
        return open_data(data, request)
