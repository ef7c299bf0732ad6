"""A model behind HTTP, as a classifier."""

import math

from certmark.errors import InputError, require_at_least
from certmark.models.classifier import Classifier
from certmark.models.endpoints.address import Address
from certmark.models.endpoints.backend import EndpointBackend, Protocol
from certmark.models.endpoints.connection import Connection
from certmark.models.endpoints.dispatch import Pace
from certmark.models.endpoints.hugging_face import HuggingFace
from certmark.models.endpoints.open_inference import OpenInference
from certmark.models.endpoints.tensorflow_serving import TensorFlowServing

# A URL belongs to the first that recognises its path.
_PROTOCOLS: dict[str, type[Protocol]] = {
    "v2": OpenInference,
    "tf-serving": TensorFlowServing,
    "hf": HuggingFace,
}
_MOST_CONCURRENCY = 256


def endpoint(
    url: str,
    *,
    protocol: str | None = None,
    concurrency: int = 4,
    rate: float | None = None,
    timeout: float = 60,
    retries: int = 10,
    request_size: int | None = None,
    token_env: str | None = None,
    token_header: str | None = None,
    input_name: str | None = None,
    output_name: str | None = None,
) -> Classifier:
    """The model at `url`. Opening it reads the server's metadata, and sends no image.

    `protocol` is `v2`, `tf-serving` or `hf`; by default the URL's path decides. At most `rate`
    requests start in a second, each of up to `request_size` images, and each is tried again up to
    `retries` times. `token_env` names the environment variable that holds a token for this URL. It
    is sent as a bearer token, or bare in the header `token_header`.

    Pass the result to `load_model` to say what the server does not say of itself.
    """
    if not 1 <= concurrency <= _MOST_CONCURRENCY:
        raise InputError(f"--concurrency is from 1 to {_MOST_CONCURRENCY}, not {concurrency}")
    require_at_least("--retries", retries, 0)
    require_at_least("--request-size", request_size, 1)
    for option, value in (("--rate-limit", rate), ("--timeout", timeout)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{option} must be above 0, not {value}")
    address = Address(url, token_env, token_header)
    chosen = protocol or next(
        name for name, each in _PROTOCOLS.items() if each.recognises(address.path)
    )
    if chosen not in _PROTOCOLS:
        raise InputError(f"--protocol is one of {', '.join(_PROTOCOLS)}, not {protocol!r}")
    backend = EndpointBackend(
        Connection(address, timeout, concurrency),
        _PROTOCOLS[chosen](address.path, input_name, output_name),
        Pace(concurrency, rate, retries),
        request_size,
    )
    options = {
        "protocol": protocol,
        "token-env": token_env,
        "token-header": token_header,
        "input-name": input_name,
        "output-name": output_name,
    }
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    name = f"{address}, output {output_name}" if output_name else str(address)
    return Classifier(backend, backend.spec, name=name, arguments=(str(address), *words))
