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
            "Scale the short side and take the centre: 1 is the largest square, and 0.875 is "
            "ImageNet's.",
            between(0, 1, above=True),
        ),
    ] = None
    clip: Annotated[
        _Numbers, Option("LOW,HIGH", "Clip noisy pixels, for example to 0,1.", parse=numbers)
    ] = None
    layout: Annotated[_Text, Option("nchw|nhwc", "Default: from the input's shape.")] = None
    channels: Annotated[
        _Text,
        Option("rgb|bgr", "The model's order of colours. Default: rgb.", one_of("rgb", "bgr")),
    ] = None
    pixel_scale: Annotated[int | None, Option("1|255", "The model's white. Default: 1.")] = None
    mean: Annotated[
        _Numbers, Option("R,G,B", "Subtracted after the pixel scale.", parse=numbers)
    ] = None
    std: Annotated[_Numbers, Option("R,G,B", "Divided by after the mean.", parse=numbers)] = None
    outputs: Annotated[
        _Text, Option("KIND", "logits, probabilities or labels. Default: from the answers.")
    ] = None
    classes: Annotated[
        PathLike | Sequence[str] | None,
        Option("FILE", "Class names in output order: one on each line, or a list as published."),
    ] = None
    output_name: Annotated[
        _Text, Option("NAME", "Of several outputs, the name or the place of the class scores.")
    ] = None
    threshold: Annotated[float | None, Option("T", "Where one score splits two classes.")] = None
    name: Annotated[
        _Text,
        Option(
            "",
            "Your word that a function is the same one as last time, so that a job can resume.",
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
            "For a URL: v2, tf-serving, hf, torchserve, mlflow or http. Default: from its path.",
        ),
    ] = None
    send: Annotated[
        _Text,
        Option(
            "FORM",
            "A picture as body, multipart:FIELD or json:FIELD; or a tensor, as float32:-1,784.",
        ),
    ] = None
    read: Annotated[_Text, Option("EXPRESSION", "A JMESPath to the reply's class or scores.")] = (
        None
    )
    token_env: Annotated[
        _Text, Option("NAME", "The environment variable that holds the URL's token.")
    ] = None
    token_header: Annotated[
        _Text, Option("NAME", "The token's header. Default: Authorization, as Bearer.")
    ] = None
    input_name: Annotated[_Text, Option("NAME", "The endpoint's input tensor.")] = None
    output_name: Annotated[_Text, Option("NAME", "The endpoint's output tensor.")] = None
    concurrency: Annotated[int, Option("N", "Requests at once.", between(1, 256))] = 4
    rate: Annotated[
        float | None,
        Option("R", "The most requests in a second.", between(0, above=True), flag="--rate-limit"),
    ] = None
    timeout: Annotated[float, Option("S", "Seconds for one request.", between(0, above=True))] = 60
    retries: Annotated[int, Option("N", "For each failed request.", at_least(0))] = 10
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
        "ModelLike | None", Option("MODEL", "Also measure agreement with this model.")
    ] = None
    queries: Cap = None


class ExportSettings(Settings):
    """Write a model as ONNX, in float or int8."""

    model: Model
    out: Annotated[PathLike, Option("FILE", "The .onnx file to write.", writes=Output((".onnx",)))]
    _: KW_ONLY
    int8: Annotated[bool, Option("", "Quantise, calibrating on --data under noise.")] = False
    data: MaybeData = None
    split: Split = None
    noise: MaybeNoise = None
    overwrite: Overwrite = False
