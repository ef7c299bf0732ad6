"""Turning a PyTorch module into an ONNX graph that is checked to answer as the module does."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch

from certmark.data.images import Shape
from certmark.errors import RunError, one_line
from certmark.models.backend import main_output
from certmark.models.canaries import agree, canaries
from certmark.models.classifier import Classifier
from certmark.models.module import ModuleBackend, evaluating
from certmark.models.onnx_graph import OnnxBackend


class _ScoresOnly(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = main_output(self.module(images))
        return scores


def to_onnx(classifier: Classifier, shape: Shape) -> OnnxBackend:
    """The module alone, without the spec's preprocessing. Raises RunError if it does not export."""
    assert isinstance(classifier.backend, ModuleBackend)
    backend = classifier.backend.on(torch.device("cpu"))
    images = canaries(shape)
    expected = classifier.with_backend(backend).raw(images)
    example = torch.tensor(classifier.spec.prepare(images[:2]), dtype=backend.dtype).contiguous()
    wrapped = _ScoresOnly(backend.module)
    # Tracing takes a second. torch.export takes several, but understands more modules.
    for exporter in (_by_tracing, _by_torch_export):
        try:
            with quietly(), evaluating(wrapped):
                exported = OnnxBackend(_without_paths(exporter(wrapped, example)))
            run = classifier.with_backend(exported).raw
            if agree(expected, run(images)) and agree(expected[:1], run(images[:1])):
                return exported
            reason = "its ONNX graph answers differently"
        except Exception as error:
            reason = one_line(error, limit=120)
    raise RunError(f"the module does not export to ONNX: {reason}")


def _by_tracing(module: torch.nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        torch.onnx.export(
            module,
            (example,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=["images"],
            output_names=["scores"],
            dynamic_axes={"images": {0: "batch"}, "scores": {0: "batch"}},
        )
    # A trace freezes the branches that Python took, which no sample of images can rule out.
    if any(issubclass(warning.category, torch.jit.TracerWarning) for warning in caught):
        raise RunError("its Python code may depend on the input")
    return onnx.load_model_from_string(file.getvalue())


def _by_torch_export(module: torch.nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    program = torch.onnx.export(
        module,
        (example,),
        dynamo=True,
        verbose=False,
        input_names=["images"],
        output_names=["scores"],
        dynamic_shapes=({0: "batch"},),
    )
    assert program is not None
    return program.model_proto


def _without_paths(model: onnx.ModelProto) -> bytes:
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
    """The exporters warn, log and print. When tracing fails, its C++ prints the whole graph."""
    disabled, stdout = logging.root.manager.disable, os.dup(1)
    logging.disable(logging.CRITICAL)
    try:
        with (
            Path(os.devnull).open("w") as nowhere,
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            os.dup2(nowhere.fileno(), 1)
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        logging.disable(disabled)
