"""Who is let in, how much they may send, and the line that they wait in."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from certmark.models.endpoints.address import is_loopback
from certmark.models.endpoints.wire import CappedBody, Message, TooLarge

Result = TypeVar("Result")

SECONDS_FOR_A_BODY = 30
SECONDS_IN_LINE = 60


def try_later(status: int, reason: str) -> HTTPException:
    return HTTPException(status, reason, {"Retry-After": "1"})


def check_caller(request: Request, token: str | None) -> None:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), token.encode()):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise HTTPException(401, "send the token as `Authorization: Bearer TOKEN`", challenge)
        return
    # A web page can make its visitor's browser call loopback, under its own name or across sites.
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name) or origin not in (None, f"http://{host}"):
        raise HTTPException(403, "without a token, only this machine's own programs are answered")


async def read_body(request: Request, most_bytes: int) -> Message:
    body = CappedBody(most_bytes)
    try:
        body.check(int(request.headers.get("content-length", 0)))
        async with asyncio.timeout(SECONDS_FOR_A_BODY):
            async for piece in request.stream():
                body.add(piece)
        return body.message(request.headers)
    except TooLarge:
        raise HTTPException(413, f"the body is over the limit of {most_bytes:,} bytes") from None
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {SECONDS_FOR_A_BODY} s") from None


class Line:
    """One request is worked on at a time, since one already keeps every core busy."""

    def __init__(self, most_waiting: int, stopping: threading.Event) -> None:
        self._places, self.taken, self.stopping = most_waiting + 1, 0, stopping
        self._turn, self._worker = asyncio.Lock(), ThreadPoolExecutor(1)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the line's length also bounds memory."""
        self.check_open()
        if self.taken == self._places:
            raise try_later(429, "the queue is full")
        self.taken += 1
        try:
            yield
        finally:
            self.taken -= 1

    async def run(self, request: Request, work: Callable[[], Result]) -> Result:
        try:
            async with asyncio.timeout(SECONDS_IN_LINE):
                await self._turn.acquire()
        except TimeoutError:
            raise try_later(503, f"no turn came within {SECONDS_IN_LINE} s") from None
        try:
            self.check_open()
            if await request.is_disconnected():
                raise HTTPException(408, "the caller left")
            return await asyncio.wrap_future(self._worker.submit(work))
        finally:
            self._turn.release()

    def check_open(self) -> None:
        if self.stopping.is_set():
            raise try_later(503, "the server is shutting down")
