"""The settings of the jobs that train a network."""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.files import PathLike
from certmark.settings import Long, Option, Output
from certmark.settings.common import (
    NOISE_FORMS,
    Data,
    InputShape,
    MaybeData,
    Model,
    Overwrite,
    Rate,
    Seed,
    Speed,
    Split,
)
from certmark.settings.values import at_least, between, one_of

if TYPE_CHECKING:
    from certmark.data.loading import DataLike
    from certmark.models.loading import ModelLike
    from certmark.noise import Noise

Consistency = Annotated[
    float | None, Option("W", "More gives larger radii, and fewer right answers.", between(0, 100))
]


class Training(Speed, Long):
    _: KW_ONLY
    epochs: Annotated[int | None, Option("N", "Passes over the images.", at_least(1))] = None
    mirror: Annotated[bool, Option("", "Also train on mirror images (photos, not text).")] = False
    seed: Seed = None


class WritingModel(Training):
    shared = True
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option(
            "FILE",
            "The .safetensors file to write.",
            writes=Output((".safetensors",)),
            required=True,
        ),
    ] = None
    overwrite: Overwrite = False
    split: Split = None
    rate: Rate = None


class Querying(Training):
    """For learning from a black box."""

    _: KW_ONLY
    queries: Annotated[
        int | None, Option("N", "The most images to send. Default: by their size and --images.")
    ] = None
    images: Annotated[
        "DataLike | None", Option("DATA", "Images to ask about. Default: procedural ones.")
    ] = None
    arch: Annotated[
        "ModelLike | None",
        Option(
            "NAME",
            "The substitute: an architecture of `train`, or a MODEL that can be trained. "
            "Default: a pretrained one for photos.",
        ),
    ] = None


class TrainSettings(WritingModel):
    """Train a classifier on labelled images."""

    arch: Annotated[
        "ModelLike",
        Option(
            "NAME",
            "For a CPU: mlp, lenet, small-cnn, cnn, resnet8 or resnet20. For a GPU: resnet18, "
            "resnet34, resnet50, densenet121 or wide-resnet34. Pretrained: imagenet-resnet18 or "
            "imagenet-vit-tiny.",
        ),
    ]
    data: Data
    _: KW_ONLY
    input_shape: InputShape = None
    noise: Annotated["str | Noise | None", Option("NOISE", "Train under this noise.")] = None
    consistency: Consistency = None


class DistilSettings(WritingModel, Querying):
    """Learn a substitute for a black box from its answers."""

    model: Model
    _: KW_ONLY
    data: MaybeData = None
    method: Annotated[
        str, Option("NAME", "default, or published: Li et al.'s.", one_of("default", "published"))
    ] = "default"
    ledger: Annotated[
        PathLike | None, Option("FILE", "Where paid answers are kept. Default: OUT.ledger.")
    ] = None
    allow_chance: Annotated[
        bool, Option("", "Keep a model that is no better than guessing, as for an experiment.")
    ] = False


class HardenSettings(DistilSettings):
    """Make a model that can be certified under a noise."""

    noise: Annotated["str | Noise | None", Option("NOISE", f"{NOISE_FORMS}. Or give --radius.")] = (
        None
    )
    _: KW_ONLY
    radius: Annotated[
        float | None,
        Option("R", "Choose the noise for certifying this radius.", between(0, above=True)),
    ] = None
    norm: Annotated[float | None, Option("P", "The Lp norm of --radius. Default: 2.")] = None
    via: Annotated[
        str,
        Option(
            "ROUTE",
            "substitute: copy the model by queries. denoiser: clean its input. weights: train it "
            "on --data.",
            one_of("substitute", "denoiser", "weights"),
        ),
    ] = "substitute"
    consistency: Consistency = None
    zeta: Annotated[float | None, Option("Z", "The threshold in the published training rule.")] = (
        None
    )
