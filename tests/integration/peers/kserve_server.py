"""Serves an ONNX file as the models `net` and `pictures`, on loopback. Prints the port.

It runs in KServe's own environment. `ModelServer.start` would listen on every interface.
"""

import base64
import sys

import kserve
import numpy as np
import onnxruntime
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer
from shared import picture, serve


class Net(kserve.Model):
    def __init__(self, name, path):
        super().__init__(name)
        self.session, self.ready = onnxruntime.InferenceSession(path), True

    def scores(self, images):
        return self.session.run(None, {self.session.get_inputs()[0].name: images})[0]

    def predict(self, payload, headers=None):
        if self.name == "pictures":
            files = [base64.b64decode(each["image"]["b64"]) for each in payload["instances"]]
            return {"predictions": self.scores(np.stack([*map(picture, files)])).tolist()}
        if isinstance(payload, dict):
            return {"predictions": self.scores(np.float32(payload["instances"])).tolist()}
        scores = self.scores(payload.inputs[0].as_numpy())
        output = kserve.InferOutput("scores", list(scores.shape), "FP32", data=scores)
        return kserve.InferResponse(
            payload.id or "0", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


if __name__ == "__main__":
    server = kserve.ModelServer(enable_grpc=False, enable_latency_logging=False)
    for name in "net", "pictures":
        server.register_model(Net(name, sys.argv[1]))
    RESTServer("", server.dataplane, server.model_repository_extension, 0).create_application()
    serve(app)
