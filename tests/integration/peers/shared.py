"""What the servers here have in common. It needs only NumPy, Pillow and uvicorn."""

import io
import socket

import numpy as np
import uvicorn
from PIL import Image


def picture(file):
    """A grey one."""
    return np.asarray(Image.open(io.BytesIO(file)), np.float32)[None] / 255


def brightest_quarter(images):
    """Four scores for each 12×12 image."""
    return images.reshape(-1, 2, 6, 2, 6).mean((2, 4)).reshape(-1, 4) * 10 - 5


def serve(app):
    """On loopback. Prints the port."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
