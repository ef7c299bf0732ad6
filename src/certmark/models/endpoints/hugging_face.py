"""Hugging Face's image classification task: one picture file in, the best few labels out."""

import base64
from typing import Any

from numpy.typing import NDArray

from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.outputs import ranked
from certmark.models.endpoints.wire import Malformed, Message, Strict, as_shaped, parse_json

# An answer from a cache would hide a changed model from the canaries.
_HEADERS = {"accept": "application/json", "x-use-cache": "false"}


class _Scored(Strict):
    label: str
    score: float


class HuggingFace(Protocol):
    title = "Hugging Face"
    formats = 2  # the file's bytes; then base64 in JSON
    usual_input = Input(datatype="BYTES", shape=(1,))

    @staticmethod
    def recognises(path: str) -> bool:
        return True

    def request(self, name: str, tensor: NDArray[Any], format: int) -> Message:
        (file,) = tensor
        message = Message(file, {"content-type": "image/png"})
        if format == 1:
            message = Message.of_json({"inputs": base64.b64encode(file).decode()})
        return Message(message.body, {**message.headers, **_HEADERS})

    def answers(self, reply: Message, images: int) -> NDArray[Any]:
        entries = parse_json(reply.body)
        if not isinstance(entries, list):
            raise Malformed("it is not a list of labels and scores; check --protocol")
        if len(entries) == 1 and isinstance(entries[0], list):  # a batch of one
            (entries,) = entries
        scored = (as_shaped(_Scored, each) for each in entries)
        return ranked([[(each.label, each.score) for each in scored]])
