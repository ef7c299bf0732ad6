"""The default scheme's coins on private images as typed parts, and which parts a key has."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from certmark.data.framing import Framing
from certmark.data.images import Images, Indices, to_levels
from certmark.errors import InputError
from certmark.lazy import torch
from certmark.models.spec import Spec
from certmark.randomness import digest
from certmark.watermark.key import Arrays
from certmark.watermark.probes import Probes

_DIGEST = 6  # bytes; a fresh image is then taken for one of a million once in 280 million times


@dataclass(frozen=True)
class LogitOffsets:
    """The broad coins' offsets, and the probes that they share."""

    images: NDArray[np.uint8]
    pairs: Indices
    """For each probe, the model's two best classes."""
    features: NDArray[np.float32]
    expected: NDArray[np.float32]
    """Columns that predict an innocent model's margin on each probe."""
    emphasis: NDArray[np.float32]
    centre: NDArray[np.float32]
    projection: NDArray[np.float32]
    codes: NDArray[np.float32]
    basis: NDArray[np.float32]
    """For each coin, a matrix from features to class codes."""

    @property
    def coins(self) -> int:
        return len(self.basis)

    def subset(self, probes: slice | Indices) -> "LogitOffsets":
        by_probe = "images", "pairs", "features", "expected", "emphasis"
        return replace(self, **{name: getattr(self, name)[probes] for name in by_probe})

    def components(self, images: Images, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        """`features`, of any images whose inputs to the last layer are known."""
        from certmark.watermark.offsets import low_band

        low = np.concatenate([low_band(torch.from_numpy(each)) for each in images.blocks()])
        projected = (np.c_[low, hidden] - self.centre) @ self.projection
        return np.pad(projected, ((0, 0), (0, 1)), constant_values=1)

    def weights(self, margins: NDArray[np.float64]) -> NDArray[np.float64]:
        """How far each coin's offset shows in the residual of a suspect's margins, once all that
        an innocent model would do is regressed out."""
        expected = self.expected.astype(np.float64)
        residual = margins - expected @ np.linalg.lstsq(expected, margins)[0]
        if abs(residual).max(initial=0) < 1e-9:
            return np.zeros(self.coins)
        contrast = self.codes[self.pairs[:, 0]] - self.codes[self.pairs[:, 1]]
        shown = contrast.T @ (self.features * (residual * self.emphasis)[:, None])
        return np.asarray(self.basis.reshape(self.coins, -1) @ shown.ravel())


Part = TypeVar("Part", Probes, LogitOffsets)


@dataclass(frozen=True)
class Parts:
    """Their coins are tossed in this order."""

    single: Probes
    broad: LogitOffsets | None = None
    reserve: Probes | None = None
    class_names: tuple[str, ...] = ()

    @property
    def coins(self) -> tuple[int, int, int]:
        broad, reserve = (each.coins if each else 0 for each in (self.broad, self.reserve))
        return self.single.coins, broad, reserve

    def arrays(self) -> Arrays:
        """As they are stored and committed to, so no name may change."""
        parts = {"": self.single, "field_": self.broad, "reserve_": self.reserve}
        return {
            prefix + each.name: getattr(part, each.name)
            for prefix, part in parts.items()
            for each in (fields(part) if part else ())
        }

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        def part(kind: type[Part], prefix: str) -> Part:
            return kind(**{each.name: arrays[prefix + each.name] for each in fields(kind)})

        return cls(
            part(Probes, ""),
            part(LogitOffsets, "field_") if "field_images" in arrays else None,
            part(Probes, "reserve_") if "reserve_images" in arrays else None,
            class_names_of(arrays),
        )


def has_probes(arrays: Arrays) -> bool:
    """Private ones."""
    return "images" in arrays


def has_patterns(arrays: Arrays) -> bool:
    return "patterns_cycles" in arrays


def has_learnt(arrays: Arrays) -> bool:
    return "learnt_graph" in arrays


def shows_in_answers(arrays: Arrays) -> bool:
    return has_probes(arrays) or has_patterns(arrays) or has_learnt(arrays)


def require_answers(arrays: Arrays) -> None:
    if not shows_in_answers(arrays):
        raise InputError(
            "the key was made without training, so it has no probes, and its mark shows only "
            "in a suspect's file; for a mark that queries show, train one with a new key"
        )


def has_weight_coins(arrays: Arrays) -> bool:
    """`WeightCoins` reads that part."""
    return "weights_seed" in arrays


def without_weight_coins(arrays: Arrays) -> Arrays:
    return {name: each for name, each in arrays.items() if not name.startswith("weights_")}


def description(spec: Spec, images: Images) -> Arrays:
    """What a test must know of the marked model."""
    names = spec.class_names or images.class_names
    texts = {
        "class_names": json.dumps(names) if names else None,
        "framing": spec.framing.model_dump_json() if spec.framing else None,
    }
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items() if text}


def class_names_of(arrays: Arrays) -> tuple[str, ...]:
    return tuple(json.loads(arrays["class_names"].tobytes())) if "class_names" in arrays else ()


def short_digests(sets: Iterable[Images]) -> NDArray[np.uint8]:
    """A row for each image, as it would be sent."""
    blocks = (to_levels(block) for images in sets for block in images.blocks())
    joined = b"".join(digest(image.tobytes())[:_DIGEST] for block in blocks for image in block)
    return np.frombuffer(joined, np.uint8).reshape(-1, _DIGEST)


def require_public(images: Images, private: NDArray[np.uint8], flag: str, cure: str) -> None:
    """`private` are `short_digests`."""
    if count := len(set(map(bytes, short_digests([images]))) & set(map(bytes, private))):
        raise InputError(
            f"{count:,} of {flag} are among the model's own images, so the rest may be private "
            f"too; {cure}"
        )


def framing_of(arrays: Arrays) -> Framing | None:
    if "framing" not in arrays:
        return None
    try:
        return Framing.model_validate_json(arrays["framing"].tobytes())
    except ValidationError:
        raise InputError("the key's framing of pictures cannot be read") from None


def single_probes(arrays: Arrays) -> list[np.ndarray]:
    """The images on which a marked model differs most. Trigger schemes keep theirs alike."""
    return [arrays[name] for name in ("images", "reserve_images") if name in arrays]
