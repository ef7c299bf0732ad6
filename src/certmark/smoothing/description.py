"""Which classifier a certificate is about, as results and certificate files store it."""

from collections.abc import Iterator
from typing import Annotated

from certmark.data.images import Shape, shape_text
from certmark.models.classifier import Classifier
from certmark.models.runtimes import Diffusion
from certmark.models.runtimes.processor import instruction_set
from certmark.models.spec import UNLESS_NONE, Record, Spec
from certmark.noise import Sampler
from certmark.stats.tabulated import Tabulated


class Base(Record):
    """The model behind a denoiser."""

    sha256: str | None
    spec: Spec
    denoiser_sha256: str | None
    diffusion: Annotated[Diffusion | None, UNLESS_NONE] = None


class Endpoint(Record):
    """A model that certmark can only ask, and so cannot hash."""

    address: str
    assumption: str = (
        "each answer depends on its own input alone, and the model did not change during the run"
    )
    rounding: str | None
    """What is done to noisy pixels, inside the classifier, so that they can be sent."""


class Description(Record):
    sha256: str | None
    name: str | None
    runtime: str
    precision: str
    spec: Spec
    noise: str
    noise_table: Tabulated | None
    pixels: str
    substitute_for: str | None
    base: Base | None
    endpoint: Annotated[Endpoint | None, UNLESS_NONE] = None
    exported_from: Annotated[str | None, UNLESS_NONE] = None
    """The hash of the PyTorch module, or of the float graph, from which the graph was made."""
    instruction_set: Annotated[str | None, UNLESS_NONE] = None
    """Of the processor, if certmark itself ran the model on it."""
    batch: Annotated[int | None, UNLESS_NONE] = None
    """The size to which every batch was padded, if the runtime was compiled for one."""

    def caveats(self, model: Classifier) -> Iterator[str]:
        if self.endpoint and self.endpoint.rounding:
            yield f"noisy images are {self.endpoint.rounding}, as part of the classifier"
        elif clip := self.spec.clip:
            yield "noisy images are clipped to {:g} to {:g}, as part of the classifier".format(
                *clip
            )
        if self.substitute_for:
            yield "these answers are the smoothed substitute's, and say nothing about the black box"
        if (
            self.base
            and model.card
            and model.card.denoiser_for not in ("unknown", self.base.sha256)
        ):
            yield "the denoiser was trained for another model, so less may be certified"
        if self.base and self.base.diffusion:
            yield from self._about_diffusion(self.base.spec.input_shape)

    def _about_diffusion(self, of_base: Shape | None) -> Iterator[str]:
        yield "if the diffusion model was trained on these images, it will do worse on new ones"
        if not self.noise.startswith("gaussian:"):
            yield "the diffusion model learnt to remove Gaussian noise, so less may be certified"
        if (own := self.spec.input_shape) and of_base not in (None, own):
            yield (
                f"noise is added and removed at the diffusion model's {shape_text(own)}, and the "
                f"result is resized to {shape_text(of_base or ())} for the model behind it"
            )


def describe(
    model: Classifier, sampler: Sampler, shape: Shape, precision: str, exported_from: str | None
) -> Description:
    runtime, base, endpoint = model.runtime, None, None
    if (inner := runtime.base) and (front := runtime.front):
        base = Base(
            sha256=inner.runtime.sha256,
            spec=inner.spec,
            denoiser_sha256=front.sha256,
            diffusion=front.diffusion,
        )
    if runtime.address is not None:
        rounding = "clipped to 0 to 1 and sent as 8 bits" if runtime.is_8_bit else None
        endpoint = Endpoint(address=runtime.address, rounding=rounding)
    card = (inner or model).card
    local = (inner or model).runtime
    on_processor = not local.on_gpu and (local.graph, local.module) != (None, None)
    if base and base.diffusion:  # which runs here, wherever the model behind it does
        on_processor |= not (runtime.front or runtime).on_gpu
    return Description(
        sha256=runtime.sha256,
        name=model.name,
        runtime=runtime.name,
        precision=precision,
        spec=model.settled_spec(shape),
        noise=str(sampler.noise),
        noise_table=sampler.noise.table,
        pixels=sampler.pixels,
        substitute_for=card.substitute_for if card else None,
        base=base,
        endpoint=endpoint,
        exported_from=exported_from,
        instruction_set=instruction_set() if on_processor else None,
        batch=runtime.constant_batch,
    )
