"""One small exchange with a service that the user named."""

import httpx

from certmark.errors import RunError
from certmark.models.endpoints.address import printable

_LARGEST_REPLY = 10**6
_PATIENCE = 30  # seconds


def exchange(url: str, content: bytes | None = None, content_type: str | None = None) -> bytes:
    headers = {"Accept-Encoding": "identity"}
    headers |= {"Content-Type": content_type} if content_type else {}
    method, reply = "GET" if content is None else "POST", bytearray()
    try:
        with httpx.stream(method, url, content=content, headers=headers, timeout=_PATIENCE) as got:
            if got.status_code != httpx.codes.OK:
                raise RunError(f"{printable(url)} answered with status {got.status_code}")
            for piece in got.iter_raw():
                reply += piece
                if len(reply) > _LARGEST_REPLY:
                    raise RunError(f"the reply of {printable(url)} is over 1 MB")
    except (httpx.HTTPError, httpx.InvalidURL) as error:  # its text may quote credentials
        raise RunError(f"cannot reach {printable(url)}: {type(error).__name__}") from None
    return bytes(reply)
