"""One HTTP exchange, bounded in time and size."""

import json
import re
import time
import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

import httpx

from certmark.models.endpoints.address import Address
from certmark.models.endpoints.wire import CappedBody, Message
from certmark.urls import redacted

_IDLE_SECONDS = 2  # under servers' usual 5, or a request would meet a closing connection
# As Triton and TensorFlow Serving put it.
_BATCH_LIMIT = re.compile(r"batch-size must be <= \d|larger than maximum input batch size")


@dataclass
class Failure(Exception):
    """An exchange that brought no answer."""

    reason: str
    status: int | None = None
    """None: no whole reply came. 200: it had NaN, null or nothing in place of an answer."""
    retry_after: float | None = None
    sent: bool = True
    """False only if there never was a connection."""

    def __str__(self) -> str:
        return self.reason

    @property
    def too_large(self) -> bool:
        return self.status == 413 or bool(_BATCH_LIMIT.search(self.reason))

    @property
    def busy(self) -> bool:
        return self.status in (408, 429, 502, 503, 504, 529)

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.busy or (self.status >= 500 and self.status != 501)

    @property
    def may_be_the_format(self) -> bool:
        return self.sent and self.status in (None, 400, 415, 422, 500, 501)

    @property
    def may_be_the_image(self) -> bool:
        return self.status in (200, 204, 400, 422, 451, 500)


class Connection:
    """Threads may share it. It follows no redirect: images and credentials are for one address."""

    def __init__(self, address: Address, timeout: float, most_bytes: int, concurrency: int = 1):
        self.address, self._timeout, self._most_bytes = address, timeout, most_bytes
        self._client = httpx.Client(
            headers={"user-agent": "certmark", "accept-encoding": "gzip", **address.headers},
            timeout=timeout,
            limits=httpx.Limits(
                max_connections=None,
                max_keepalive_connections=concurrency,
                keepalive_expiry=_IDLE_SECONDS,
            ),
            mounts={f"all://{address.host}": None} if address.is_loopback else None,  # no proxy
        )
        weakref.finalize(self, self._client.close)

    def exchange(self, path: str, message: Message | None = None) -> Message:
        """POST the message, or GET if there is none. Raises `Failure`, or `Malformed`."""
        url, deadline = self.address.at(path), time.monotonic() + self._timeout
        if message is None:
            request = self._client.build_request("GET", url)
        else:
            request = self._client.build_request(
                "POST", url, content=message.body, headers=message.headers
            )
        request.url, body = url, CappedBody(self._most_bytes)
        try:
            with closing(self._client.send(request, stream=True)) as response:
                for piece in response.iter_raw():  # httpx would unpack without a limit
                    body.add(piece)
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("the reply trickles")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise Failure(f"cannot connect: {self.address.quote(error)}", sent=False) from None
        except httpx.TimeoutException:
            raise Failure(f"no whole reply within --timeout {self._timeout:g} s") from None
        except httpx.RequestError as error:
            raise Failure(f"the connection broke: {self.address.quote(error)}") from None
        status, headers = response.status_code, response.headers
        if status in (200, 201):
            return body.message(headers)
        if response.has_redirect_location:
            target = redacted(str(httpx.URL(url).join(headers["location"]))).partition("?")[0]
            target = self.address.quote(target)
            raise Failure(f"it redirects to {target}; if you trust that URL, give it", status)
        reason = f"HTTP {status}: {self.address.quote(_complaint(body.message(headers).body))}"
        if status == 503 and "Prediction failed" in reason:  # TorchServe's handler raised
            status = 500
        raise Failure(reason, status, _retry_after(headers))


def _complaint(body: bytes) -> object:
    with suppress(ValueError, TypeError, StopIteration, RecursionError):
        fields = json.loads(body)
        return next(fields[key] for key in ("error", "message", "detail") if key in fields)
    return body.decode(errors="replace")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds. The header holds a number of them, or a date."""
    text = headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            return max(0.0, mktime_tz(date) - time.time())
    return None
