"""A model on loopback in each protocol, written from the specifications, that can misbehave."""

import base64
import io
import json
import re
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from PIL import Image

V2, TF, HF = "/v2/models/net", "/v1/models/net", "/models/owner/net"
NAMES = "ant", "bee", "cat", "dog"
_TYPES = {"FP64": "<f8", "FP32": "<f4", "FP16": "<f2", "UINT8": "u1"}


@dataclass
class Reply:
    content: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)


HANG_UP = Reply(status=0)


@dataclass
class Seen:
    path: str
    headers: dict
    tensor: np.ndarray
    at: float
    number: int
    body: bytes
    answered: bool = False

    @property
    def binary(self):
        return "inference-header-content-length" in self.headers


@contextmanager
def first_line(*command):
    """Of a server's output. It runs until the block ends."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline()
        finally:
            process.kill()


def peer(environment, script):
    """The command for a script in integration/peers, in an environment that `make` has built."""
    tests = Path(__file__).parent
    return tests.parent / f".venv-{environment}/bin/python", tests / "integration/peers" / script


def picture(file):
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(file)))).transpose(2, 0, 1)


class Server:
    """`fault` sees each request, and may return a reply in place of the model's."""

    def __init__(self, model, metadata=None, fault=None, to_images=None, top=2):
        self.model, self.metadata, self.fault, self.top = model, metadata, fault, top
        self.to_images, self.seen, self.gets, self.port = to_images, [], [], 0
        self._lock = threading.Lock()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._http.owner, self._http.up, self.port = self, True, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._http.up = False
        self._http.shutdown()
        self._http.server_close()

    def url(self, path=V2):
        return f"http://127.0.0.1:{self.port}{path}"

    @property
    def received(self):
        return sum(len(each.tensor) for each in self.seen)

    @property
    def answered(self):
        return [image.tobytes() for each in self.seen if each.answered for image in each.tensor]

    def post(self, path, headers, body):
        tensor = _tensor(path, headers, body)
        with self._lock:
            seen = Seen(path, headers, tensor, time.monotonic(), len(self.seen), body)
            self.seen.append(seen)
        if self.fault and (reply := self.fault(seen)):
            return reply
        images = tensor.astype(np.float32) / (255 if tensor.dtype == np.uint8 else 1)
        if self.to_images:
            images = self.to_images(images)
        with torch.no_grad():
            scores = self.model(torch.tensor(images).clone(memory_format=torch.contiguous_format))
        seen.answered = True
        if path.startswith("/v2"):
            return v2_reply(scores.numpy(), seen.binary)
        if path.startswith("/v1"):
            return Reply({"predictions": scores.tolist()})
        chances, classes = (each[0].tolist() for each in scores.softmax(1).topk(self.top))
        pairs = zip(classes, chances, strict=True)
        return Reply([{"label": NAMES[number], "score": chance} for number, chance in pairs])


def v2_reply(scores, binary=False, **fields):
    output = {"name": "y", "datatype": "FP32", "shape": list(scores.shape)}
    if not binary:
        return Reply({"outputs": [output | {"data": scores.ravel().tolist()}], **fields})
    data = scores.astype("<f4").tobytes()
    head = json.dumps({"outputs": [output | {"parameters": {"binary_data_size": len(data)}}]})
    return Reply(head.encode() + data, 200, {"Inference-Header-Content-Length": len(head)})


def _tensor(path, headers, body):
    if path.startswith("/v2"):
        length = int(headers.get("inference-header-content-length", len(body)))
        (given,), tail = json.loads(body[:length])["inputs"], body[length:]
        if given["datatype"] == "BYTES":
            files = []
            while tail:
                end = 4 + int.from_bytes(tail[:4], "little")
                files, tail = [*files, tail[4:end]], tail[end:]
            return np.stack([*map(picture, files)])
        dtype = _TYPES[given["datatype"]]
        values = np.frombuffer(tail, dtype) if tail else np.array(given["data"], dtype)
        values = values.reshape(given["shape"])
        if values.tobytes().startswith(b"\x89PNG"):
            return np.stack([picture(row.tobytes()) for row in np.atleast_2d(values)])
        return values
    if path.startswith("/v1"):
        rows = json.loads(body)["instances"]
        if isinstance(rows[0], dict):
            return np.stack([picture(base64.b64decode(row["b64"])) for row in rows])
        return np.array(rows, np.float32)
    kind = headers["content-type"]
    if kind == "application/json":
        body = base64.b64decode(re.search(rb'iVBOR[^"]+', body)[0])
    elif kind.startswith("multipart/form-data"):
        (part,) = message_from_bytes(f"Content-Type: {kind}\n\n".encode() + body).get_payload()
        body = part.get_payload(decode=True)
    return picture(body)[None]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        owner = self.server.owner
        owner.gets.append(self.path)
        self._send(Reply(owner.metadata) if owner.metadata else Reply({"error": "none"}, 404))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._send(self.server.owner.post(self.path, headers, body) if self.server.up else HANG_UP)

    def _send(self, reply):
        if reply is HANG_UP:
            self.close_connection = True
            return
        content = reply.content
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(body), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
