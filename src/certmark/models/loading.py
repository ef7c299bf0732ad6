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
from certmark.models.card import Card
from certmark.models.classifier import Classifier
from certmark.models.denoised import behind_denoiser, on_device
from certmark.models.meter import Meter
from certmark.models.module import ModuleBackend
from certmark.models.onnx_graph import OnnxBackend
from certmark.models.spec import Spec
from certmark.models.storage import card_in, load_weights, read_model_file
from certmark.models.user_code import build_from_code, is_url, names_code

ModelSource: TypeAlias = PathLike | nn.Module | Callable[[torch.Tensor], Any]
ModelLike: TypeAlias = ModelSource | Classifier
"""A path, `file.py:factory`, a module, a function, or what `load_model` made of one."""

_FORMS = "a certmark .safetensors file, an .onnx file, or file.py:factory with --weights"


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
    opened = _open(described, None if weights is None else Path(weights))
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
        found_shape, found_layout = backend.declared(spec.layout)
        declared = found_shape or declared
        spec = spec.updated({"layout": found_layout})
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
    return loaded if base is None else behind_denoiser(_open(model, None), loaded)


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


def _open(model: ModelLike, weights: Path | None) -> Classifier:
    if weights is None and isinstance(model, Classifier):
        return model
    if weights is None and isinstance(model, str) and is_url(model):
        from certmark.models.endpoints import endpoint

        return endpoint(model)
    opened = _open_local(model, weights)
    if isinstance(model, str | os.PathLike):
        return replace(opened, arguments=(os.fspath(model),))
    return opened


def _open_local(model: ModelLike, weights: Path | None) -> Classifier:
    if isinstance(model, str | os.PathLike) and names_code(os.fspath(model)):
        built, origin = build_from_code(os.fspath(model))
        if isinstance(built, nn.Module):
            card = load_weights(built, weights) if weights else None
            files = (weights,) if weights else ()
            return Classifier(
                ModuleBackend.of(built, origin), card.spec if card else Spec(), card, files
            )
        if weights is None:
            return Classifier(FunctionBackend(built), name=f"built by the source {origin[:16]}")
    if weights is not None:
        raise InputError("--weights goes with a PyTorch module given as file.py:factory")
    if isinstance(model, nn.Module):
        return Classifier(ModuleBackend.of(model))
    if isinstance(model, str | os.PathLike):
        backend, card = _read(Path(model))
        return Classifier(backend, card.spec if card else Spec(), card, (Path(model),))
    if not callable(model):
        raise InputError(f"a model is a path, a module or a function, not {type(model).__name__}")
    return Classifier(FunctionBackend(model))


def _read(path: Path) -> tuple[Backend, Card | None]:
    match path.suffix.lower():
        case ".onnx":
            graph = OnnxBackend.read(path)
            with reading(path, "an ONNX model"):
                return graph, card_in(graph.metadata, path)
        case ".safetensors":
            return read_model_file(path)
        case ".py":
            raise InputError(f"name the class or function that builds the model: {path}:NAME")
        case ".pt" | ".pth" | ".pt2" | ".ts" | ".pkl" if path.exists():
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
    names = [line.strip() for line in lines if line.strip()]
    if len(names) < 2:
        raise InputError(f"{path} must name two or more classes, one on each line")
    return names
