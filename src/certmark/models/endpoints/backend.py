"""The adapter for an endpoint, in any protocol."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.errors import CertmarkError, InputError, RunError
from certmark.models.backend import Remote
from certmark.models.endpoints.connection import Connection, Failure
from certmark.models.endpoints.dispatch import Dispatcher, Pace
from certmark.models.endpoints.inputs import Input, the_input
from certmark.models.endpoints.wire import Blank, Malformed, Message, TooLarge, parse_json
from certmark.models.meter import Meter
from certmark.models.spec import Spec
from certmark.settings.models import EndpointSettings

_USUAL_REQUEST_IMAGES = 64
_USUAL_REQUEST_PIXELS = 2**20


class Protocol(ABC):
    """How one kind of server is spoken to."""

    title: ClassVar[str]
    usual_input: ClassVar[Input] = Input()
    """For a server that declares none."""
    advice: ClassVar[str] = "check --input-shape, --layout, --input-name and --send"
    """For a user whose images the server does not understand."""
    inference_path: str
    metadata_path: str | None = None

    def __init__(self, path: str, settings: EndpointSettings) -> None:
        self.inference_path, self.settings = path, settings

    @staticmethod
    @abstractmethod
    def recognises(path: str) -> bool: ...

    def declared(self, metadata: object) -> list[Input]:
        return []

    def input_among(self, declared: list[Input]) -> Input:
        found = the_input(declared, self.settings.input_name, self.usual_input)
        return found if self.settings.send is None else found.sent_as(self.settings.send)

    @abstractmethod
    def formats(self, input: Input) -> list[Callable[[NDArray[Any]], Message]]:
        """The ways to write a request for a tensor. The first that the server takes is used."""

    @abstractmethod
    def answers(self, reply: Message, images: int) -> NDArray[Any]:
        """For each image a row of numbers, or a dict from class to score. Raises `Malformed`."""


class EndpointBackend(Remote):
    def __init__(self, connection: Connection, protocol: Protocol) -> None:
        settings = protocol.settings
        pace = Pace(settings.concurrency, settings.rate, settings.retries)
        self._connection, self._protocol = connection, protocol
        self.address, self.runtime = str(connection.address), protocol.title
        self.variant, self.workers = connection.address.hash_of_query(), pace.concurrency
        self._input = protocol.input_among(self._declared(pace))
        self._formats, self.is_8_bit = protocol.formats(self._input), self._input.is_8_bit
        self._dispatcher = Dispatcher[NDArray[Any]](
            self.address, pace, len(self._formats), self._input.fixed_batch, protocol.advice
        )
        self._one_caller = threading.Lock()

    @property
    def spec(self) -> Spec:
        return self._input.spec

    @property
    def takes_pictures(self) -> bool:
        """Whether it is sent picture files, which it may resize and crop again."""
        return self._input.is_picture

    def request_size(self, dimension: int) -> int:
        """The most images, of so many values each, that one request will hold from now on."""
        usual = min(_USUAL_REQUEST_IMAGES, max(1, _USUAL_REQUEST_PIXELS // dimension))
        return self._dispatcher.largest_request(self._protocol.settings.request_size or usual)

    def hold_request_size(self) -> None:
        """Never again send a request larger than the largest that has been answered."""
        self._dispatcher.stop_growing()

    def check(self, spec: Spec) -> None:
        self._input.check(spec)

    def ask(
        self,
        batch: Batch,
        meter: Meter,
        keep: Callable[[slice, NDArray[Any]], None],
        refused: Callable[[int], None] | None = None,
    ) -> None:
        """With `refused`, an image that the server will not answer is reported there by its row.

        A server that answers none of twenty images in a row, even over several calls, is an error.
        """
        self._input.check_sides(batch.shape[1:])

        def send(rows: slice, format: int) -> NDArray[Any]:
            return self._exchange(batch[rows], format)

        with self._one_caller:
            most = self.request_size(batch[0].size)
            self._dispatcher.run(len(batch), most, send, keep, meter, refused)

    def _exchange(self, images: Batch, format: int) -> NDArray[Any]:
        protocol, quote = self._protocol, self._connection.address.quote
        request = self._formats[format](self._input.tensor(images))
        try:
            reply = self._connection.exchange(protocol.inference_path, request)
            return protocol.answers(reply, self._input.fixed_batch or len(images))[: len(images)]
        except Blank as error:
            raise Failure(f"its reply holds no answer: {quote(error)}", 200) from None
        except Malformed as error:
            cure = "; give a smaller --request-size" * isinstance(error, TooLarge)
            raise RunError(
                f"a reply from {self.address} is no {protocol.title} answer: {quote(error)}{cure}"
            ) from None
        except InputError as error:  # it may list names that the server chose
            raise InputError(quote(error)) from None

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
        except Malformed:
            return []
        except CertmarkError as error:
            failure = error.__cause__
            if not isinstance(failure, Failure) or failure.busy or failure.status is None:
                raise
            return []
        with suppress(Malformed):
            return self._protocol.declared(parse_json(replies[0].body))
        return []
