"""Running the app on a socket until it is told to stop."""

import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from certmark.errors import InputError

_MOST_CONNECTIONS = 1000
_IDLE_SECONDS = 75  # longer than proxies keep theirs, or they would reuse a closing connection


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """And the URL."""
    host = "127.0.0.1" if host.lower() == "localhost" else host  # whatever a resolver might say
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = f"[{host}]" if ":" in host else host
    return listener, f"http://{shown}:{listener.getsockname()[1]}"


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, ready: Callable[[], object], stop: threading.Event) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                lifespan="off",
                timeout_keep_alive=_IDLE_SECONDS,
                limit_concurrency=_MOST_CONNECTIONS,
            )
        )
        self._ready, self._stop = ready, stop

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal is how a server ends well. uvicorn would raise it again afterwards."""
        self.force_exit = self._stop.is_set()
        self._stop.set()
