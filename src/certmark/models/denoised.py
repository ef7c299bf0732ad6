"""A denoiser in front of a model, which together are one classifier."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray

from certmark.data.images import Batch, shape_text
from certmark.errors import InputError
from certmark.models.backend import Backend
from certmark.models.classifier import Classifier
from certmark.models.module import ModuleBackend
from certmark.randomness import digest


@dataclass(frozen=True)
class DenoisedBackend:
    denoiser: ModuleBackend
    base: Classifier

    @property
    def runtime(self) -> str:
        return f"a denoiser in {self.denoiser.runtime}, then {self.base.backend.runtime}"

    @property
    def precision(self) -> str:
        return self.base.backend.precision

    @property
    def sha256(self) -> str | None:
        return self.base.backend.sha256 and _joint_hash(self.denoiser, self.base)

    @property
    def workers(self) -> int:
        # On CUDA each call sets and restores global flags for its precision.
        return self.base.backend.workers if self.denoiser.device.type == "cpu" else 1

    def on(self, device: torch.device) -> "DenoisedBackend":
        base = self.base.with_backend(on_device(self.base.backend, device))
        return DenoisedBackend(self.denoiser.on(device), base)

    def inputs_for_base(self, batch: Batch) -> Batch:
        return self.base.spec.prepare(self.denoiser.run(batch).clip(0, 1))

    def run(self, batch: Batch) -> NDArray[Any]:
        return self.base.backend.run(self.inputs_for_base(batch))


def on_device(backend: Backend, device: torch.device) -> Backend:
    if isinstance(backend, ModuleBackend):
        return replace(backend.on(device))  # hashed afresh: the user may have trained it since
    return backend.on(device) if isinstance(backend, DenoisedBackend) else backend


def _joint_hash(denoiser: ModuleBackend, base: Classifier) -> str:
    return digest(denoiser.sha256 or "", base.identity or "").hex()


def behind_denoiser(denoiser: Classifier, base: Classifier) -> Classifier:
    card = denoiser.card
    if card is None or card.denoiser_for is None or not isinstance(denoiser.backend, ModuleBackend):
        raise InputError("--base goes with a denoiser from `harden --via denoiser`")
    shape, wanted = card.spec.input_shape, base.spec.input_shape
    if shape and wanted and shape != wanted:
        raise InputError(
            f"the denoiser is for {shape_text(shape)}, and --base takes {shape_text(wanted)}"
        )
    kept = base.spec.model_dump(include={"outputs", "threshold", "class_names", "framing"})
    model, *options = base.arguments
    return Classifier(
        DenoisedBackend(denoiser.backend, base),
        card.spec.updated(kept),
        card,
        files=(*denoiser.files, *base.files),
        name=base.name and f"{base.name}, denoised as {_joint_hash(denoiser.backend, base)[:16]}",
        arguments=(denoiser.arguments[0], f"--base={model}", *options),
        resize=base.resize,
    )
