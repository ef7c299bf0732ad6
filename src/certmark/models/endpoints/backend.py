"""The adapter for an endpoint, in any protocol."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.errors import CertmarkError, RunError
from certmark.models.backend import Remote
from certmark.models.endpoints.connection import Connection, Failure
from certmark.models.endpoints.dispatch import Dispatcher, Pace
from certmark.models.endpoints.inputs import Input, the_input
from certmark.models.endpoints.wire import Malformed, Message, parse_json
from certmark.models.meter import Meter
from certmark.models.spec import Spec

_USUAL_REQUEST_IMAGES = 64
_USUAL_REQUEST_PIXELS = 2**20


class Protocol(ABC):
    """How one kind of server is spoken to."""

    title: ClassVar[str]
    formats: ClassVar[int] = 1
    """The number of ways to write a request. The first that the server takes is used."""
    usual_input: ClassVar[Input] = Input()
    """For a server that declares none."""
    inference_path: str
    metadata_path: str | None = None

    def __init__(self, path: str, input_name: str | None, output_name: str | None) -> None:
        self.inference_path, self.input_name, self.output_name = path, input_name, output_name

    @staticmethod
    @abstractmethod
    def recognises(path: str) -> bool: ...

    def declared(self, metadata: object) -> list[Input]:
        return []

    @abstractmethod
    def request(self, name: str, tensor: NDArray[Any], format: int) -> Message: ...

    @abstractmethod
    def answers(self, reply: Message, images: int) -> NDArray[Any]:
        """For each image a row of numbers, or a dict from class to score. Raises `Malformed`."""


class EndpointBackend(Remote):
    def __init__(
        self, connection: Connection, protocol: Protocol, pace: Pace, request_size: int | None
    ) -> None:
        self._connection, self._protocol, self._request_size = connection, protocol, request_size
        self.address, self.runtime = str(connection.address), protocol.title
        self.variant, self.workers = connection.address.hash_of_query(), pace.concurrency
        self._input = the_input(self._declared(pace), protocol.input_name, protocol.usual_input)
        self.is_8_bit = self._input.is_8_bit
        self._dispatcher = Dispatcher[NDArray[Any]](
            self.address, pace, protocol.formats, self._input.fixed_batch
        )
        self._one_caller = threading.Lock()

    @property
    def spec(self) -> Spec:
        return self._input.spec

    def check(self, spec: Spec) -> None:
        self._input.check(spec)

    def ask(self, batch: Batch, meter: Meter, keep: Callable[[slice, NDArray[Any]], None]) -> None:
        protocol, declared = self._protocol, self._input
        declared.check_sides(batch.shape[1:])

        def send(rows: slice, format: int) -> NDArray[Any]:
            images, name = batch[rows], protocol.input_name or declared.name
            request = protocol.request(name, declared.tensor(images), format)
            reply = self._connection.exchange(protocol.inference_path, request)
            try:
                return protocol.answers(reply, declared.fixed_batch or len(images))[: len(images)]
            except Malformed as error:
                reason = self._connection.address.quote(error)
            raise RunError(f"a reply from {self.address} is no {protocol.title} answer: {reason}")

        usual = min(_USUAL_REQUEST_IMAGES, max(1, _USUAL_REQUEST_PIXELS // batch[0].size))
        with self._one_caller:
            self._dispatcher.run(len(batch), self._request_size or usual, send, keep, meter)

    def _declared(self, pace: Pace) -> list[Input]:
        """Nothing, if the server is there but has no metadata to give: gateways often hide it."""
        path, replies = self._protocol.metadata_path, list[Message]()
        if path is None:
            return []
        try:
            Dispatcher[Message](self.address, pace).run(
                1,
                1,
                lambda rows, format: self._connection.exchange(path),
                lambda rows, reply: replies.append(reply),
                Meter(),
            )
        except CertmarkError as error:
            failure = error.__cause__
            if not isinstance(failure, Failure) or failure.busy or failure.status is None:
                raise
            return []
        with suppress(Malformed):
            return self._protocol.declared(parse_json(replies[0].body))
        return []
