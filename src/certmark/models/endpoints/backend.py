"""The runtime for a model behind HTTP, in any protocol."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from numpy.typing import NDArray

from certmark.data.images import Batch
from certmark.errors import CertmarkError, InputError, RunError
from certmark.models.endpoints.connection import Connection, Failure
from certmark.models.endpoints.dispatch import Dispatcher, Pace
from certmark.models.endpoints.inputs import Input, the_input
from certmark.models.endpoints.wire import Blank, Malformed, Message, TooLarge, parse_json
from certmark.models.meter import Meter
from certmark.models.runtimes import Keep, Refused, Runtime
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
    def answers(self, reply: Message, images: int) -> Any:
        """Outputs by name, or for each image a row or a dict of scores. Raises `Malformed`."""


class HttpRuntime(Runtime):
    address: str

    def __init__(self, connection: Connection, protocol: Protocol) -> None:
        settings = protocol.settings
        pace = Pace(settings.concurrency, settings.rate, settings.retries)
        self._connection, self._protocol = connection, protocol
        self.address, self.name = str(connection.address), protocol.title
        self.variant, self.workers = connection.address.hash_of_query(), pace.concurrency
        self._input = protocol.input_among(self._declared(pace))
        self._formats, self.is_8_bit = protocol.formats(self._input), self._input.is_8_bit
        self.spec, self.takes_pictures = self._input.spec, self._input.is_picture
        self._dispatcher = Dispatcher[Any](
            self.address, pace, len(self._formats), self._input.fixed_batch, protocol.advice
        )
        self._one_caller = threading.Lock()

    def completed(self, spec: Spec) -> Spec:
        self._input.check(spec)
        return spec

    def batch_size(self, dimension: int) -> int:
        usual = min(_USUAL_REQUEST_IMAGES, max(1, _USUAL_REQUEST_PIXELS // dimension))
        return self._dispatcher.largest_request(self._protocol.settings.request_size or usual)

    def hold_batch_size(self) -> None:
        self._dispatcher.stop_growing()

    def ask(self, batch: Batch, meter: Meter, keep: Keep, refused: Refused | None = None) -> None:
        self._input.check_sides(batch.shape[1:])

        def send(rows: slice, format: int) -> Any:
            return self._exchange(batch[rows], format)

        with self._one_caller:
            most = self.batch_size(batch[0].size)
            self._dispatcher.run(len(batch), most, send, keep, meter, refused)

    def _exchange(self, images: Batch, format: int) -> Any:
        protocol, quote = self._protocol, self._connection.address.quote
        request = self._formats[format](self._input.tensor(images))
        try:
            reply = self._connection.exchange(protocol.inference_path, request)
            answers = protocol.answers(reply, self._input.fixed_batch or len(images))
            if not isinstance(answers, Mapping):
                return answers[: len(images)]  # without those to a fixed batch's padding
            padded = (self._input.fixed_batch or 0) > len(images)
            return {
                quote(n): a[: len(images)] if padded and a.ndim else a for n, a in answers.items()
            }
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
