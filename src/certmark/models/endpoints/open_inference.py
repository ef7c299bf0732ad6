"""The Open Inference Protocol, version 2, as KServe and Triton speak it over HTTP."""

import re
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from certmark.errors import InputError, RunError
from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.replies import answers_among
from certmark.models.endpoints.wire import Message, Strict, as_shaped, decode, encode
from certmark.settings.models import EndpointSettings

_MODEL_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?/?$")


class _Declared(Strict):
    name: str
    datatype: str
    shape: list[int]


class _Metadata(Strict):
    inputs: list[_Declared]


class OpenInference(Protocol):
    title = "Open Inference v2"

    def __init__(self, path: str, settings: EndpointSettings) -> None:
        super().__init__(path, settings)
        if settings.read is not None:
            raise InputError("Open Inference replies are tensors: give --output-name, not --read")
        if self.recognises(path):
            self.metadata_path = _MODEL_PATH.sub(_without_verb, path)
            self.inference_path = f"{self.metadata_path}/infer"
        self._version: dict[str, object] = {}

    @staticmethod
    def recognises(path: str) -> bool:
        return _MODEL_PATH.search(path) is not None

    def declared(self, metadata: object) -> list[Input]:
        inputs = as_shaped(_Metadata, metadata).inputs
        return [Input(each.name, each.datatype, tuple(each.shape)) for each in inputs]

    def formats(self, input: Input) -> list[Callable[[NDArray[Any]], Message]]:
        """Binary tensors, which KServe takes without saying so; then JSON."""
        name, output = input.name, self.settings.output_name
        fields = {} if output is None else {"outputs": [{"name": output}]}
        in_binary = {**fields, "parameters": {"binary_data_output": True}}
        return [
            lambda tensor: encode(in_binary, "inputs", {name: tensor}, binary=[name]),
            lambda tensor: encode(fields, "inputs", {name: tensor}, binary=()),
        ]

    def answers(self, reply: Message, images: int) -> Any:
        fields, outputs = decode(reply, "outputs")
        version = fields.get("model_version")
        if version and self._version.setdefault("first", version) != version:
            raise RunError(
                "the endpoint changed to another version of its model during the run; "
                "name one, as /v2/models/NAME/versions/N"
            )
        # In the replies of `certmark serve`, the radii would pass for scores.
        served = "prediction" if {"prediction", "abstained", "radius"} <= outputs.keys() else None
        return answers_among(outputs, images, self.settings.output_name or served)


def _without_verb(match: re.Match[str]) -> str:
    return match[0].rstrip("/").removesuffix(match[2] or "")
