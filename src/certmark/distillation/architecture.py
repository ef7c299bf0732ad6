"""What `--arch` names, or what suits the images: settled and checked before any query is paid."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certmark.data.images import Images, Shape, shape_text
from certmark.devices import seeded
from certmark.errors import CertmarkError, InputError, RunError
from certmark.models.architectures import check_architecture
from certmark.models.canaries import fixed_canaries
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.conversion import to_onnx
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.pretrained import (
    LARGE_SIDE,
    RESNET,
    TRANSFORMER,
    is_pretrained,
    published_weights,
    usual_side,
    with_side,
)
from certmark.models.rescale import Rescale, scaled
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.spec import Spec
from certmark.progress import log
from certmark.settings.training import DistilSettings
from certmark.training.trainable import Trainable, require_module

_SMALLEST_PHOTO = 32
_LARGEST_SMALL_PICTURE = 64
_NORMALISATIONS = nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm


@dataclass(frozen=True)
class Architecture:
    name: str
    """One of certmark's, or the identity of the `given` model."""
    pretrained: bool
    given: Classifier | None = None
    """The user's own student, which takes the job's images."""

    @staticmethod
    def of(settings: DistilSettings, shape: Shape, device: torch.device) -> "Architecture":
        arch = settings.arch
        if arch is None:
            arch = _usual(shape, settings.method)
        if not names_architecture(arch):
            if settings.method == "published":
                raise InputError("--method published takes only certmark's own architectures")
            return _of_model(arch, shape, device, settings)
        if pretrained := is_pretrained(name := with_side(str(arch), shape, device)):
            published_weights(name)
        return Architecture(name, pretrained)


def names_architecture(arch: ModelLike) -> bool:
    """And not a MODEL, whose every form has a colon or a suffix. Refuses an unknown name."""
    if not isinstance(arch, str) or (not is_pretrained(arch) and {":", "."} & set(arch)):
        return False
    check_architecture(arch, also=", or give a trainable MODEL such as timm:NAME")
    return True


def _usual(shape: Shape, method: str) -> str:
    channels, *sides = shape
    colour_photos = channels == 3 and min(sides) >= _SMALLEST_PHOTO
    large_in_grey = channels == 1 and min(sides) > _LARGEST_SMALL_PICTURE
    if method == "default" and (colour_photos or large_in_grey):
        return TRANSFORMER if min(sides) >= LARGE_SIDE else RESNET
    return "small-cnn" if math.prod(shape) <= 1024 else "cnn"


class Resized(nn.Module):
    """A model that was made for images of another shape, with its preprocessing."""

    def __init__(self, model: Classifier, given: Shape, wanted: Shape) -> None:
        super().__init__()
        self.rescale, self.network, self._spec = Rescale(given, wanted), model.module, model.spec

    def forward(self, images: Tensor) -> Any:
        return self.network(self._spec.prepare(self.rescale(images)).contiguous())

    def extra_repr(self) -> str:
        return self._spec.summary  # so that the module's hash covers it


def _of_model(
    arch: ModelLike, shape: Shape, device: torch.device, settings: DistilSettings
) -> Architecture:
    with seeded(settings.seed or 0):  # so that a resumed run and every rank start alike
        model = as_classifier(arch, settings.device)
    require_module(model, "--arch names the student, and training")
    pretrained, sample = _has_learnt(model, arch), Images.of(fixed_canaries(shape))
    blank = {"class_names": None, "framing": None}
    record = model.card.training_record if model.card else ()
    card = Card(architecture=None, classes=None, spec=Spec(), training_record=record)
    model = Classifier(model.runtime, model.spec.model_copy(update=blank), card, model.files)
    if (own := model.spec.input_shape) not in (None, shape):
        assert own is not None
        wanted = scaled(shape, min(usual_side(shape, device), max(own[1:])), own[0])
        module = Resized(model, shape, wanted if takes(model, wanted) else own).to(device)
        spec = Spec(**model.spec.model_dump(include={"outputs", "threshold", "output_name"}))
        model = replace(model, runtime=TorchRuntime(module), spec=spec)
    try:
        model = settled(model, sample.batch())
        Trainable(model, sample)
    except InputError as error:
        raise InputError(f"--arch cannot learn {shape_text(shape)} images: {error}") from error
    model = replace(model, spec=model.settled_spec(shape))
    if settings.out is not None:
        try:
            to_onnx(model, shape)
        except RunError as error:
            if isinstance(model.module, Resized):
                raise InputError(
                    f"nothing could load the substitute, because {error}; give an --arch that "
                    f"takes {shape_text(shape)} images as they are"
                ) from error
            log.warning(
                "The file will run only as the --weights of --arch, with as many outputs as the "
                "black box has, because %s",
                error,
            )
    return Architecture(model.identity or "unknown", pretrained, model)


def takes(model: Classifier, shape: Shape) -> bool:
    """Whether it runs on images of this shape. A transformer, for one, may take only its own."""
    try:
        model.query(np.zeros((2, *shape), np.float32))
    except CertmarkError:
        return False
    return True


def _has_learnt(model: Classifier, arch: ModelLike) -> bool:
    """A new normalisation layer scales all its channels alike, and a trained one does not. Without
    such layers, only weights from a file or a hub count as trained."""
    parts = (each for each in model.module.modules() if isinstance(each, _NORMALISATIONS))
    if scales := [each.weight for each in parts if each.weight is not None]:
        return any(bool(each.min() < each.max()) for each in scales)
    from_hub = isinstance(arch, str) and arch.startswith(("timm:", "hf:"))
    return from_hub or bool(model.files)
