"""The options that several jobs share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.files import PathLike
from certmark.settings import Option, Settings
from certmark.settings.values import at_least, error_rate, shape

if TYPE_CHECKING:
    from certmark.data.loading import DataLike
    from certmark.models.loading import ModelLike
    from certmark.noise import Noise
    from certmark.watermark.scheme import Scheme

_DATA_FORMS = (
    "a folder, an .npz, CSV or Parquet file, an archive, or a standard set such as cifar10"
)
NOISE_FORMS = (
    "The noise, such as gaussian:0.5, where the number is its standard deviation on pixels from "
    "0 to 1. The others are laplace:S, uniform:S, gennorm:S,beta=B, pareto:S,beta=B, cauchy:S and "
    "splitting:S"
)
MODEL = Option(
    "MODEL",
    "A certmark .safetensors file, an .onnx file, file.py:factory, timm:NAME, hf:NAME or a URL.",
    argument=True,
)
"""A command that has this argument also gets the options of `load_model` and `endpoint`."""

Model = Annotated["ModelLike", MODEL]
Data = Annotated["DataLike", Option("DATA", f"The images: {_DATA_FORMS}.")]
MaybeData = Annotated["DataLike | None", Option("DATA", f"Images of the task: {_DATA_FORMS}.")]
Split = Annotated[
    str | None,
    Option(
        "NAME",
        "The part of the data to use: train, val or test. Default: train for jobs that train, "
        "and test for the others.",
    ),
]
Limit = Annotated[
    int | None,
    Option(
        "N",
        "Use only a sample of this many images. It is always the same sample, and holds each "
        "class in proportion to its size.",
        at_least(1),
    ),
]
InputShape = Annotated[
    Sequence[int] | None,
    Option(
        "C,H,W", "The model's channels, height and width. Images are resized to fit.", parse=shape
    ),
]
ChosenNoise = Annotated["str | Noise", Option("NOISE", f"{NOISE_FORMS}.")]
MaybeNoise = Annotated[
    "str | Noise | None", Option("NOISE", f"{NOISE_FORMS}. Default: the model's own.")
]
Seed = Annotated[
    int | None,
    Option(
        "N",
        "Make the run repeatable. Its secrets can then be guessed, so use this only for "
        "experiments.",
    ),
]
Alpha = Annotated[
    float,
    Option(
        "A",
        "The highest probability of a false match, certificate or prediction that you accept.",
        error_rate,
    ),
]
Cap = Annotated[
    int | None, Option("N", "The most images to send to the model, including retries.", at_least(1))
]
Rate = Annotated[
    float | None, Option("R", "The highest learning rate, relative to the size of the weights.")
]
Overwrite = Annotated[bool, Option("", "Replace an output that exists. A key is never replaced.")]
Afresh = Annotated[bool, Option("", "Replace outputs that exist, and start afresh.")]
KeyPath = Annotated[PathLike, Option("FILE", "The key file. Keep it secret.")]
Passphrase = Annotated[
    str | None,
    Option("", "The key's passphrase. Default: $CERTMARK_PASSPHRASE.", python_only=True),
]
OwnScheme = Annotated[
    "str | Scheme | None",
    Option("module:Class", "Your own watermarking scheme, if the key was made with one."),
]


class Speed(Settings):
    """What changes how fast a job runs, and nothing that it guarantees."""

    _: KW_ONLY
    device: Annotated[str, Option("NAME", "Where to run the model: auto, cpu, cuda or cuda:N.")] = (
        "auto"
    )
