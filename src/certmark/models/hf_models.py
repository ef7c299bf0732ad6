"""`hf:NAME`: an image classifier that transformers builds. None of its repository's code runs."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import save

from certmark.errors import CertmarkError, InputError, RunError, needing_extra, one_line, writing
from certmark.files import PathLike, check_output, locked, write_atomically
from certmark.models.classifier import Classifier
from certmark.models.hf_processors import preprocessing_of
from certmark.models.runtimes.pytorch import TorchRuntime
from certmark.models.state_dicts import Weights
from certmark.randomness import digest

_NOT_ABOUT_THE_NETWORK = "_name_or_path", "transformers_version", "id2label", "label2id"


def open_hf(name: str, weights: Path | None) -> Classifier:
    saved, files = Weights.read(weights) if weights else None, _local_files(name)
    with needing_extra("hf", f"hf:{name}"):
        import transformers
    try:
        with _quietly():
            module, processor = _load(transformers, name, filled_later=saved is not None)
            channels = getattr(module.config, "num_channels", 3)
            found = preprocessing_of(processor, channels, f"hf:{name}")
    except (CertmarkError, MemoryError):
        raise
    except UnpicklingError:
        raise InputError(f"the weights of hf:{name} are a pickle that could run code") from None
    except Exception as error:
        raise InputError(f"cannot open hf:{name}: {one_line(error)}") from error
    if found.blue_first:
        module.register_forward_pre_hook(_put_blue_first)
    settings = module.config.to_dict()
    network = {key: settings[key] for key in sorted(settings.keys() - _NOT_ABOUT_THE_NETWORK)}
    origin = digest(repr((network, found.blue_first))).hex()
    runtime = TorchRuntime(module.eval(), origin, partial(_save_folder, processor))
    spec, card = found.spec.updated({"class_names": _class_names(module.config)}), None
    if saved:
        saved.fill(module)
        files, card = (*files, saved.path), saved.card
    return Classifier(runtime, card.spec if card else spec, card, files, resize=True)


def _local_files(name: str) -> tuple[Path, ...]:
    """There are none for a name on the hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise InputError(f"hf: takes a hub name or a folder, and {folder} is not a folder")
        return ()
    files = tuple(sorted(folder.iterdir()))
    if folder / "config.json" not in files:
        raise InputError(f"{folder} has no config.json; give a folder that save_pretrained wrote")
    return files


def _load(transformers: Any, name: str, *, filled_later: bool) -> tuple[Any, Any]:
    place = str(Path(name).expanduser()) if name.startswith("~") else name
    config, _ = transformers.PreTrainedConfig.get_config_dict(place)
    if config.get("model_type") not in transformers.CONFIG_MAPPING and "auto_map" in config:
        raise InputError(
            f"hf:{name} needs code from its repository, which certmark never runs; "
            "if you trust that code, build the model in file.py:factory"
        )
    if config.get("quantization_config"):  # its loaders fetch and run kernels
        raise InputError(f"hf:{name} is quantised; give the model in floating point, or as ONNX")
    if (
        config.get("problem_type") in ("multi_label_classification", "regression")
        and len(config.get("id2label", ())) != 1
    ):
        raise InputError(f"hf:{name} does not pick one class: multi-label models are not supported")
    module, report = transformers.AutoModelForImageClassification.from_pretrained(
        place,
        trust_remote_code=False,
        weights_only=True,
        attn_implementation="eager",  # left to the config, this can name code on the hub
        dtype=torch.float32,
        output_loading_info=True,
    )
    if report["missing_keys"] and not filled_later:  # transformers would make them up
        raise InputError(
            f"hf:{name} is not a trained image classifier: it has no weights for "
            + ", ".join(sorted(report["missing_keys"])[:3])
        )
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    except OSError as error:
        raise InputError(
            f"hf:{name} does not say how it takes images: save its image processor with it, or "
            "copy preprocessor_config.json from the model that it was trained from"
        ) from error
    return module, processor


def _put_blue_first(_: object, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Calls by keyword, as with what the processor returns, are left alone."""
    return tuple(images.flip(1) for images in inputs)


def _class_names(config: Any) -> list[str] | None:
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    made_up = names == [f"LABEL_{number}" for number in range(len(names))]
    return None if made_up or len(names) < 2 else names


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers draws bars and tables of its own, also into logs."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def check_folder_output(out: PathLike, inputs: Iterable[Path | None]) -> Path:
    """A new or empty folder: one that holds anything is never replaced."""
    folder = Path(out)
    if folder.suffix.lower() in (".safetensors", ".pt", ".pth", ".bin", ".onnx"):
        raise InputError(f"an hf: model is written as a folder, and {folder} names a file")
    if _is_taken(folder):
        raise InputError(f"{folder} exists; an hf: model is written to a new or empty folder")
    for source in inputs:
        if source is not None and source.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{source} would lie in {folder}, which you will hand to others")
    check_output(folder.resolve().with_name(".certmark-draft"))
    return folder.resolve() if folder.name in ("", "..") else folder


def _is_taken(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _save_folder(processor: Any, module: Any, out: Path) -> None:
    """As `save_pretrained` writes any model, and all of it or nothing.

    The weights come last, as `write_atomically` writes them, so a kill leaves none that open.
    """
    from transformers.core_model_loading import revert_weight_conversion

    folder = out.resolve()
    draft = folder.with_name(f".certmark-{digest(os.fsencode(folder.name))[:8].hex()}.part")
    # Under their names on disk, which are not always the module's.
    tensors = revert_weight_conversion(module, module.state_dict())
    tensors = {name: each.cpu().contiguous().clone() for name, each in tensors.items()}
    with locked(folder), writing(out), _quietly():
        try:
            shutil.rmtree(draft, ignore_errors=True)  # left by a killed run
            module.save_pretrained(draft, state_dict={})
            processor.save_pretrained(draft)
            for path in draft.iterdir():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            write_atomically(draft / "model.safetensors", save(tensors, {"format": "pt"}))
            if _is_taken(folder):
                others = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
                kept = draft.rename(next(each for each in others if not each.exists()))
                raise RunError(
                    f"{out} was filled during this run and was kept; the result is in {kept}"
                )
            draft.replace(folder)  # which fails on all but an empty folder
        finally:
            shutil.rmtree(draft, ignore_errors=True)
