"""Opening MODEL in any of its forms."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from certmark.data.images import shape_text
from certmark.devices import choose_device
from certmark.errors import InputError, reading, require_at_least
from certmark.files import PathLike
from certmark.models.architectures import DENOISER
from certmark.models.backend import Backend, FunctionBackend
from certmark.models.card import Card, card_in
from certmark.models.classifier import Classifier
from certmark.models.denoised import behind_denoiser, on_device
from certmark.models.hf_models import open_hf
from certmark.models.meter import Meter
from certmark.models.module import ModuleBackend
from certmark.models.onnx_files import read_graph
from certmark.models.onnx_graph import OnnxBackend
from certmark.models.spec import Spec
from certmark.models.state_dicts import Weights, file_and_part
from certmark.models.storage import read_model_file
from certmark.models.timm_models import open_timm
from certmark.models.user_code import build_from_code, is_url, names_code

ModelSource: TypeAlias = PathLike | nn.Module | Callable[[torch.Tensor], Any]
ModelLike: TypeAlias = ModelSource | Classifier
"""MODEL as on the command line, a module, a function, or what `load_model` made of one."""

_FORMS = "a certmark .safetensors file, an .onnx file, file.py:factory, timm:NAME, hf:NAME or a URL"


def load_model(
    model: ModelLike,
    *,
    weights: PathLike | None = None,
    input_shape: Sequence[int] | None = None,
    clip: Sequence[float] | None = None,
    layout: str | None = None,
    pixel_scale: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    outputs: str | None = None,
    classes: PathLike | Sequence[str] | None = None,
    threshold: float | None = None,
    name: str | None = None,
    base: "ModelLike | None" = None,
) -> Classifier:
    """Open a model and say what it does not say of itself. Every job accepts the result.

    The model is sent `(pixel_scale * x - mean) / std`, after any `clip` of noisy pixels to a range.
    Giving `input_shape` resizes images to it.
    `classes` are the names in output order, or a file with one on each line. `name` is your word
    that a function is the same one as last time, which lets an interrupted job resume with it.

    A denoiser's file needs the `base` model that it goes in front of, which the rest then describe.
    """
    described = model if base is None else base
    opened = _open(described, None if weights is None else Path(weights), input_shape)
    if opened.card and opened.card.architecture == DENOISER and base is None:
        raise InputError(f"{model} is a denoiser; give the model behind it as --base MODEL")
    backend, card = opened.backend, opened.card
    said = {
        "input_shape": input_shape,
        "clip": clip,
        "layout": layout,
        "pixel_scale": pixel_scale,
        "mean": mean,
        "std": std,
        "outputs": outputs,
        "class_names": _class_names(classes),
        "threshold": threshold,
    }
    spec = opened.spec.updated(said)
    declared = card.spec.input_shape if card else None
    if isinstance(backend, OnnxBackend):
        spec = backend.completed(spec)
        declared = backend.input_shape(spec.layout) or declared
    if declared and spec.input_shape and spec.input_shape != declared:
        raise InputError(
            f"--input-shape is {shape_text(spec.input_shape)}, "
            f"but the model takes {shape_text(declared)}"
        )
    spec = spec.updated({"input_shape": declared})
    file_of_names = classes if isinstance(classes, str | os.PathLike) else None
    options = said | {"weights": weights, "class_names": None, "classes": file_of_names}
    loaded = replace(
        opened,
        spec=spec,
        name=name or opened.name,
        arguments=_arguments(opened, options),
        resize=opened.resize or input_shape is not None,
    )
    return loaded if base is None else behind_denoiser(_open(model), loaded)


def as_classifier(
    model: ModelLike, device: str, *, base: ModelLike | None = None, queries: int | None = None
) -> Classifier:
    """A job's own handle on the model, with its own count of queries, and any budget for them."""
    where = choose_device(device)
    require_at_least("--queries", queries, 1)
    if base is not None or not isinstance(model, Classifier):
        model = load_model(model, base=base)
    backend = on_device(model.backend, where)
    return replace(model, backend=backend, meter=Meter(queries), reading=None)


def _arguments(opened: Classifier, options: dict[str, Any]) -> tuple[str, ...]:
    """A later option overrides an earlier one, here as on the command line."""
    words = list(opened.arguments)
    for name, value in options.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            words.append(f"--{name.replace('_', '-')}={text}")
    return tuple(words)


def _open(
    model: ModelLike, weights: Path | None = None, shape: Sequence[int] | None = None
) -> Classifier:
    if weights is None and isinstance(model, Classifier):
        return model
    if weights is None and isinstance(model, str) and is_url(model):
        from certmark.models.endpoints import endpoint

        return endpoint(model)
    opened = _open_local(model, weights, shape)
    if isinstance(model, str | os.PathLike):
        return replace(opened, arguments=(os.fspath(model),))
    return opened


def _open_local(model: ModelLike, weights: Path | None, shape: Sequence[int] | None) -> Classifier:
    if isinstance(model, str) and model.startswith("timm:"):
        return open_timm(model.removeprefix("timm:"), weights, shape)
    if isinstance(model, str) and model.startswith("hf:"):
        return open_hf(model.removeprefix("hf:"), weights)
    if isinstance(model, str | os.PathLike) and names_code(os.fspath(model)):
        built, origin = build_from_code(os.fspath(model))
        if isinstance(built, nn.Module):
            return _filled(ModuleBackend.of(built, origin), weights)
        if weights is None:
            return Classifier(FunctionBackend(built), name=f"built by the source {origin[:16]}")
    if weights is not None:
        raise InputError(
            "--weights goes with a PyTorch module: file.py:factory, timm:NAME or hf:NAME"
        )
    if isinstance(model, nn.Module):
        return Classifier(ModuleBackend.of(model))
    if isinstance(model, str | os.PathLike):
        backend, card, files = _read(Path(model))
        return Classifier(backend, card.spec if card else Spec(), card, files)
    if not callable(model):
        raise InputError(f"a model is a path, a module or a function, not {type(model).__name__}")
    return Classifier(FunctionBackend(model))


def _filled(backend: ModuleBackend, weights: Path | None) -> Classifier:
    if weights is None:
        return Classifier(backend)
    saved = Weights.read(weights)
    saved.fill(backend.module)
    return Classifier(backend, saved.card.spec if saved.card else Spec(), saved.card, (saved.path,))


def _read(given: Path) -> tuple[Backend, Card | None, tuple[Path, ...]]:
    path, output = file_and_part(given)
    match path.suffix.lower():
        case ".onnx":
            with reading(path, "an ONNX model"):
                file = read_graph(path, output)
                graph = OnnxBackend(file.graph)
                return graph, card_in(graph.metadata, path), file.files
        case ".safetensors":
            return *read_model_file(given), (given,)
        case ".py":
            raise InputError(f"name the class or function that builds the model: {path}:NAME")
        case ".pt" | ".pth" | ".pt2" | ".ts" | ".pkl" | ".ckpt" | ".bin" if path.exists():
            raise InputError(
                f"opening {path} as a model could run code; export it to ONNX, or give a state "
                "dict with the code that builds it: file.py:factory --weights FILE"
            )
    raise InputError(f"{path} {'is not' if path.exists() else 'does not exist; give'} {_FORMS}")


def _class_names(classes: PathLike | Sequence[str] | None) -> Sequence[str] | None:
    if not isinstance(classes, str | os.PathLike):
        return classes
    path = Path(classes)
    with reading(path, "UTF-8 text"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    names = [" ".join(line.split()) for line in lines if line.strip()]
    if len(names) < 2:
        raise InputError(f"{path} must name two or more classes, one on each line")
    return names
