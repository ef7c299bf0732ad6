"""Opening MODEL in any of its forms. Each imports only its own libraries, which are slow."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from certmark.data.class_lists import read_class_names
from certmark.data.framing import Framing
from certmark.data.images import shape_text
from certmark.devices import choose_device
from certmark.errors import InputError, reading
from certmark.files import PathLike, file_and_part
from certmark.lazy import is_module, torch
from certmark.models.card import DENOISER, Card, card_in
from certmark.models.classifier import Classifier
from certmark.models.runtimes import Runtime
from certmark.models.runtimes.denoised import behind_denoiser
from certmark.models.runtimes.function import FunctionRuntime
from certmark.models.spec import Spec
from certmark.models.user_code import build_from_code, names_code
from certmark.settings import job
from certmark.settings.models import ModelSettings
from certmark.urls import is_url, refuse_mistyped_url

ModelSource: TypeAlias = "PathLike | torch.nn.Module | Callable[[torch.Tensor], Any]"
ModelLike: TypeAlias = "ModelSource | Classifier"
"""MODEL as on the command line, a module, a function, or what `load_model` made of one."""

_FORMS = "a certmark .safetensors file, an .onnx file, file.py:factory, timm:NAME, hf:NAME or a URL"


@job(ModelSettings)
def load_model(settings: ModelSettings) -> Classifier:
    """Open a model, and describe its preprocessing and outputs. Every job accepts the result.

    Images have values from 0 to 1, and the model is sent `(pixel_scale * x - mean) / std`. If
    `model` is a denoiser, such as `diffusers:NAME`, then `base` is the classifier behind it, and
    the other arguments describe that classifier.
    """
    model, base, classes = settings.model, settings.base, settings.classes
    weights = None if settings.weights is None else Path(settings.weights)
    described = model if base is None else base
    if settings.output_name and str(described).lower().endswith(".onnx"):
        described = f"{described}#{settings.output_name}"
    opened = None if _is_diffusion(described) else _open(described, weights, settings.input_shape)
    if opened is None or (opened.card and opened.card.architecture == DENOISER):
        raise InputError(
            f"{described} is a denoiser; give it as MODEL, and the model behind it as --base MODEL"
        )
    said = {name: value for name, value in vars(settings).items() if name in Spec.model_fields}
    listed = classes if isinstance(classes, str | os.PathLike) else None
    names = classes if listed is None else read_class_names(Path(listed))
    framing = settings.crop and Framing.centre_crop(settings.crop, own=opened.spec.framing)
    spec = opened.spec.updated(said | {"class_names": names, "framing": framing})
    if opened.card and (declared := opened.card.spec.input_shape) not in (None, spec.input_shape):
        raise InputError(
            f"--input-shape is {shape_text(spec.input_shape or ())}, "
            f"but the model takes {shape_text(declared or ())}"
        )
    options = said | {"crop": settings.crop, "weights": weights, "classes": listed}
    loaded = replace(
        opened,
        spec=opened.runtime.completed(spec),
        name=settings.name or opened.name,
        arguments=(*opened.arguments, *_as_words(options)),
        resize=opened.resize or settings.input_shape is not None or framing is not None,
        reading=None,
    )
    if base is None:
        return loaded
    if not _is_diffusion(model):
        return behind_denoiser(_open(model), loaded)
    from certmark.models.diffusers_models import open_diffusers

    return behind_denoiser(open_diffusers(str(model), loaded), loaded)


def as_classifier(model: ModelLike, device: str, *, base: "ModelLike | None" = None) -> Classifier:
    """MODEL in any form, ready for one job on `device`."""
    if base is not None or not isinstance(model, Classifier):
        model = load_model(model, base=base)
    model = replace(model, reading=None)
    stays = (model.runtime.module, model.runtime.front) == (None, None) and device in (
        "auto",
        "cpu",
    )
    return model if stays else model.on(choose_device(device))


def _is_diffusion(model: ModelLike) -> bool:
    return isinstance(model, str) and model.startswith("diffusers:")


def _as_words(options: dict[str, Any]) -> Iterator[str]:
    """A later option overrides an earlier one, here as on the command line."""
    for name, value in options.items():
        if value is not None:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            yield f"--{name.replace('_', '-')}={text}"


def _open(
    model: ModelLike, weights: Path | None = None, shape: Sequence[int] | None = None
) -> Classifier:
    if weights is None and isinstance(model, Classifier):
        return model
    if weights is None and isinstance(model, str) and is_url(model):
        from certmark.models.endpoints import endpoint

        return endpoint(model)
    if not isinstance(model, str | os.PathLike):
        return _open_local(model, weights, shape)
    refuse_mistyped_url(text := os.fspath(model))
    return replace(_open_local(model, weights, shape), arguments=(text,))


def _open_local(model: ModelLike, weights: Path | None, shape: Sequence[int] | None) -> Classifier:
    if isinstance(model, str) and model.startswith("timm:"):
        from certmark.models.timm_models import open_timm

        return open_timm(model.removeprefix("timm:"), weights, shape)
    if isinstance(model, str) and model.startswith("hf:"):
        from certmark.models.hf_models import open_hf

        return open_hf(model.removeprefix("hf:"), weights)
    if isinstance(model, str | os.PathLike) and names_code(os.fspath(model)):
        built, origin = build_from_code(os.fspath(model))
        if is_module(built):
            return _of_module(built, origin, weights)
        if weights is None:
            return Classifier(FunctionRuntime(built), name=f"built by the source {origin[:16]}")
    if weights is not None:
        raise InputError(
            "--weights goes with a PyTorch module: file.py:factory, timm:NAME or hf:NAME"
        )
    if is_module(model):
        return _of_module(model)
    if isinstance(model, str | os.PathLike):
        runtime, card, files = _read(Path(model))
        return Classifier(runtime, card.spec if card else Spec(), card, files)
    if not callable(model):
        raise InputError(f"a model is a path, a module or a function, not {type(model).__name__}")
    return Classifier(FunctionRuntime(model))


def _of_module(
    module: "torch.nn.Module", origin: str = "", weights: Path | None = None
) -> Classifier:
    from certmark.models.runtimes.pytorch import TorchRuntime
    from certmark.models.state_dicts import Weights

    runtime = TorchRuntime(module, origin)
    if weights is None:
        return Classifier(runtime)
    saved = Weights.read(weights)
    saved.fill(runtime.module)
    return Classifier(runtime, saved.card.spec if saved.card else Spec(), saved.card, (saved.path,))


def _read(given: Path) -> tuple[Runtime, Card | None, tuple[Path, ...]]:
    path, output = file_and_part(given)
    match path.suffix.lower():
        case ".onnx":
            from certmark.models.onnx_files import read_graph
            from certmark.models.runtimes.onnx_runtime import OnnxRuntime

            with reading(path, "an ONNX model"):
                file = read_graph(path, output)
                graph = OnnxRuntime(file.graph)
                return graph, card_in(graph.metadata, path), file.files
        case ".safetensors":
            from certmark.models.storage import read_model_file

            return *read_model_file(given), (given,)
        case ".py":
            raise InputError(f"name the class or function that builds the model: {path}:NAME")
        case ".pt" | ".pth" | ".pt2" | ".ts" | ".pkl" | ".ckpt" | ".bin" if path.exists():
            raise InputError(
                f"opening {path} as a model could run code; export it to ONNX, or give a state "
                "dict with the code that builds it: file.py:factory --weights FILE"
            )
    raise InputError(f"{path} {'is not' if path.exists() else 'does not exist; give'} {_FORMS}")
