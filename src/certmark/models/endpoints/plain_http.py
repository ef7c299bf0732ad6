"""Any web API that takes one picture file, and answers in JSON."""

import base64
import re
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import httpx
from numpy.typing import NDArray

from certmark.errors import InputError
from certmark.models.endpoints.backend import Protocol
from certmark.models.endpoints.inputs import Input
from certmark.models.endpoints.replies import Reader
from certmark.models.endpoints.wire import Blank, Malformed, Message, parse_json
from certmark.settings.models import EndpointSettings

_PNG = "image/png"
_ONE_NAME = re.compile(r"[^<{\[\n]{1,200}")


class PlainHttp(Protocol):
    title = "HTTP"
    advice = "check --send, which is body, multipart:FIELD or json:FIELD, and --input-shape"
    usual_forms: ClassVar[tuple[str, ...]] = (
        "multipart:file",
        "multipart:image",
        "json:image",
        "body",
    )
    """Those that are tried without --send."""
    headers: ClassVar[dict[str, str]] = {"accept": "application/json"}
    bare_answers: ClassVar[bool] = False
    """Whether a reply is known to be an answer and nothing else."""

    def __init__(self, path: str, settings: EndpointSettings) -> None:
        super().__init__(path, settings)
        if settings.input_name or settings.output_name:
            raise InputError(
                f"{self.title} has no tensors: give --send and --read, not --input-name or "
                "--output-name"
            )
        self._reader = Reader(settings.read)

    @staticmethod
    def recognises(path: str) -> bool:
        return False

    def input_among(self, declared: list[Input]) -> Input:
        return Input(datatype="BYTES", shape=(1,))

    def formats(self, input: Input) -> list[Callable[[NDArray[Any]], Message]]:
        said = self.settings.send
        writers = [*map(_writer, self.usual_forms if said is None else [said])]
        if said and said.startswith("json:"):  # an API for browsers may want a data URL
            writers.append(partial(writers[0], prefix=f"data:{_PNG};base64,"))
        return [partial(self._request, each) for each in writers]

    def answers(self, reply: Message, images: int) -> Any:
        trusted = self.bare_answers or self.settings.read == "@"
        try:
            content = parse_json(reply.body)
        except Blank:
            raise
        except Malformed as error:
            content = reply.body.decode(errors="replace").strip()
            if not _ONE_NAME.fullmatch(content):
                raise
            if not trusted:
                raise Malformed(f"{error} (if it is a class's name, give --read @)") from None
        return self._reader.answer(content, trusted)

    def _request(self, write: Callable[[bytes], Message], files: NDArray[Any]) -> Message:
        message = write(files[0])
        return Message(message.body, {**message.headers, **self.headers})


def _writer(form: str) -> Callable[..., Message]:
    match form.partition(":"):
        case "body", "", "":
            return lambda file: Message(file, {"content-type": _PNG})
        case "multipart", _, field if field:
            return partial(_in_a_form, field)
        case "json", _, field if field:
            return partial(_in_json, field)
    raise InputError(f"--send is body, multipart:FIELD or json:FIELD, not {form!r}")


def _in_a_form(field: str, file: bytes) -> Message:
    request = httpx.Request("POST", "/", files={field: ("image.png", file, _PNG)})
    return Message(request.read(), {"content-type": request.headers["content-type"]})


def _in_json(field: str, file: bytes, prefix: str = "") -> Message:
    """The field may lie deep, as `instances[0].image.b64` does."""
    content: object = prefix + base64.b64encode(file).decode()
    for step in reversed(re.findall(r"\[0?\]|[^.\[\]]+", field)):
        content = [content] if step.startswith("[") else {step: content}
    return Message.of_json(content)
