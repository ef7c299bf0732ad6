"""The time that this process spends inside a model's runtime, by looking at its threads."""

import sys
import threading
import time

# Passes forwards and backwards, an optimizer's steps, and making a graph ready to run.
_RUNTIMES = (
    *("/onnxruntime/capi/", "/site-packages/openvino/"),
    *("/torch/nn/modules/module.py", "/torch/autograd/__init__.py", "/torch/optim/"),
)
_NOT_PASSES = "importlib._bootstrap", "/torch/_dynamo/__init__", "/torch/export/", "/torch/onnx/"


def _in_runtime(frame) -> bool:
    files = []
    while frame is not None:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    stack = " ".join(files)
    return any(each in stack for each in _RUNTIMES) and not any(e in stack for e in _NOT_PASSES)


class Passes(threading.Thread):
    seconds = 0.0

    def run(self) -> None:
        sys.setswitchinterval(2e-4)  # or it would wake mostly when a pass lets go of the lock
        last = time.perf_counter()
        while True:
            time.sleep(0.01)
            inside, now = any(map(_in_runtime, sys._current_frames().values())), time.perf_counter()
            self.seconds, last = self.seconds + inside * (now - last), now
