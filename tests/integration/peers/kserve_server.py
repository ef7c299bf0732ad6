"""Serves an ONNX file as the model `net` with KServe, on loopback. Prints the port.

It runs in KServe's own environment. `ModelServer.start` would listen on every interface.
"""

import socket
import sys

import kserve
import numpy as np
import onnxruntime
import uvicorn
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer


class Net(kserve.Model):
    def __init__(self, path):
        super().__init__("net")
        self.session, self.ready = onnxruntime.InferenceSession(path), True

    def scores(self, images):
        return self.session.run(None, {self.session.get_inputs()[0].name: images})[0]

    def predict(self, payload, headers=None):
        if isinstance(payload, dict):
            return {"predictions": self.scores(np.float32(payload["instances"])).tolist()}
        scores = self.scores(payload.inputs[0].as_numpy())
        output = kserve.InferOutput("scores", list(scores.shape), "FP32", data=scores)
        return kserve.InferResponse(
            payload.id or "0", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


if __name__ == "__main__":
    server = kserve.ModelServer(enable_grpc=False, enable_latency_logging=False)
    server.register_model(Net(sys.argv[1]))
    RESTServer("", server.dataplane, server.model_repository_extension, 0).create_application()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
