"""A model behind HTTP, as a classifier."""

from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.endpoints.address import Address
from certmark.models.endpoints.backend import HttpRuntime, Protocol
from certmark.models.endpoints.connection import Connection
from certmark.models.endpoints.hugging_face import HuggingFace
from certmark.models.endpoints.mlflow import MLflow
from certmark.models.endpoints.open_inference import OpenInference
from certmark.models.endpoints.plain_http import PlainHttp
from certmark.models.endpoints.tensorflow_serving import TensorFlowServing
from certmark.models.endpoints.torchserve import TorchServe
from certmark.settings import job
from certmark.settings.models import EndpointSettings
from certmark.urls import refuse_token_in_path

MOST_REPLY_BYTES = 32 * 2**20

# A URL belongs to the first that recognises its path.
_PROTOCOLS: dict[str, type[Protocol]] = {
    "v2": OpenInference,
    "tf-serving": TensorFlowServing,
    "torchserve": TorchServe,
    "mlflow": MLflow,
    "hf": HuggingFace,
    "http": PlainHttp,
}
_REPEATED = "protocol", "send", "read", "token_env", "token_header", "input_name", "output_name"


@job(EndpointSettings)
def endpoint(settings: EndpointSettings) -> Classifier:
    """Open a model that is behind a URL. This reads the server's metadata, and sends no image.

    Every job accepts the result. Pass it to `load_model` to add any preprocessing that the server
    does not do.
    """
    refuse_token_in_path(settings.url)
    address = Address(settings.url, settings.token_env, settings.token_header)
    protocol = _protocol(settings, address.path)(address.path, settings)
    connection = Connection(address, settings.timeout, MOST_REPLY_BYTES, settings.concurrency)
    runtime = HttpRuntime(connection, protocol)
    given = {name: value for name in _REPEATED if (value := getattr(settings, name)) is not None}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    # Ledgers are filed under the name, so a URL without these options keeps its own.
    choices = {"output": settings.output_name, "send": settings.send, "read": settings.read}
    name = ", ".join([str(address), *(f"{key} {value}" for key, value in choices.items() if value)])
    return Classifier(runtime, runtime.spec, name=name, arguments=(str(address), *words))


def _protocol(settings: EndpointSettings, path: str) -> type[Protocol]:
    if settings.protocol is None:
        found = next(each for each in _PROTOCOLS.values() if each.recognises(path))
        return PlainHttp if found is HuggingFace and (settings.send or settings.read) else found
    if settings.protocol not in _PROTOCOLS:
        raise InputError(f"--protocol is one of {', '.join(_PROTOCOLS)}, not {settings.protocol!r}")
    return _PROTOCOLS[settings.protocol]
