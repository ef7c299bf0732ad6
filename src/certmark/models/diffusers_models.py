"""`diffusers:NAME`: a pretrained diffusion model, as a denoiser.

Only its settings and its tensors are read. diffusers' own loaders are passed over, because a
repository can make them run its code, fetch kernels or unpickle a file.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from certmark.data.images import Shape, shape_text
from certmark.errors import CertmarkError, InputError, needing_extra, one_line
from certmark.models.card import DENOISER, Card
from certmark.models.classifier import Classifier
from certmark.models.runtimes.diffusion import PREDICTIONS, DiffusionRuntime, OneStep
from certmark.models.spec import Spec
from certmark.models.state_dicts import Weights
from certmark.randomness import digest

# Older repositories keep every file at the top.
_INDEX = ("model_index.json",)
_NETWORK = "unet/config.json", "config.json"
_SCHEDULE = "scheduler/scheduler_config.json", "scheduler_config.json"
_WEIGHTS = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"
_MOST_STEPS = 100_000

# diffusers renamed its attention layers after the best-known models were published.
_RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_NAME = re.compile(rf"(?<=\.)({'|'.join(_RENAMED)})(?=\.(weight|bias)$)")


def open_diffusers(model: str, base: Classifier) -> Classifier:
    """A denoiser whose images come out in the size that `base` takes."""
    with needing_extra("diffusers", model):
        import diffusers
    try:
        return _open(diffusers, model, base)
    except (CertmarkError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"cannot open {model}: {one_line(error)}") from error


def _open(diffusers: Any, model: str, base: Classifier) -> Classifier:
    name = model.removeprefix("diffusers:")
    folder = _folder(name, *_INDEX, *_NETWORK, *_SCHEDULE)
    index, described, scheduled = (_first(folder, each) for each in (_INDEX, _NETWORK, _SCHEDULE))
    if described is None or scheduled is None:
        raise InputError(
            f"{model} needs {_NETWORK[0]} and {_SCHEDULE[0]}, as a DDPMPipeline saves them"
        )
    listed: dict[str, Any] = json.loads(index.read_bytes()) if index else {}
    named = json.loads(described.read_bytes())
    config, schedule = _settings(named), _settings(json.loads(scheduled.read_bytes()))
    _require_pixel_model(model, _settings(listed).keys() - {"unet", "scheduler"}, named, schedule)
    with torch.device("meta"):  # damaged settings must not decide how much memory is taken
        network = diffusers.UNet2DModel.from_config(config)
    scheduler = diffusers.DDPMScheduler.from_config(schedule)
    shape = _shape(model, network.config)
    size = _size_for(model, shape, base.spec.input_shape)

    weights = _weights(model, folder, described.parent.relative_to(folder))
    with weights.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    tensors = {
        _OLD_NAME.sub(lambda old: _RENAMED[old[0]], key): tensor.to(torch.float32, copy=True)
        for key, tensor in Weights.read(weights).entries[""].items()
    }
    network.load_state_dict(tensors, assign=True)
    network.requires_grad_(False).to(memory_format=torch.channels_last)

    signals = tuple(scheduler.alphas_cumprod.tolist())
    runtime = DiffusionRuntime(
        module=OneStep(network, signals, scheduler.config.prediction_type, size).eval(),
        origin=digest(json.dumps([config, schedule], sort_keys=True)).hex(),
        weights_sha256=sha256,
        library=f"diffusers {diffusers.__version__}",
    )
    spec = Spec(input_shape=shape)
    card = Card(architecture=DENOISER, classes=base.classes, spec=spec, denoiser_for="unknown")
    return Classifier(runtime, spec, card, (described, scheduled, weights), arguments=(model,))


def _folder(name: str, *files: str, revision: str | None = None) -> Path:
    """The user's own, or the hub's cache with those of `files` that the repository has."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise InputError(f"diffusers: takes a hub name or a folder, and {folder} is not a folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():  # which it draws into logs too, even with nothing to fetch
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Without the entries about the library and the place that saved them."""
    return {key: value for key, value in saved.items() if key[:1] != "_"}


def _weights(model: str, folder: Path, part: Path) -> Path:
    """Of the same revision as the settings, whose folder in the cache is named after it."""
    for file in (part / each for each in _WEIGHTS):
        place = _folder(model.removeprefix("diffusers:"), file.as_posix(), revision=folder.name)
        if (place / file).is_file():
            return place / file
    raise InputError(f"{model} has no {(part / _WEIGHTS[0]).as_posix()}")


def _require_pixel_model(
    model: str, others: set[str], config: dict[str, Any], schedule: dict[str, Any]
) -> None:
    kind, predicts = config.get("_class_name"), schedule.get("prediction_type", PREDICTIONS[0])
    if others:
        fault = f"it also has {', '.join(sorted(others))}, so it does not work on pixels alone"
    elif kind != "UNet2DModel":
        fault = f"its network is a {kind!r}"
    elif config.get("num_class_embeds") or config.get("class_embed_type"):
        fault = "it must be told the class"
    elif config.get("quantization_config"):
        fault = "it is quantised"
    elif not (schedule.get("beta_schedule") or schedule.get("trained_betas")):
        fault = "its schedule has no betas"
    elif schedule.get("num_train_timesteps", 0) > _MOST_STEPS:
        fault = f"it has over {_MOST_STEPS:,} time steps"
    elif predicts not in PREDICTIONS:
        fault = f"it predicts {predicts!r}"
    else:
        return
    raise InputError(
        f"{model} cannot serve as a denoiser: {fault}; give an unconditional UNet2DModel with a "
        "DDPM schedule, such as google/ddpm-cifar10-32"
    )


def _shape(model: str, config: Any) -> Shape:
    channels, side = config.in_channels, config.sample_size
    if channels not in (1, 3) or config.out_channels not in (channels, 2 * channels):
        raise InputError(
            f"{model} turns {channels} channels into {config.out_channels}, so it does not denoise "
            "grey or colour images"
        )
    if side is None:
        raise InputError(f"{model} does not say the size of its images, as `sample_size`")
    height, width = (side, side) if isinstance(side, int) else side
    return channels, height, width


def _size_for(model: str, own: Shape, wanted: Shape | None) -> tuple[int, int] | None:
    if wanted is None or wanted == own:
        return None
    if wanted[0] != own[0] or wanted[1] * own[2] != wanted[2] * own[1]:
        raise InputError(
            f"{model} denoises images of {shape_text(own)}, and --base takes {shape_text(wanted)}; "
            "the sizes may differ, but not the channels or the proportions"
        )
    return wanted[1:]
