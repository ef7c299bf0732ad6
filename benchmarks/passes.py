"""The time that this process spends inside a model's runtime, by looking at its threads."""

import sys
import threading
import time
import traceback

# Passes forwards and backwards, an optimizer's steps, and making a graph ready to run.
_RUNTIMES = (
    *("/onnxruntime/capi/", "/site-packages/openvino/"),
    *("/torch/nn/modules/module.py", "/torch/autograd/__init__.py", "/torch/optim/"),
)
_EXPORTER = "/torch/onnx/", "/onnxscript/"


class Passes(threading.Thread):
    def __init__(self, exports: bool) -> None:
        super().__init__(daemon=True)
        self.seconds, self._exports = 0.0, exports

    def _inside(self, frame) -> bool:
        stack = " ".join(each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
        if "importlib._bootstrap" in stack:
            return False
        if any(each in stack for each in _EXPORTER):
            return self._exports
        if frame.f_code.co_filename.endswith("/runtimes/openvino.py"):  # it waits in C
            return True
        return any(each in stack for each in _RUNTIMES)

    def run(self) -> None:
        sys.setswitchinterval(2e-4)  # or it would wake mostly when a pass lets go of the lock
        last = time.perf_counter()
        while True:
            time.sleep(0.01)
            inside, now = (
                any(map(self._inside, sys._current_frames().values())),
                time.perf_counter(),
            )
            self.seconds, last = self.seconds + inside * (now - last), now
