"""Finding a module's weights in a file as people save it. Reading one runs no code."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from certmark.errors import InputError, one_line, reading
from certmark.models.card import Card, card_in

Tensors = dict[str, torch.Tensor]

_DEEPEST_ENTRY = 4
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DataParallel and torch.compile

# What training scripts keep beside the weights: options, paths, scores and random states.
_BYSTANDERS = [
    "argparse.Namespace",
    "builtins.dict",
    "builtins.frozenset",
    "builtins.int",
    "builtins.list",
    "builtins.range",
    "datetime.datetime",
    "datetime.timedelta",
    "numpy.dtype",
    "numpy.ndarray",
    "types.SimpleNamespace",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"{place}.{kind}Path"
        for place in ("pathlib", "pathlib._local")
        for kind in ("Posix", "Windows")
    ),
]


class _Ignored:
    """Built in the place of each bystander, so that not even their code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def file_and_part(path: Path) -> tuple[Path, str | None]:
    """`FILE#PART` names a part of a file, unless a file has that very name."""
    name, _, part = path.name.rpartition("#")
    if name and not path.exists() and path.with_name(name).exists():
        return path.with_name(name), part
    return path, None


@dataclass(frozen=True)
class Weights:
    path: Path
    entries: dict[str, Tensors]
    """Each dict of tensors in the file, by its dotted place there."""
    card: Card | None
    """If certmark wrote the file."""

    @staticmethod
    def read(given: Path) -> "Weights":
        path, part = file_and_part(given)
        if path.is_dir():
            raise InputError(f"--weights is a file, and {path} is a folder")
        with reading(path, "weights"):
            if path.suffix.lower() == ".safetensors":
                content, metadata = read_safetensors(path)
            else:
                content, metadata = _read_pickled(path), {}
            entries, card = dict(_entries(content)), card_in(metadata, path)
        if part is not None:
            entries = {part: tensors} if (tensors := _under(part, entries)) else {}
        if not entries:
            raise InputError(f"{path} holds no state dict" + f" under {part!r}" * bool(part))
        return Weights(path, entries, card)

    def for_module(self, module: nn.Module) -> Tensors:
        """The entry that has the most of the module's tensors, under the module's names."""
        wanted = module.state_dict().keys()
        renamed = {place: _renamed(tensors, wanted) for place, tensors in self.entries.items()}
        shared = {place: len(wanted & tensors.keys()) for place, tensors in renamed.items()}
        most = max(shared.values())
        first, *rivals = (place for place in renamed if shared[place] == most)
        for rival in rivals if most else ():
            if not _equal(renamed[first], renamed[rival]):
                raise InputError(
                    f"{self.path} holds weights under both {first!r} and {rival!r}; "
                    f"choose, as in --weights '{self.path}#{rival}'"
                )
        return renamed[first]

    def fill(self, module: nn.Module) -> None:
        """The module keeps its own precision."""
        tensors = self.for_module(module)
        try:
            module.load_state_dict(tensors)
        except RuntimeError as error:
            part = self._part_with(next(iter(module.state_dict()), ""))
            hint = f"; to use only part of them, give --weights '{self.path}#{part}'" * bool(part)
            raise InputError(
                f"the weights in {self.path} do not fit the model: {one_line(error)}{hint}"
            ) from None

    def _part_with(self, name: str) -> str | None:
        """Where the tensor `name` is, if that is in a larger model."""
        for place, tensors in self.entries.items():
            for longer in tensors:
                prefix = longer.removesuffix(f".{name}")
                if prefix != longer and not all(each.startswith(prefix) for each in tensors):
                    return f"{place}.{prefix}".removeprefix(".")
        return None


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}


def _read_pickled(path: Path) -> Any:
    refusal = InputError(
        f"{path} holds more than tensors and plain values, and loading it could run code; "
        "save it with torch.save(model.state_dict(), FILE), or export the model to ONNX"
    )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(
                name.endswith(("constants.pkl", "archive_format")) for name in archive.namelist()
            ):
                raise refusal  # TorchScript or .pt2
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _BYSTANDERS]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise refusal from None


def _entries(content: Any) -> Iterator[tuple[str, Tensors]]:
    """Level by level, and each dict once: a pickle's dicts can hold each other."""
    level: list[tuple[tuple[str, ...], Any]] = [((), content)]
    seen = set()
    for _ in range(_DEEPEST_ENTRY):
        deeper = []
        for place, entry in level:
            if isinstance(entry, Mapping) and id(entry) not in seen:
                seen.add(id(entry))
                named = {name: value for name, value in entry.items() if isinstance(name, str)}
                state = {name: value for name, value in named.items() if _is_state(name, value)}
                if state:
                    yield ".".join(place), state
                deeper += [((*place, name), value) for name, value in named.items()]
        level = deeper


def _is_state(name: str, value: object) -> bool:
    return isinstance(value, torch.Tensor) or name.endswith("_extra_state")


def _under(part: str, entries: dict[str, Tensors]) -> Tensors:
    """`part` may reach into the tensors' names, as `state_dict.backbone` does."""
    if part in entries:
        return entries[part]
    return {
        whole.removeprefix(f"{part}."): tensor
        for place, tensors in entries.items()
        for name, tensor in tensors.items()
        if (whole := f"{place}.{name}".removeprefix(".")).startswith(f"{part}.")
    }


def _renamed(tensors: Tensors, wanted: Collection[str]) -> Tensors:
    """Only a prefix that all the names share is dropped, so no tensor is ever left out."""
    if all(name in wanted for name in tensors):
        return tensors
    own = {_WRAPPERS.sub("", name): name for name in wanted}
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    if len(own) < len(wanted) or len(plain) < len(tensors):
        return tensors
    parts = next(iter(plain)).split(".")[:-1][:_DEEPEST_ENTRY]
    prefixes = ("".join(f"{part}." for part in parts[:count]) for count in range(len(parts) + 1))
    prefix = max(
        (each for each in prefixes if all(name.startswith(each) for name in plain)),
        key=lambda each: sum(name.removeprefix(each) in own for name in plain),
    )
    return {own.get(name.removeprefix(prefix), name): tensor for name, tensor in plain.items()}


def _equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        isinstance(tensor, torch.Tensor)
        and isinstance(second[name], torch.Tensor)
        and tensor.equal(second[name])
        for name, tensor in first.items()
    )
