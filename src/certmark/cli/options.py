"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option

import certmark
from certmark.errors import InputError

if TYPE_CHECKING:
    from certmark.models.classifier import Classifier

OpenModel: TypeAlias = Callable[[], "Classifier"]

_DATA_FORMS = (
    "a folder, an .npz, CSV or Parquet file, an archive, a standard set's own files, "
    "or mnist, fashion-mnist, cifar10, cifar100, svhn or tiny-imagenet"
)
_MODEL_FORMS = (
    "A certmark .safetensors file, an .onnx file, file.py:factory, timm:NAME, hf:NAME or a URL."
)
_NOISE_FORM = (
    "gaussian:S, laplace:S, uniform:S, gennorm:S,beta=B, pareto:S,beta=B, cauchy:S or splitting:S, "
    "where S is the standard deviation on pixels from 0 to 1"
)


def _text(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, show_default=False)


def file_option(help: str) -> Any:
    return _text("FILE", help)


Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Data = Annotated[Path, Option("--data", metavar="DATA", help=f"Images: {_DATA_FORMS}.")]
MaybeData = Annotated[
    Path | None, Option("--data", metavar="DATA", help=f"Labelled images: {_DATA_FORMS}.")
]
Split = Annotated[str | None, _text("NAME", "train, val or test. Default: the one that fits.")]
Limit = Annotated[int | None, _text("N", "Use only the first N images.")]
Seed = Annotated[int | None, _text("N", "Repeatable, and so guessable, randomness.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Alpha = Annotated[float, Option(metavar="A", help="The chance of a false result that you accept.")]
Norm = Annotated[float, Option(metavar="P", help="The Lp norm, from 1 to inf.")]
Draws = Annotated[int, Option(metavar="N", help="The most noisy copies of one image.")]
Noise = Annotated[str, Option("--noise", metavar="NOISE", help=f"{_NOISE_FORM}.")]
MaybeNoise = Annotated[
    str | None, Option("--noise", metavar="NOISE", help=f"{_NOISE_FORM}. Default: the model's own.")
]
Precision = Annotated[
    str | None, _text("TYPE", "Run a PyTorch model in float32, float16 or bfloat16.")
]
ModelOut = Annotated[Path, file_option("The .safetensors file to write.")]
Key = Annotated[Path, file_option("The key file. Keep it secret.")]
Epochs = Annotated[int | None, _text("N", "Passes over the images.")]
Rate = Annotated[float | None, _text("R", "The peak learning rate, relative to the weights' size.")]
Mirror = Annotated[bool, Option("--mirror", help="Also train on mirror images (photos, not text).")]
Queries = Annotated[
    int | None, _text("N", "The most images to send. Default: 50,000 or by --images.")
]
Budget = Annotated[
    int | None, _text("N", "The most images to send, retries included. --draws is lowered to fit.")
]
Cap = Annotated[int | None, _text("N", "The most images to send, retries included.")]
OwnScheme = Annotated[str | None, _text("module:Class", "Your own scheme, if the key is for one.")]
Method = Annotated[str, Option(metavar="NAME", help="default, or published: Li et al.'s.")]
Consistency = Annotated[
    float | None, _text("W", "More gives larger radii, and fewer right answers.")
]
Zeta = Annotated[
    float, Option(metavar="Z", help="Also abstain if a rival has over Z times the votes.")
]
Iota = Annotated[float, Option(metavar="I", help="Also abstain on a share of the votes up to I.")]
Unlabelled = Annotated[Path | None, _text("DATA", "Images to ask about. Default: procedural ones.")]
Student = Annotated[str | None, _text("NAME", "The substitute's architecture; see `train`.")]
Ledger = Annotated[Path | None, file_option("Where paid answers are kept. Default: OUT.ledger.")]
InputShape = Annotated[str | None, _text("C,H,W", "The model's input. Images are resized to it.")]
Encrypt = Annotated[
    bool,
    Option("--encrypt", help="Encrypt the key. Type a passphrase, or set CERTMARK_PASSPHRASE."),
]
Coins = Annotated[int | None, _text("N", "Single coins. More cost more. Default: up to 768.")]
Reserve = Annotated[
    int | None, _text("N", "More coins, for a final check. Default: up to 64; none on little data.")
]
ValData = Annotated[Path | None, _text("DATA", "Labelled images to tune on.")]
LabelsOnly = Annotated[bool, Option("--labels-only", help="Ignore the suspect's scores.")]
Decoys = Annotated[
    Path | None, _text("DATA", "Other images of the kind, to hide the probes among.")
]
DecoysPerProbe = Annotated[int, Option(metavar="N", help="While the decoys last.")]
KeptAnswers = Annotated[
    Path | None, file_option("Keep the answers here. Default for a URL: until the test ends.")
]


def numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """A list such as `0.25,0.5` or `2/255`."""
    if text is None:
        return None
    try:
        parts = [part.partition("/") for part in text.strip("[]() ,").split(",")]
        return tuple(float(top) / float(bottom if slash else 1) for top, slash, bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{option} takes numbers separated by commas, not {text!r}") from None


def shape(text: str | None) -> tuple[int, ...] | None:
    sides = numbers("--input-shape", text and text.lower().replace("x", ",").replace("×", ","))
    if sides is not None and (len(sides) != 3 or not all(side.is_integer() for side in sides)):
        raise InputError(f"--input-shape is three whole numbers, C,H,W, not {text!r}")
    return sides and tuple(map(int, sides))


def _open_model(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_FORMS)],
    weights: Annotated[
        Path | None,
        file_option("A state dict or checkpoint for file.py:factory, timm:NAME or hf:NAME."),
    ] = None,
    base: Annotated[
        str | None, _text("MODEL", "The model behind a denoiser, which the next options describe.")
    ] = None,
    input_shape: InputShape = None,
    clip: Annotated[str | None, _text("LOW,HIGH", "Clip noisy pixels, for example to 0,1.")] = None,
    layout: Annotated[str | None, _text("nchw|nhwc", "Default: from the input's shape.")] = None,
    pixel_scale: Annotated[int | None, _text("1|255", "The model's white. Default: 1.")] = None,
    mean: Annotated[str | None, _text("R,G,B", "Subtracted after the pixel scale.")] = None,
    std: Annotated[str | None, _text("R,G,B", "Divided by after the mean.")] = None,
    outputs: Annotated[
        str | None, _text("KIND", "logits, probabilities or labels. Default: from the answers.")
    ] = None,
    classes: Annotated[
        Path | None, file_option("Class names in output order, one on each line.")
    ] = None,
    threshold: Annotated[float | None, _text("T", "Where one score splits two classes.")] = None,
    protocol: Annotated[
        str | None, _text("NAME", "For a URL: v2, tf-serving or hf. Default: from its path.")
    ] = None,
    token_env: Annotated[
        str | None, _text("NAME", "The environment variable that holds the URL's token.")
    ] = None,
    token_header: Annotated[
        str | None, _text("NAME", "The token's header. Default: Authorization, as Bearer.")
    ] = None,
    concurrency: Annotated[int | None, _text("N", "Requests at once. Default: 4.")] = None,
    rate_limit: Annotated[float | None, _text("R", "The most requests in a second.")] = None,
    timeout: Annotated[float | None, _text("S", "Seconds for one request. Default: 60.")] = None,
    retries: Annotated[int | None, _text("N", "For each failed request. Default: 10.")] = None,
    request_size: Annotated[int | None, _text("N", "The most images in one request.")] = None,
    input_name: Annotated[str | None, _text("NAME", "The endpoint's input tensor.")] = None,
    output_name: Annotated[str | None, _text("NAME", "The endpoint's output tensor.")] = None,
) -> "Classifier":
    from certmark.models.user_code import is_url

    settings: dict[str, Any] = {
        "protocol": protocol,
        "token_env": token_env,
        "token_header": token_header,
        "concurrency": concurrency,
        "rate": rate_limit,
        "timeout": timeout,
        "retries": retries,
        "request_size": request_size,
        "input_name": input_name,
        "output_name": output_name,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    described: str | Classifier = base or model
    if is_url(base or model):
        described = certmark.endpoint(base or model, **given)
    elif given:
        option = next(iter(given)).replace("rate", "rate-limit").replace("_", "-")
        raise InputError(f"--{option} is for a model that is given as an http(s) URL")
    return certmark.load_model(
        model if base else described,
        base=described if base else None,
        weights=weights,
        input_shape=shape(input_shape),
        clip=numbers("--clip", clip),
        layout=layout,
        pixel_scale=pixel_scale,
        mean=numbers("--mean", mean),
        std=numbers("--std", std),
        outputs=outputs,
        classes=classes,
        threshold=threshold,
    )


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command MODEL and its options, in place of a first parameter that opens the model."""
    model, *described = inspect.signature(_open_model).parameters.values()
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_model(**given: Any) -> None:
        chosen = {each.name: given.pop(each.name) for each in (model, *described)}
        command(functools.partial(_open_model, **chosen), **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (model, *own, *described)]
    with_model.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_model.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_model
