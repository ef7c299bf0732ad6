"""Weights and certmark's own model file, on disk. Reading them runs no code."""

import base64
import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError

import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

from certmark.errors import InputError, RunError, one_line, reading, require_known_version
from certmark.files import KEY_ENTRY, PathLike, check_output, write_atomically
from certmark.models.architectures import DENOISER, Denoiser, build
from certmark.models.backend import Backend
from certmark.models.card import CARD_ENTRY, GRAPH_ENTRY, Card
from certmark.models.classifier import Classifier
from certmark.models.conversion import to_onnx
from certmark.models.module import ModuleBackend
from certmark.models.onnx_graph import OnnxBackend

OWN_SUFFIXES = (".safetensors",)
STATE_DICT_SUFFIXES = (".safetensors", ".pt", ".pth")

_LARGEST_GRAPH = 70_000_000  # as base64, it must fit safetensors' 100 MB header


def read_model_file(path: Path) -> tuple[Backend, Card]:
    with reading(path, "a certmark model"):
        tensors, metadata = _read_safetensors(path)
        card = card_in(metadata, path)
        if card is None or not (card.architecture or GRAPH_ENTRY in metadata):
            raise InputError(
                f"{path} holds only weights; give the model as file.py:factory --weights {path}"
            )
        if card.architecture is None:
            return OnnxBackend(base64.b64decode(metadata[GRAPH_ENTRY])), card
        shape = card.spec.input_shape
        assert shape is not None
        with torch.device("meta"):  # a damaged card must not decide how much memory is taken
            if card.architecture == DENOISER:
                network: nn.Module = Denoiser(shape[0])
            else:
                network = build(card.architecture, shape, card.classes or 0)
        network.load_state_dict(tensors, assign=True)
        return ModuleBackend.of(network.eval()), card


def load_weights(module: nn.Module, path: Path) -> Card | None:
    """Fill `module` from a state dict, and return the card if certmark wrote the file."""
    with reading(path, "weights"):
        if path.suffix.lower() == ".safetensors":
            tensors, metadata = _read_safetensors(path)
        else:
            tensors, metadata = _read_pickled(path), {}
        card = card_in(metadata, path)
    try:
        module.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit the model: {one_line(error)}") from None
    return card


def check_weights_output(
    classifier: Classifier, out: PathLike, inputs: Iterable[Path | None]
) -> Path:
    """Refuse, before any work, a place where `save_model` cannot write a copy of this model."""
    suffixes = OWN_SUFFIXES if classifier.card else STATE_DICT_SUFFIXES
    return check_output(out, suffixes=suffixes, inputs=[*inputs, *classifier.files])


def save_model(classifier: Classifier, path: Path) -> None:
    """With a card, certmark's own file. Without, a plain state dict that says nothing else."""
    assert isinstance(classifier.backend, ModuleBackend)
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in classifier.backend.module.state_dict().items()
    }
    if path.suffix.lower() == ".safetensors":
        content = safetensors.torch.save(tensors, _metadata(classifier))
    else:
        file = io.BytesIO()
        torch.save(tensors, file)
        content = file.getvalue()
    write_atomically(path, content)


def _metadata(classifier: Classifier) -> dict[str, str] | None:
    card = classifier.card
    if card is None:
        return None
    metadata = {CARD_ENTRY: card.model_dump_json()}
    if card.architecture is None and card.spec.input_shape is not None:
        # With its graph, the file also runs without the user's code. If not, it is still weights.
        with suppress(RunError):
            graph = to_onnx(classifier, card.spec.input_shape).graph
            if len(graph) <= _LARGEST_GRAPH:
                metadata[GRAPH_ENTRY] = base64.b64encode(graph).decode()
    return metadata


def card_in(metadata: Mapping[str, str], path: Path) -> Card | None:
    if KEY_ENTRY in metadata:
        raise InputError(f"{path} is a watermark key, not a model")
    if CARD_ENTRY not in metadata:
        return None
    require_known_version(path, json.loads(metadata[CARD_ENTRY])["version"], 1)
    return Card.model_validate_json(metadata[CARD_ENTRY])


def _read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}


def _read_pickled(path: Path) -> dict[str, torch.Tensor]:
    refusal = InputError(
        f"{path} is not a plain state dict, and loading anything more could run code; "
        "save it with torch.save(model.state_dict(), FILE), or export the model to ONNX"
    )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(
                name.endswith(("constants.pkl", "archive_format")) for name in archive.namelist()
            ):
                raise refusal  # TorchScript or .pt2
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise refusal from None
    if not isinstance(tensors, dict):
        raise refusal
    return tensors
