"""Serves models that declare no inputs with MLServer's REST application."""

import asyncio
import sys
from contextlib import redirect_stdout

import numpy as np
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import Base64Codec, NumpyCodec
from mlserver.errors import InferenceError
from mlserver.types import InferenceResponse
from shared import brightest_quarter, picture, serve

WANTED = {"images": ("FP32", [1, 12, 12]), "flat": ("FP64", [144]), "files": ("BYTES", [])}


class Net(MLModel):
    async def predict(self, payload):
        (given,) = payload.inputs
        if (given.datatype, given.shape[1:]) != WANTED[self.name]:
            raise InferenceError(f"the type and shape must be {WANTED[self.name]}")
        if self.name == "files":
            images = np.stack([*map(picture, Base64Codec.decode_input(given))])
        else:
            images = NumpyCodec.decode_input(given)
        scores = brightest_quarter(images)
        # As in MLServer's scikit-learn runtime, scores are given only to those who ask.
        known = {"predict": scores.argmax(1), "predict_proba": scores}
        names = [each.name for each in payload.outputs or []] or ["predict"]
        outputs = [NumpyCodec.encode_output(name, known[name]) for name in names]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def application():
    """`MLServer.start` would also open ports for gRPC and metrics."""
    server = MLServer(Settings(parallel_workers=0, metrics_endpoint=None, debug=False))
    for name in WANTED:
        await server._model_registry.load(ModelSettings(name=name, implementation=Net))
    return server._rest_server._app


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        app = asyncio.run(application())
    serve(app)
