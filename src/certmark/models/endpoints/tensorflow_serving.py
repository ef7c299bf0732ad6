"""TensorFlow Serving's REST API for prediction, in its row format. KServe's v1 is the same."""

import base64
import re
from typing import Annotated, Any

from numpy.typing import NDArray
from pydantic import BaseModel, Field

from certmark.errors import InputError
from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.outputs import answers_in
from certmark.models.endpoints.wire import (
    Malformed,
    Message,
    Strict,
    as_shaped,
    from_json,
    parse_json,
)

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


class _Reply(Strict):
    predictions: Annotated[list[Any], Field(min_length=1)]


class TensorFlowServing(Protocol):
    title = "TensorFlow Serving"
    usual_input = Input(usual_layout="nhwc")

    def __init__(self, path: str, input_name: str | None, output_name: str | None) -> None:
        super().__init__(path, input_name, output_name)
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

    def request(self, name: str, tensor: NDArray[Any], format: int) -> Message:
        instances = _with_base64(tensor.tolist()) if tensor.dtype == object else tensor.tolist()
        if self.input_name is not None:
            instances = [{name: each} for each in instances]
        return Message.of_json({"instances": instances})

    def answers(self, reply: Message, images: int) -> NDArray[Any]:
        rows = as_shaped(_Reply, parse_json(reply.body)).predictions
        if len(rows) != images:
            raise Malformed(f"it answers {images} images with {len(rows)} predictions")
        if not isinstance(rows[0], dict):  # the name of a lone output is left out
            return answers_in({"predictions": from_json(rows)}, images, None)
        if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
            raise Malformed("its predictions name different outputs")
        names = [name for name in rows[0] if name == self.output_name] or rows[0]
        outputs = {name: from_json([row[name] for row in rows]) for name in names}
        return answers_in(outputs, images, self.output_name)


def _with_base64(files: Any) -> Any:
    if isinstance(files, list):
        return [_with_base64(each) for each in files]
    return {"b64": base64.b64encode(files).decode()}
