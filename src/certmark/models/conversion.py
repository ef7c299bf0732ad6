"""Turning a PyTorch module into an ONNX graph that is checked to answer as the module does."""

from __future__ import annotations

import hashlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from certmark.data.images import Batch, Indices, Shape
from certmark.errors import CertmarkError, RunError, one_line
from certmark.files import cache_folder, write_atomically
from certmark.lazy import torch
from certmark.models.canaries import Expectation, fixed_canaries
from certmark.models.card import Graphs
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.randomness import digest

_NUDGE, _FEWEST_STEADY = 1e-4, 6


def source_of(model: Classifier) -> str | None:
    """The hash under which graphs are kept with a module, however that is opened."""
    if (module := model.runtime.module) is None:
        return None
    from certmark.models.fingerprints import module_sha256, tensors_sha256

    if model.card and model.card.architecture:
        return tensors_sha256(module.state_dict())
    return module_sha256(module, "")


def own_graphs(model: Classifier) -> Graphs:
    """Those that it came with, unless its weights or its code have changed since."""
    if graphs := model.card and model.card.graphs:
        runs = graphs.float32 is not None and graphs.float32 == model.runtime.graph
        if runs or (graphs.source is not None and graphs.source == source_of(model)):
            return graphs
    return Graphs(None, None, None)


def to_onnx(
    model: Classifier, shape: Shape, candidate: bytes | None = None, *, strict: bool = False
) -> Classifier:
    """`model`, run as a graph of the module alone. Raises RunError if it does not export.

    A `candidate` graph is taken in place of a new one, if it answers as the module does. A `strict`
    one must do so even where rounding sways the module, since its votes will count as the module's.
    """
    from certmark.models.fingerprints import foreign_code

    images, client = fixed_canaries(shape), Client(model.on(torch.device("cpu")))
    expected, model = Expectation(client.fresh(images), model.runtime.tolerance), client.model
    # Exporting takes seconds. The hash of a module without others' code covers all that it does.
    name = digest(model.identity or "", str(shape), torch.__version__)[:16].hex()
    reusable = model.runtime.sha256 is not None and not foreign_code(model.module)
    remembered = cache_folder() / "graphs" / f"{name}.sha256"
    if (candidate := candidate or own_graphs(model).float32) is None and reusable:
        with suppress(OSError):
            candidate = read_graph_with(cached_graph(sha256 := remembered.read_text()), sha256)
    try:
        graph = candidate or _exported(model, example_input(model, shape))
        exported = replace(model, runtime=OnnxRuntime(graph))
        same = _agree(exported, expected, images, np.arange(len(images))) or (
            not strict and _agree(exported, expected, images, _steady(client, expected, images))
        )
    except Exception as error:
        raise RunError(f"the module does not export to ONNX: {one_line(error, 120)}") from error
    if not same:
        raise RunError("the module does not export to ONNX: its ONNX graph answers differently")
    if candidate is None and reusable:
        with suppress(CertmarkError):  # a cache that cannot be written only costs time
            write_atomically(remembered, save_graph(graph).stem.encode(), private=True)
    return exported


def _agree(exported: Classifier, expected: Expectation, images: Batch, rows: Indices) -> bool:
    return len(rows) >= _FEWEST_STEADY and all(
        expected.met_by(Client(exported).fresh(images[at]), at) for at in (rows, rows[:1])
    )


def _steady(client: Client, expected: Expectation, images: Batch) -> Indices:
    """Those whose answers outlast a tiny change. On noise, an EfficientNet's logits can grow a
    thousandfold, and its rounding errors far more."""
    nudged = client.fresh(images * (1 - _NUDGE))
    rows = np.arange(len(images))
    return rows[[expected.met_by(nudged[at], at) for at in rows[:, None]]]


def cached_graph(sha256: str) -> Path:
    return cache_folder() / "graphs" / f"{sha256}.onnx"


def save_graph(graph: bytes, path: Path | None = None) -> Path:
    """By default in the cache, under its hash. It is as private as the model."""
    sha256 = hashlib.sha256(graph).hexdigest()
    if path is not None and path.exists() and not read_graph_with(path, sha256):
        path = path.with_stem(f"{path.stem}.{sha256[:8]}")  # another run's graph, or the user's own
    if read_graph_with(path := path or cached_graph(sha256), sha256) is None:
        write_atomically(path, graph, private=True)
    return path


def read_graph_with(path: Path, sha256: str | None) -> bytes | None:
    content = path.read_bytes() if path.is_file() else b""
    return content if hashlib.sha256(content).hexdigest() == sha256 else None


def example_input(model: Classifier, shape: Shape) -> torch.Tensor:
    floats = (each.dtype for each in model.module.parameters() if each.is_floating_point())
    images = model.spec.prepare(fixed_canaries(shape)[:2])
    return torch.tensor(images, dtype=next(floats, torch.float32)).contiguous()


def _exported(model: Classifier, example: torch.Tensor) -> bytes:
    from onnxscript import optimizer  # slow to import

    from certmark.models.runtimes.pytorch import ScoresOnly, evaluating

    assert model.reading is not None
    with quietly(), evaluating(wrapped := ScoresOnly(model.module, model.reading)):
        program = torch.onnx.export(
            wrapped,
            (example,),
            dynamo=True,
            optimize=False,  # its rewrites take x + 1e-12 for x
            verbose=False,
            input_names=["images"],
            output_names=["scores"],
            dynamic_shapes=({0: "batch"},),
        )
        assert program is not None
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    return without_paths(program.model_proto)


def without_paths(model: onnx.ModelProto) -> bytes:
    """Exporters record source paths, which would leak, and change the hash between machines."""
    graph = model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    parts: list[Any] = [model, graph, *nodes, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    return bytes(model.SerializeToString())


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser warn, log and print."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
