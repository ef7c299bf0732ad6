"""A denoiser in front of a model, which together are one classifier."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from certmark.data.images import Batch, shape_text
from certmark.errors import InputError
from certmark.lazy import torch
from certmark.models.classifier import Classifier
from certmark.models.meter import Meter
from certmark.models.runtimes import Keep, Refused, Runtime
from certmark.noise import Noise
from certmark.randomness import digest


class DenoisedRuntime(Runtime):
    base: Classifier
    front: Runtime

    def __init__(self, denoiser: Runtime, base: Classifier) -> None:
        self.front, self.base, self._inner = denoiser, base, base.runtime
        self.name = f"a denoiser in {denoiser.name}, then {self._inner.name}"
        self.address, self.variant = self._inner.address, self._inner.variant
        self.is_8_bit, self.takes_pictures = self._inner.is_8_bit, self._inner.takes_pictures
        self.workers = self._inner.workers
        if denoiser.device == self._inner.device:  # images then need never leave it
            self.device = denoiser.device

    @property
    def joint_hash(self) -> str:
        return digest(self.front.sha256 or "", self.base.identity or "").hex()

    @property
    def sha256(self) -> str | None:
        return self._inner.sha256 and self.joint_hash

    @property
    def precision(self) -> str:
        narrowed = self.front.precision != "float32"
        return self.front.precision if narrowed else self._inner.precision

    @property
    def tolerance(self) -> float:
        return max(self.front.tolerance, self._inner.tolerance)

    @property
    def mixes_images(self) -> bool:
        return self._inner.mixes_images

    @property
    def short_of_memory(self) -> bool:
        return self.front.short_of_memory or self._inner.short_of_memory

    def on(self, device: torch.device) -> Runtime:
        return DenoisedRuntime(self.front.on(device), self.base.on(device))

    def layers_behind(self, batch: Batch) -> dict[str, frozenset[object]] | None:
        return self._inner.layers_behind(self._denoised(batch))

    def batch_size(self, dimension: int) -> int:
        return self._inner.batch_size(dimension)

    def hold_batch_size(self) -> None:
        self._inner.hold_batch_size()

    def run(self, batch: Batch) -> Any:
        return self._inner.run(self._denoised(batch))

    def forward(self, inputs: torch.Tensor) -> Any:
        cleaned = self.front.forward(inputs).clip(0, 1)
        return self._inner.forward(self.base.spec.prepare(cleaned).contiguous())

    def ask(self, batch: Batch, meter: Meter, keep: Keep, refused: Refused | None = None) -> None:
        if self.address is None:
            super().ask(batch, meter, keep, refused)
        else:
            self._inner.ask(self._denoised(batch), meter, keep, refused)

    def _denoised(self, batch: Batch) -> Batch:
        size = self.front.batch_size(batch[0].size)  # a server's batch can be far larger
        parts = (self.front.run(batch[at : at + size]) for at in range(0, len(batch), size))
        cleaned: Batch = np.concatenate([each.cpu().numpy() for each in parts])
        return self.base.spec.prepare(cleaned.clip(0, 1))


def behind_denoiser(denoiser: Classifier, base: Classifier) -> Classifier:
    card = denoiser.card
    if card is None or card.denoiser_for is None or denoiser.runtime.module is None:
        raise InputError(
            "--base goes with a denoiser: diffusers:NAME, or a file from `harden --via denoiser`"
        )
    shape, wanted = card.spec.input_shape, base.spec.input_shape
    if shape and wanted and shape != wanted and not denoiser.runtime.diffusion:
        raise InputError(
            f"the denoiser is for {shape_text(shape)}, and --base takes {shape_text(wanted)}"
        )
    kept = {"outputs", "output_name", "threshold", "class_names", "framing"}
    runtime, (model, *options) = DenoisedRuntime(denoiser.runtime, base), base.arguments
    return replace(
        base,
        runtime=runtime,
        spec=card.spec.updated(base.spec.model_dump(include=kept)),
        card=card,
        files=(*denoiser.files, *base.files),
        name=_name(base.name, runtime),
        arguments=(denoiser.arguments[0], f"--base={model}", *options),
    )


def for_noise(model: Classifier, noise: Noise, precision: str | None) -> Classifier:
    """With any diffusion model in it at the time step for `noise`, and in `precision`."""
    front, base = model.runtime.front, model.runtime.base
    if front is None or base is None or (tuned := front.for_noise(noise, precision)) is front:
        return model
    runtime = DenoisedRuntime(tuned, base)
    return replace(model, runtime=runtime, name=_name(base.name or model.name, runtime))


def _name(base: str | None, runtime: DenoisedRuntime) -> str | None:
    return base and f"{base}, denoised as {runtime.joint_hash[:16]}"
