"""Choosing the runtime and the batch for a graph, once, by timing them. Never the precision."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydantic import PositiveInt

from certmark.data.images import Batch, Shape
from certmark.errors import CertmarkError, RunError
from certmark.files import cache_folder, locked, write_atomically
from certmark.models.canaries import Expectation, fixed_canaries
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.runtimes.openvino import OpenVinoRuntime
from certmark.models.runtimes.processor import instruction_set
from certmark.models.spec import Record
from certmark.randomness import digest

RUNTIMES: dict[str, Callable[[OnnxRuntime, int, str], OnnxRuntime]] = {
    "ONNX Runtime": lambda plain, batch, _: plain.in_batches(batch),
    "OpenVINO": OpenVinoRuntime,
}
"""Each is made from the graph as it was opened, the size of batch and the precision."""

NARROW_TOLERANCE = 0.2
"""How far int8 or bfloat16 may move a canary's logit between runtimes, as a share of the spread."""

_CHEAP_SECONDS = 5e-5  # for an image. The noise then costs nearly as much, so nothing can gain
_CLEAR_WIN = 1.05  # a short timing is noisy, so the usual choice stands unless it is beaten
_TRIAL_SECONDS = 0.06


class Choice(Record):
    runtime: str
    """A key of `RUNTIMES`."""
    batch: PositiveInt

    def applied(self, model: Classifier, precision: str) -> Classifier:
        assert isinstance(model.runtime, OnnxRuntime)
        return replace(model, runtime=RUNTIMES[self.runtime](model.runtime, self.batch, precision))


def settled_choice(
    model: Classifier, shape: Shape, precision: str, named: Choice | None, *, times: bool
) -> Choice:
    """The one `named`, or else the one that this graph has always had on this kind of processor.

    It is kept in the cache, so that every job runs the classifier that was last certified.
    """
    name = digest(model.runtime.sha256 or "", str(shape), precision, instruction_set())[:16].hex()
    path = cache_folder() / "graphs" / f"{name}.runtime.json"
    with suppress(CertmarkError), locked(path, wait=True):
        with suppress(OSError, ValueError):
            kept = Choice.model_validate_json(path.read_bytes())
            if kept.runtime in RUNTIMES and named in (None, kept):
                return kept
        if times:
            choice = named or _fastest(model, shape, precision)
            write_atomically(path, choice.model_dump_json().encode())
            return choice
    return named or usual_choice(model, shape, precision)  # what is not kept is not timed


def usual_choice(model: Classifier, shape: Shape, precision: str) -> Choice:
    """Raises RunError if the graph does not run in that precision."""
    if precision == model.runtime.precision != "int8":
        return Choice(runtime="ONNX Runtime", batch=model.runtime.batch_size(math.prod(shape)))
    return next(_working(model, shape, precision))[0]


def _fastest(model: Classifier, shape: Shape, precision: str) -> Choice:
    best, least = None, math.inf
    for choice, client in _working(model, shape, precision):
        images = np.full((choice.batch, *shape), 0.5, np.float32)
        if (seconds := _seconds_each(client, images)) * _CLEAR_WIN < least:
            best, least = choice, seconds
        if least < _CHEAP_SECONDS:
            break
    assert best is not None
    return best


def _working(model: Classifier, shape: Shape, precision: str) -> Iterator[tuple[Choice, Client]]:
    """The choices that answer as the graph does in ONNX Runtime, the usual one first."""
    canaries, own = fixed_canaries(shape), model.runtime.precision
    tolerance = model.runtime.tolerance if precision == "float32" else NARROW_TOLERANCE
    expected = Expectation(Client(model).fresh(canaries), tolerance)
    usual = model.runtime.batch_size(math.prod(shape))
    even = 1 << (usual.bit_length() - 1)  # twice this is a full load of draws, which it divides
    choices = [("OpenVINO", even), ("OpenVINO", 2 * even)]
    if precision == own:
        plain = [("ONNX Runtime", usual), ("ONNX Runtime", max(1, even // 4))]
        choices = choices + plain[:1] if own == "int8" else plain + choices
    cause, found = "OpenVINO answers differently", False
    for runtime, batch in dict.fromkeys(choices):
        choice = Choice(runtime=runtime, batch=batch)
        try:
            client = Client(choice.applied(model, precision))
            if runtime != "OpenVINO" or expected.met_by(client.fresh(canaries)):
                found = True
                yield choice, client
        except CertmarkError as error:
            cause = str(error)
    if not found:
        raise RunError(f"its graph does not run in {precision}: {cause}")


def _seconds_each(client: Client, images: Batch) -> float:
    """The least, which other work on the machine disturbs least."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TRIAL_SECONDS and len(times) < 10):
        start = time.perf_counter()
        client.votes(images)
        times.append(time.perf_counter() - start)
    return min(times) / len(images)
