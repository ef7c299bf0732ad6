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
    "a folder, an .npz, CSV or Parquet file, an archive, a standard set's own files, "
    "or mnist, fashion-mnist, cifar10, cifar100, svhn or tiny-imagenet"
)
_NOISE_FORMS = (
    "gaussian:S, laplace:S, uniform:S, gennorm:S,beta=B, pareto:S,beta=B, cauchy:S or splitting:S, "
    "where S is the standard deviation on pixels from 0 to 1"
)
MODEL = Option(
    "MODEL",
    "A certmark .safetensors file, an .onnx file, file.py:factory, timm:NAME, hf:NAME or a URL.",
    argument=True,
)
"""A command that has this argument also gets the options of `load_model` and `endpoint`."""

Model = Annotated["ModelLike", MODEL]
Data = Annotated["DataLike", Option("DATA", f"Images: {_DATA_FORMS}.")]
MaybeData = Annotated["DataLike | None", Option("DATA", f"Labelled images: {_DATA_FORMS}.")]
Split = Annotated[str | None, Option("NAME", "train, val or test. Default: the one that fits.")]
Limit = Annotated[
    int | None,
    Option(
        "N",
        "Use a fixed sample of N images, from all classes in proportion. A larger N extends it.",
        at_least(1),
    ),
]
InputShape = Annotated[
    Sequence[int] | None,
    Option("C,H,W", "The model's input. Images are resized to it.", parse=shape),
]
ChosenNoise = Annotated["str | Noise", Option("NOISE", f"{_NOISE_FORMS}.")]
MaybeNoise = Annotated[
    "str | Noise | None", Option("NOISE", f"{_NOISE_FORMS}. Default: the model's own.")
]
Seed = Annotated[int | None, Option("N", "Repeatable, and so guessable, randomness.")]
Alpha = Annotated[float, Option("A", "The chance of a false result that you accept.", error_rate)]
Cap = Annotated[int | None, Option("N", "The most images to send, retries included.", at_least(1))]
Rate = Annotated[
    float | None, Option("R", "The peak learning rate, relative to the weights' size.")
]
Overwrite = Annotated[bool, Option("", "Replace an output that exists. A key is never replaced.")]
Afresh = Annotated[bool, Option("", "Replace outputs that exist, and start afresh.")]
KeyPath = Annotated[PathLike, Option("FILE", "The key file. Keep it secret.")]
Passphrase = Annotated[
    str | None,
    Option("", "The key's passphrase. Default: $CERTMARK_PASSPHRASE.", python_only=True),
]
OwnScheme = Annotated[
    "str | Scheme | None", Option("module:Class", "Your own scheme, if the key is for one.")
]


class Speed(Settings):
    """What changes how fast a job runs, and nothing that it guarantees."""

    _: KW_ONLY
    device: Annotated[str, Option("NAME", "auto, cpu, cuda or cuda:N.")] = "auto"
