"""Saves three models in a folder, and serves each with MLflow's scoring server under /NAME."""

import os
import sys
from contextlib import redirect_stdout

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pandas as pd
from fastapi import FastAPI
from mlflow import pyfunc
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema, TensorSpec
from shared import brightest_quarter, picture, serve

INPUTS = {
    "images": TensorSpec(np.dtype("float32"), (-1, 1, 12, 12)),
    "named": TensorSpec(np.dtype("uint8"), (-1, 12, 12), "pixels"),
    "files": ColSpec("binary", "image"),
}


class Net(pyfunc.PythonModel):
    def predict(self, context, model_input):
        if isinstance(model_input, pd.DataFrame):
            scores = brightest_quarter(np.stack([*map(picture, model_input["image"])]))
            return pd.DataFrame({"label": scores.argmax(1), "confidence": scores.max(1)})
        if isinstance(model_input, dict):
            scores = brightest_quarter(model_input["pixels"] / 255)
            return {"features": -scores, "logits": scores}
        return brightest_quarter(model_input)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    app = FastAPI()
    with redirect_stdout(sys.stderr):
        for name, spec in INPUTS.items():
            signature = ModelSignature(Schema([spec]))
            pyfunc.save_model(name, python_model=Net(), signature=signature, pip_requirements=[])
            app.mount(f"/{name}", scoring_server.init(pyfunc.load_model(name)))
    serve(app)
