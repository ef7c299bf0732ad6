"""TensorFlow Serving's REST API for prediction, in its row format. KServe's v1 is the same."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel

from certmark.errors import InputError
from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.replies import Reader
from certmark.models.endpoints.wire import Message, as_shaped, parse_json, to_json
from certmark.settings.models import EndpointSettings

_MODEL_PATH = re.compile(r"/v1/models/[^/:]+(/(versions|labels)/[^/:]+)?(?P<verb>:\w+)?/?$")
_DATATYPES = {"DT_FLOAT": "FP32", "DT_DOUBLE": "FP64", "DT_HALF": "FP16", "DT_STRING": "BYTES"}


class _Side(BaseModel):
    size: int  # written as text, as protobuf writes all 64-bit numbers


class _Shape(BaseModel):
    dim: list[_Side] = []


class _Declared(BaseModel):
    dtype: str
    tensor_shape: _Shape = _Shape()


class _Signature(BaseModel):
    inputs: dict[str, _Declared]


class TensorFlowServing(Protocol):
    title = "TensorFlow Serving"
    usual_input = Input(usual_layout="nhwc")

    def __init__(self, path: str, settings: EndpointSettings) -> None:
        super().__init__(path, settings)
        self._reader = Reader(settings.read, settings.output_name)
        if match := _MODEL_PATH.search(path):
            if match["verb"] not in (None, ":predict"):
                raise InputError(f"{match['verb']} takes no image tensors; end the URL in :predict")
            model = path.rstrip("/").removesuffix(":predict")
            self.metadata_path, self.inference_path = f"{model}/metadata", f"{model}:predict"

    @staticmethod
    def recognises(path: str) -> bool:
        return _MODEL_PATH.search(path) is not None

    def declared(self, metadata: object) -> list[Input]:
        for key in "metadata", "signature_def", "signature_def", "serving_default":
            metadata = metadata.get(key) if isinstance(metadata, dict) else None
        return [
            Input(
                name,
                _DATATYPES.get(each.dtype, each.dtype.removeprefix("DT_")),
                tuple(side.size for side in each.tensor_shape.dim) or None,
                "nhwc",
            )
            for name, each in as_shaped(_Signature, metadata).inputs.items()
        ]

    def formats(self, input: Input) -> list[Callable[[NDArray[Any]], Message]]:
        """KServe declares no inputs, so the names in its samples are tried for a file."""
        names = [self.settings.input_name]
        if names == [None] and self.settings.send and input.is_picture:
            names += "image", "image_bytes", "data"
        return [partial(_request, name) for name in names]

    def answers(self, reply: Message, images: int) -> Any:
        return self._reader.predictions(parse_json(reply.body), images)


def _request(name: str | None, tensor: NDArray[Any]) -> Message:
    rows = to_json(tensor, lambda file: {"b64": file})
    return Message.of_json({"instances": [{name: row} for row in rows] if name else rows})
