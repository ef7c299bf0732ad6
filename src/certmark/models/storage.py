"""Writing a model in the form that it came in, and reading certmark's own model file."""

import base64
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from certmark.errors import InputError, RunError, reading
from certmark.files import PathLike, check_output, write_atomically
from certmark.models.architectures import Denoiser, build
from certmark.models.card import (
    CARD_ENTRY,
    DENOISER,
    GRAPH_ENTRY,
    INT8_ENTRY,
    SOURCE_ENTRY,
    Card,
    card_in,
)
from certmark.models.classifier import Classifier
from certmark.models.conversion import own_graphs, source_of, to_onnx
from certmark.models.hf_models import check_folder_output
from certmark.models.runtimes import Runtime
from certmark.models.runtimes.onnx_runtime import OnnxRuntime
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.state_dicts import read_safetensors
from certmark.progress import log

OWN_SUFFIXES = (".safetensors",)
STATE_DICT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")

_ROOM_FOR_GRAPHS = 70_000_000  # as base64, they must fit safetensors' 100 MB header


def read_model_file(path: Path) -> tuple[Runtime, Card]:
    with reading(path, "a certmark model"):
        tensors, metadata = read_safetensors(path)
        card = card_in(metadata, path)
        if card is None or not (card.architecture or GRAPH_ENTRY in metadata):
            raise InputError(
                f"{path} holds only weights; give the model as file.py:factory, timm:NAME or "
                f"hf:NAME, with --weights {path}"
            )
        if card.architecture is None:
            return OnnxRuntime(base64.b64decode(metadata[GRAPH_ENTRY])), card
        shape = card.spec.input_shape
        assert shape is not None
        with torch.device("meta"):  # a damaged card must not decide how much memory is taken
            if card.architecture == DENOISER:
                network: nn.Module = Denoiser(shape[0])
            else:
                network = build(card.architecture, shape, card.classes or 0)
        network.load_state_dict(tensors, assign=True)
        return TorchRuntime(network.eval()), card


def graphs_to_store(model: Classifier) -> dict[str, bytes]:
    """Those that its file has room for."""
    graphs, card, room = own_graphs(model), model.card, _ROOM_FOR_GRAPHS
    wanted, stored = {INT8_ENTRY: graphs.int8}, {}
    if card and card.architecture is None and card.spec.input_shape is not None:
        # With its graph, the file also runs without the user's code. If not, it is still weights.
        with suppress(RunError):
            wanted = {GRAPH_ENTRY: to_onnx(model, card.spec.input_shape).runtime.graph} | wanted
    for name, graph in wanted.items():
        if graph and len(graph) <= room:
            stored[name], room = graph, room - len(graph)
        elif graph and name == GRAPH_ENTRY and card and card.substitute_for:
            stored[name] = graph  # as a tensor, since no class of the user's loads a substitute
    return stored


def check_weights_output(
    classifier: Classifier, out: PathLike, inputs: Iterable[Path | None]
) -> Path:
    """Refuse, before any work, a place where `save_model` cannot write a copy of this model."""
    if _is_folder(classifier):
        return check_folder_output(out, inputs)
    suffixes = OWN_SUFFIXES if classifier.card else STATE_DICT_SUFFIXES
    return check_output(out, suffixes=suffixes, inputs=[*inputs, *classifier.files])


def save_model(classifier: Classifier, path: Path) -> None:
    """With a card, certmark's own file. Without, a state dict or folder that says nothing else."""
    if (save_folder := classifier.runtime.save_folder) and _is_folder(classifier):
        save_folder(classifier.module, path)
        return
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in classifier.module.state_dict().items()
    }
    if path.suffix.lower() == ".safetensors":
        graphs = graphs_to_store(classifier) if (card := classifier.card) else {}
        if card and card.substitute_for and not (card.architecture or GRAPH_ENTRY in graphs):
            log.warning("%s holds only weights, since the student does not export to ONNX", path)
        if len(graphs.get(GRAPH_ENTRY, b"")) > _ROOM_FOR_GRAPHS:
            graph = bytearray(graphs.pop(GRAPH_ENTRY))
            tensors[GRAPH_ENTRY] = torch.frombuffer(graph, dtype=torch.uint8)
        content = safetensors.torch.save(tensors, _metadata(classifier, graphs))
    else:
        file = io.BytesIO()
        torch.save(tensors, file)
        content = file.getvalue()
    write_atomically(path, content)


def _is_folder(classifier: Classifier) -> bool:
    return classifier.runtime.save_folder is not None and classifier.card is None


def _metadata(classifier: Classifier, graphs: dict[str, bytes]) -> dict[str, str] | None:
    if classifier.card is None:
        return None
    metadata = {name: base64.b64encode(graph).decode() for name, graph in graphs.items()}
    if graphs and (source := source_of(classifier)):
        metadata[SOURCE_ENTRY] = source
    return {CARD_ENTRY: classifier.card.model_dump_json()} | metadata
