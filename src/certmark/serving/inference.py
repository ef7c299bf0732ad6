"""The served model as the Open Inference Protocol sees it: its tensors, requests and replies."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from certmark.errors import InputError
from certmark.models.endpoints.wire import DATATYPES, Message, Strict, as_shaped, decode, encode
from certmark.serving.certifier import Answer, Certifier
from certmark.smoothing.smoothed import now

VERSION = "1"
OUTPUTS = {
    "prediction": "INT64",
    "class_name": "BYTES",
    "abstained": "BOOL",
    "radius": "FP64",
    "alpha": "FP64",
    "draws": "INT64",
    "model_input_radius": "FP64",
}
_ON_ABSTAINING = {"prediction": -1, "class_name": ""}  # a tensor has no null


class _Parameters(Strict):
    binary_data: bool | None = None
    binary_data_output: bool = False


class _Wanted(Strict):
    name: str
    parameters: _Parameters | None = None


class Asked(Strict):
    """A request, apart from its inputs."""

    id: str | None = Field(None, max_length=1024)
    parameters: _Parameters | None = None
    outputs: list[_Wanted] | None = None

    def wanted(self) -> dict[str, bool]:
        """The outputs to give, and whether each goes as bytes."""
        usual = self.parameters is not None and self.parameters.binary_data_output
        own = {
            each.name: each.parameters and each.parameters.binary_data
            for each in self.outputs or ()
        }
        return {
            name: usual if own.get(name) is None else bool(own[name]) for name in own or OUTPUTS
        }


def read_request(message: Message) -> tuple[Asked, NDArray[Any]]:
    """And its one tensor: of pixels, or of picture files."""
    fields, tensors = decode(message, "inputs")
    asked = as_shaped(Asked, fields)
    if len(tensors) != 1:
        raise InputError(f"the model has one input, `image`, and was sent {len(tensors)}")
    if not asked.wanted().keys() <= OUTPUTS.keys():
        raise InputError(f"the model's outputs are {', '.join(OUTPUTS)}")
    (tensor,) = tensors.values()
    if tensor.dtype == object and "data" in fields["inputs"][0]:  # JSON holds only text
        try:
            tensor = np.array([*map(base64.b64decode, tensor.flat)], object)
        except ValueError:
            raise InputError("in JSON, a picture file is written in base64") from None
    return asked, tensor


def reply(asked: Asked, answers: Sequence[Answer], name: str, certifier: Certifier) -> Message:
    def column(output: str) -> NDArray[Any]:
        values = (getattr(answer, output) for answer in answers)
        filled = [_ON_ABSTAINING[output] if value is None else value for value in values]
        return np.array(filled, DATATYPES[OUTPUTS[output]])

    about = certifier.description
    parameters = {
        "norm": certifier.norm,
        "noise": about.noise,
        "classifier": about.sha256 or about.name or "unknown",
        "time": now(),
        "notes": "; ".join(certifier.notes),
    }
    fields = {"model_name": name, "model_version": VERSION, "parameters": parameters}
    wanted = asked.wanted()
    return encode(
        fields if asked.id is None else fields | {"id": asked.id},
        "outputs",
        {output: column(output) for output in wanted},
        binary=[output for output in wanted if wanted[output]],
    )


def metadata(name: str, certifier: Certifier) -> dict[str, object]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "certmark",
        "inputs": [{"name": "image", "datatype": "FP32", "shape": [-1, *certifier.shape]}],
        "outputs": [{"name": each, "datatype": OUTPUTS[each], "shape": [-1]} for each in OUTPUTS],
    }
