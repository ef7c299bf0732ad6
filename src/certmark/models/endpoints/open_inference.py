"""The Open Inference Protocol, version 2, as KServe and Triton speak it over HTTP."""

import re
from typing import Any

from numpy.typing import NDArray

from certmark.errors import RunError
from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.outputs import answers_in
from certmark.models.endpoints.wire import Message, Strict, as_shaped, decode, encode

_MODEL_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?(/infer)?/?$")


class _Declared(Strict):
    name: str
    datatype: str
    shape: list[int]


class _Metadata(Strict):
    inputs: list[_Declared]


class OpenInference(Protocol):
    title = "Open Inference v2"
    formats = 2  # binary tensors, which KServe takes without saying so; then JSON

    def __init__(self, path: str, input_name: str | None, output_name: str | None) -> None:
        super().__init__(path, input_name, output_name)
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

    def request(self, name: str, tensor: NDArray[Any], format: int) -> Message:
        if format == 0:
            fields = {"parameters": {"binary_data_output": True}}
            return encode(fields, "inputs", {name: tensor}, binary=[name])
        return encode({}, "inputs", {name: tensor}, binary=())

    def answers(self, reply: Message, images: int) -> NDArray[Any]:
        fields, outputs = decode(reply, "outputs")
        version = fields.get("model_version")
        if version and self._version.setdefault("first", version) != version:
            raise RunError(
                "the endpoint changed to another version of its model during the run; "
                "name one, as /v2/models/NAME/versions/N"
            )
        return answers_in(outputs, images, self.output_name)


def _without_verb(match: re.Match[str]) -> str:
    return match[0].rstrip("/").removesuffix(match[2] or "")
