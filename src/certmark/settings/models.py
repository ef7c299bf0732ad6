"""The options of MODEL, and the settings of the jobs that describe or convert one."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated

from certmark.files import PathLike
from certmark.settings import Option, Output, Settings
from certmark.settings.common import (
    Cap,
    InputShape,
    Limit,
    MaybeData,
    MaybeNoise,
    Model,
    Overwrite,
    Speed,
    Split,
)
from certmark.settings.values import at_least, between, numbers, one_of

if TYPE_CHECKING:
    from certmark.models.loading import ModelLike

_Numbers = Sequence[float] | None
_Text = str | None


class ModelSettings(Settings):
    """What a model does not say of itself."""

    model: Model
    _: KW_ONLY
    weights: Annotated[
        PathLike | None,
        Option("FILE", "A state dict or checkpoint for file.py:factory, timm:NAME or hf:NAME."),
    ] = None
    base: Annotated[
        "ModelLike | None",
        Option("MODEL", "The model behind a denoiser, which the other options then describe."),
    ] = None
    input_shape: InputShape = None
    crop: Annotated[
        float | None,
        Option(
            "SHARE",
            "Crop the centre of each picture instead of stretching it. 1 takes the largest "
            "square, and 0.875 is ImageNet's usual crop.",
            between(0, 1, above=True),
        ),
    ] = None
    clip: Annotated[
        _Numbers,
        Option(
            "LOW,HIGH",
            "Clip noisy pixels to this range, such as 0,1, before the model sees them.",
            parse=numbers,
        ),
    ] = None
    layout: Annotated[
        _Text,
        Option(
            "nchw|nhwc",
            "Whether the model takes its channels first or last. Default: found from the shape of "
            "its input.",
        ),
    ] = None
    channels: Annotated[
        _Text,
        Option(
            "rgb|bgr",
            "The order in which the model takes the colours. Default: rgb.",
            one_of("rgb", "bgr"),
        ),
    ] = None
    pixel_scale: Annotated[
        int | None, Option("1|255", "The value that the model takes for a white pixel. Default: 1.")
    ] = None
    mean: Annotated[
        _Numbers,
        Option(
            "R,G,B",
            "The mean to subtract from each channel, after --pixel-scale is applied.",
            parse=numbers,
        ),
    ] = None
    std: Annotated[
        _Numbers,
        Option(
            "R,G,B",
            "The standard deviation to divide each channel by, after the mean is subtracted.",
            parse=numbers,
        ),
    ] = None
    outputs: Annotated[
        _Text,
        Option(
            "KIND",
            "What the model returns: logits, probabilities or labels. Default: found from its "
            "first answers.",
        ),
    ] = None
    classes: Annotated[
        PathLike | Sequence[str] | None,
        Option(
            "FILE",
            "The class names in the order of the model's outputs: one on each line, or a JSON, "
            "CSV or Python list.",
        ),
    ] = None
    output_name: Annotated[
        _Text,
        Option(
            "NAME", "The name or position of the class scores, if the model has several outputs."
        ),
    ] = None
    threshold: Annotated[
        float | None,
        Option(
            "T",
            "For a model with a single score, the value above which it answers class 1. Default: "
            "0 for a logit, and 0.5 for a probability.",
        ),
    ] = None
    name: Annotated[
        _Text,
        Option(
            "",
            "A name for a Python function. By giving the same name again, you vouch that it is "
            "unchanged, so that a job can resume.",
            python_only=True,
        ),
    ] = None


class EndpointSettings(Settings):
    """How to ask a model that is behind a URL."""

    url: Annotated[str, Option("", "The model's http(s) address.", python_only=True)]
    _: KW_ONLY
    protocol: Annotated[
        _Text,
        Option(
            "NAME",
            "The protocol of a URL: v2, tf-serving, hf, torchserve, mlflow or http. Default: "
            "found from its path.",
        ),
    ] = None
    send: Annotated[
        _Text,
        Option(
            "FORM",
            "How a URL takes images: as a file in body, multipart:FIELD or json:FIELD, or as a "
            "tensor such as uint8 or float32:-1,784.",
        ),
    ] = None
    read: Annotated[
        _Text,
        Option(
            "EXPRESSION",
            "A JMESPath expression that finds the class or the scores in a URL's reply.",
        ),
    ] = None
    token_env: Annotated[
        _Text, Option("NAME", "The environment variable that holds the URL's token.")
    ] = None
    token_header: Annotated[
        _Text,
        Option(
            "NAME", "The header that carries the token. Default: Authorization, as a bearer token."
        ),
    ] = None
    input_name: Annotated[_Text, Option("NAME", "The name of the URL's input tensor.")] = None
    output_name: Annotated[_Text, Option("NAME", "The name of the URL's output tensor.")] = None
    concurrency: Annotated[
        int, Option("N", "How many requests to have open at once.", between(1, 256))
    ] = 4
    rate: Annotated[
        float | None,
        Option("R", "The most requests in a second.", between(0, above=True), flag="--rate-limit"),
    ] = None
    timeout: Annotated[
        float, Option("S", "How many seconds to wait for a reply.", between(0, above=True))
    ] = 60
    retries: Annotated[
        int, Option("N", "How many times to retry a failed request.", at_least(0))
    ] = 10
    request_size: Annotated[
        int | None, Option("N", "The most images in one request.", at_least(1))
    ] = None


class InspectSettings(Speed):
    """Show a model's input, classes and accuracy."""

    model: Model
    data: MaybeData = None
    _: KW_ONLY
    split: Split = None
    limit: Limit = None
    against: Annotated[
        "ModelLike | None",
        Option("MODEL", "Also measure how often this other model gives the same answers."),
    ] = None
    queries: Cap = None


class ExportSettings(Settings):
    """Write a model as ONNX, in float or int8."""

    model: Model
    out: Annotated[PathLike, Option("FILE", "The .onnx file to write.", writes=Output((".onnx",)))]
    _: KW_ONLY
    int8: Annotated[
        bool, Option("", "Quantise the model to int8, calibrated on noisy copies of --data.")
    ] = False
    data: MaybeData = None
    split: Split = None
    noise: MaybeNoise = None
    overwrite: Overwrite = False
