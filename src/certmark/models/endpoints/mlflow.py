"""MLflow's scoring server, which declares nothing about its model."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.replies import Reader
from certmark.models.endpoints.wire import Message, parse_json, to_json
from certmark.settings.models import EndpointSettings


class MLflow(Protocol):
    title = "MLflow"

    def __init__(self, path: str, settings: EndpointSettings) -> None:
        super().__init__(path, settings)
        self._reader = Reader(settings.read, settings.output_name)

    @staticmethod
    def recognises(path: str) -> bool:
        return path.rstrip("/").endswith("/invocations")

    def formats(self, input: Input) -> list[Callable[[NDArray[Any]], Message]]:
        name = self.settings.input_name

        def as_tensor(tensor: NDArray[Any]) -> Message:
            return Message.of_json({"inputs": {name: to_json(tensor)} if name else to_json(tensor)})

        def as_table(files: NDArray[Any]) -> Message:
            table = {"columns": [name or "image"], "data": to_json(files.reshape(-1, 1))}
            return Message.of_json({"dataframe_split": table})

        # Only in a table does MLflow decode the base64 of a binary column.
        return [as_table, as_tensor] if input.datatype == "BYTES" else [as_tensor]

    def answers(self, reply: Message, images: int) -> Any:
        return self._reader.predictions(parse_json(reply.body), images)
