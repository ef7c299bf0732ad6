"""Finding a module's weights in a file as people save it. Reading one runs no code."""

import base64
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from certmark.errors import InputError, one_line, reading
from certmark.files import file_and_part
from certmark.models.card import GRAPH_ENTRY, Card, card_in
from certmark.models.checkpoints import SAVE_A_STATE_DICT, Opaque, read_checkpoint

Tensors = dict[str, torch.Tensor]

_DEEPEST_ENTRY = 4
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DataParallel and torch.compile

# These change no answer: the counters of BatchNorm, thop and AveragedModel, and a loss's weights.
_COUNTER = re.compile(r"(?<![^.])(num_batches_tracked|total_ops|total_params|n_averaged)$")
_OF_A_LOSS = re.compile(
    r"(?<![^.])((train|val|test|ce|bce)?_)?(criterion|loss)(_fn|_fct|_func|_function|_module)?"
    r"\.(pos_)?weight$"
)

# These do, so a module that has no place for them is another model.
_LORA = re.compile(r"(?<![a-z])lora(?![a-z])")
_CURES = {
    _LORA.pattern: "a LoRA adapter's; merge it into the weights, and save those",
    r"activation_post_process|fake_quant": "from quantisation-aware training; give a module "
    "that is prepared in the same way, or export the model to ONNX",
    r"_packed_params|zero_point": "a quantised model's; give a module that is quantised in the "
    "same way, or export the model to ONNX",
    r"(?<![^.])parametrizations\.|weight_u$": "a parametrization's; give a module that has it, "
    "or remove it before saving",
}


def _masked(weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return weight * mask.expand_as(weight)


def _normed(direction: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
    return length / direction.square().sum_to_size(length.shape).sqrt() * direction


# One factor's name, the weight's, the other factor's, and their product: torch.nn.utils.prune,
# and the older and the newer weight_norm.
_FACTORS = [
    (r"(.+)_orig", r"\1", r"\1_mask", _masked),
    (r"(.+)_v", r"\1", r"\1_g", _normed),
    (r"((.*)parametrizations\.(\w+)\.original)1", r"\2\3", r"\g<1>0", _normed),
]


@dataclass(frozen=True)
class Weights:
    path: Path
    entries: dict[str, Tensors]
    """Each dict of tensors in the file, by its dotted place there."""
    metadata: dict[str, Any]
    """What PyTorch keeps with a state dict, by the same places."""
    card: Card | None
    """If certmark wrote the file."""

    @staticmethod
    def read(given: Path) -> "Weights":
        path, part = file_and_part(given)
        if path.is_dir():
            raise InputError(f"--weights is a file, and {path} is a folder")
        with reading(path, "weights"):
            if path.suffix.lower() == ".safetensors":
                content, header = read_safetensors(path)
            else:
                content, header = read_checkpoint(path), {}
            found, card = dict(_dicts(content)), card_in(header, path)
        entries = {place: state for place, each in found.items() if (state := _state_in(each))}
        if part is not None:
            entries = {part: tensors} if (tensors := _under(part, entries)) else {}
        if not entries:
            where = f" under {part!r}" * bool(part)
            raise InputError(f"{path} holds no state dict{where}; {SAVE_A_STATE_DICT}")
        metadata = {place: getattr(each, "_metadata", None) for place, each in found.items()}
        return Weights(path, entries, metadata, card)

    def for_module(self, module: nn.Module) -> Tensors:
        """The entry that has the most of the module's tensors, as the module would save it."""
        own = module.state_dict()
        names = {_WRAPPERS.sub("", name): name for name in own}
        fits = {place: _fitted(tensors, own, names) for place, tensors in self.entries.items()}
        shared = {place: len(own.keys() & tensors.keys()) for place, (_, tensors) in fits.items()}
        most = max(shared.values())
        if own and not most:
            hint = self._hint(own) or f"; {SAVE_A_STATE_DICT}"
            raise self._misfit(f"none is named as its {next(iter(own))!r} is{hint}")
        first, *rivals = (place for place in fits if shared[place] == most)
        prefix, tensors = fits[first]
        for rival in rivals:
            if not _equal(tensors, fits[rival][1]):
                raise InputError(
                    f"{self.path} holds weights under both {first!r} and {rival!r}; "
                    f"choose, as in --weights '{self.path}#{rival}'"
                )
        everywhere = (name for entry in self.entries.values() for name in entry)
        adapters = [] if any(map(_LORA.search, own)) else [*filter(_LORA.search, everywhere)]
        for name in [*adapters, *tensors]:  # an adapter may be saved beside its model
            if cause := _objection(name, tensors.get(name), own):
                raise self._misfit(f"{name!r} is {cause}")
        counters = {name: value for name, value in own.items() if _COUNTER.search(name)}
        state = OrderedDict(counters | tensors)
        # Names that are all the module's own, with no word of a version, are of its own version.
        known = getattr(own, "_metadata", {})
        metadata = dict(known) if state.keys() == own.keys() else {}
        versions = self._versions(first)
        for name, facts in known.items():
            if (version := versions.get(_dotted(first, prefix + name))) is not None:
                metadata[name] = facts | {"version": version}
        vars(state)["_metadata"] = metadata
        return state

    def fill(self, module: nn.Module) -> None:
        """The module keeps its own precision."""
        state = self.for_module(module)
        try:
            module.load_state_dict(state)
        except Exception as error:  # a module's own loader may raise anything
            raise self._misfit(one_line(error) + self._hint(module.state_dict())) from None

    def _misfit(self, reason: str) -> InputError:
        return InputError(f"the weights in {self.path} do not fit the model: {reason}")

    def _versions(self, place: str) -> dict[str, int]:
        """Of each saved module, by its dotted place in the file. A wrapper's gives way."""
        return {
            _dotted(outer, name): facts["version"]
            for outer, metadata in self.metadata.items()
            if isinstance(metadata, dict) and (not outer or f"{place}.".startswith(f"{outer}."))
            for name, facts in metadata.items()
            if isinstance(name, str) and isinstance(facts, dict)
            if isinstance(facts.get("version"), int)
        }

    def _hint(self, own: Tensors) -> str:
        """Where the module's first tensor is, if that is in a larger model."""
        ending = f".{next(iter(own), '')}"
        for place, tensors in self.entries.items():
            prefix = next(
                (name.removesuffix(ending) for name in tensors if name.endswith(ending)), ""
            )
            if not all(name.startswith(prefix) for name in tensors):
                part = f"{place}.{prefix}".removeprefix(".")
                return f"; to use only part of them, give --weights '{self.path}#{part}'"
        return ""


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    with safe_open(path, "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
        metadata = file.metadata() or {}
    if GRAPH_ENTRY in tensors:  # it was too large for the header
        metadata[GRAPH_ENTRY] = base64.b64encode(
            tensors.pop(GRAPH_ENTRY).numpy().tobytes()
        ).decode()
    return tensors, metadata


def _dicts(content: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Level by level, and each dict once: a pickle's dicts can hold each other."""
    level, seen = [("", content)], set()
    for _ in range(_DEEPEST_ENTRY):
        deeper = []
        for place, entry in level:
            if isinstance(entry, dict) and id(entry) not in seen:
                seen.add(id(entry))
                yield place[1:], entry
                deeper += [
                    (f"{place}.{name}", value)
                    for name, value in entry.items()
                    if isinstance(name, str) and isinstance(value, dict)
                ]
        level = deeper


def _state_in(entry: dict[Any, Any]) -> Tensors:
    """Tensors, readable or not, and the other values that PyTorch's modules save."""
    return {
        name: value
        for name, value in entry.items()
        if isinstance(name, str)
        if isinstance(value, torch.Tensor)
        or (isinstance(value, Opaque) and "._rebuild_" in value.name)
        or (value is None and name.endswith("bias"))
        or name.endswith(("_extra_state", "_packed_params", "_packed_params.dtype"))
    }


def _dotted(*parts: str) -> str:
    return _WRAPPERS.sub("", "".join(f"{part.rstrip('.')}." for part in parts if part))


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


def _fitted(tensors: Tensors, own: Tensors, names: dict[str, str]) -> tuple[str, Tensors]:
    """The prefix to drop, and the tensors without it. Only one that all share can be dropped."""
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    needed = [_WRAPPERS.sub("", name) for name in tensors if not _is_harmless(name)]
    if tensors.keys() <= own.keys() or len(names) < len(own) or len(set(needed)) < len(needed):
        return "", _cleaned(tensors, own)
    parts = "".join(needed[:1]).split(".")[:-1][:_DEEPEST_ENTRY]
    prefixes = ("".join(f"{part}." for part in parts[:count]) for count in range(len(parts) + 1))
    fits = []
    for prefix in prefixes:
        if all(name.startswith(prefix) for name in needed):
            inside = {n.removeprefix(prefix): t for n, t in plain.items() if n.startswith(prefix)}
            fits.append((prefix, _cleaned({names.get(n, n): t for n, t in inside.items()}, own)))
    return max(fits, key=lambda fit: len(own.keys() & fit[1].keys()))


def _is_harmless(name: str) -> bool:
    return bool(_COUNTER.search(name) or _OF_A_LOSS.search(name))


def _cleaned(saved: Tensors, own: Tensors) -> Tensors:
    """Without harmless extras, and with each weight whole that a tool keeps in two factors."""
    tensors = {
        name: value for name, value in saved.items() if name in own or not _is_harmless(name)
    }
    for name, value in [*tensors.items()]:
        if not isinstance(value, torch.Tensor):
            continue
        if value.is_sparse and not getattr(own.get(name), "is_sparse", True):
            tensors[name] = value.to_dense()
        for pattern, whole_name, other_name, product in _FACTORS:
            if found := re.fullmatch(pattern, name):
                whole, other = found.expand(whole_name), found.expand(other_name)
                wanted = whole in own and whole not in tensors and name not in own
                if wanted and isinstance(factor := tensors.get(other), torch.Tensor):
                    with suppress(RuntimeError):  # other shapes: they stay, and are refused
                        tensors[whole] = product(value.double(), factor.double())
                        del tensors[name], tensors[other]
    return tensors


def _objection(name: str, value: Any, own: Tensors) -> str | None:
    """Why a saved value can be neither loaded nor left out."""
    if name not in own:
        return next((cure for kind, cure in _CURES.items() if re.search(kind, name)), None)
    waiting, seen = [value], set()
    while waiting:
        if isinstance(each := waiting.pop(), Opaque):
            return f"made by {each.name}, which could run code; save only tensors and plain values"
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
    both = isinstance(value, torch.Tensor) and isinstance(own[name], torch.Tensor)
    if both and value.dtype == torch.int8 and own[name].is_floating_point():
        return "in int8, and has no scale; save the weights in floating point"
    return None


def _equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(
        tensor is second[name]
        or (
            isinstance(tensor, torch.Tensor)
            and isinstance(second[name], torch.Tensor)
            and tensor.equal(second[name])
        )
        for name, tensor in first.items()
    )
