"""`timm:NAME`: a model that timm builds, with the preprocessing and names that timm gives it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from certmark.data.framing import Framing
from certmark.errors import InputError, needing_extra, one_line
from certmark.models.classifier import Classifier
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.spec import Spec
from certmark.models.state_dicts import Weights


def open_timm(name: str, weights: Path | None, input_shape: Sequence[int] | None) -> Classifier:
    saved = Weights.read(weights) if weights else None
    module = _create(name, pretrained=saved is None)
    settings, usual_classes = dict(module.pretrained_cfg), module.num_classes
    names = _class_names(module)
    changes = _changes_in(saved, module) if saved else {}
    if saved and saved.card:
        input_shape = saved.card.spec.input_shape
    channels, *size = settings["input_size"]
    if input_shape and [*input_shape[1:]] != size and settings.get("fixed_input_size"):
        changes["img_size"] = tuple(input_shape[1:])
    if changes:
        module = _create(name, pretrained=saved is None, **changes)
    if module.num_classes == 0:
        raise InputError(f"timm:{name} has no classifier; give fine-tuned --weights that have one")
    spec = _spec(name, settings, changes.get("in_chans", channels)).updated(
        {"class_names": names if module.num_classes == usual_classes else None}
    )
    source, _, folder = name.partition(":")
    files, card = sorted(Path(folder).iterdir()) if source == "local-dir" else [], None
    if saved:
        saved.fill(module)
        files, card = [*files, saved.path], saved.card
    runtime = TorchRuntime(module.eval())
    return Classifier(runtime, card.spec if card else spec, card, tuple(files), resize=True)


def _create(name: str, **options: Any) -> Any:
    with needing_extra("timm", f"timm:{name}"):
        try:
            import timm
        except RuntimeError as error:
            raise ImportError(f"torchvision does not suit this PyTorch: {error}") from error
    try:
        return timm.create_model(name, **options)
    except Exception as error:
        raise InputError(f"cannot open timm:{name}: {one_line(error)}") from error


def _changes_in(saved: Weights, module: Any) -> dict[str, Any]:
    """The numbers of classes and channels in the weights, where they are not the usual ones."""
    tensors, own, changes = saved.for_module(module), module.state_dict(), {}
    for option, setting, axis in ("num_classes", "classifier", 0), ("in_chans", "first_conv", 1):
        layers = module.pretrained_cfg.get(setting) or ""
        name = f"{layers if isinstance(layers, str) else layers[0]}.weight"
        if name in tensors and tensors[name].ndim > axis:
            size = tensors[name].shape[axis]
            if name not in own or size != own[name].shape[axis]:
                changes[option] = size
    return changes


def _spec(name: str, settings: dict[str, Any], channels: int) -> Spec:
    crop, mode = settings.get("crop_pct", 0.875), settings.get("crop_mode", "center")
    if mode not in ("center", "squash") or crop > 1:
        raise InputError(f"timm:{name} pads its pictures, which certmark does not do")
    framing = Framing(
        crop=crop,
        keep_aspect=mode == "center",
        resampling=settings["interpolation"],
        odd_margin="round",
    )
    mean, std = settings["mean"], settings["std"]
    if len(mean) != channels:
        mean, std = [sum(mean) / len(mean)], [sum(std) / len(std)]
    _, height, width = settings["input_size"]
    shape = channels, height, width
    return Spec(input_shape=shape, mean=mean, std=std, outputs="logits", framing=framing)


def _class_names(module: Any) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := module.pretrained_cfg.get("label_names"):
        if isinstance(names, dict):  # by class number
            names = [names[number] for number in sorted(names, key=int)]
        return [*map(str, names)] if len(names) == module.num_classes else None
    subset = infer_imagenet_subset(module)
    return ImageNetInfo(subset).label_descriptions() if subset else None
