"""One small exchange with a service that the user named."""

from certmark.errors import RunError
from certmark.models.endpoints.address import Address
from certmark.models.endpoints.connection import Connection, Failure
from certmark.models.endpoints.wire import Malformed, Message

_LARGEST_REPLY = 2**20
_PATIENCE = 30  # seconds


def exchange(url: str, content: bytes | None = None, content_type: str = "") -> bytes:
    address = Address(url)
    message = None if content is None else Message(content, {"content-type": content_type})
    try:
        return Connection(address, _PATIENCE, _LARGEST_REPLY).exchange(address.path, message).body
    except (Failure, Malformed) as error:  # the path is left out, since it may hold a token
        raise RunError(f"no usable reply from {address.host}: {error}") from None
