"""The default scheme's key as typed parts. Only here are the names of its arrays known."""

import json
from dataclasses import dataclass, fields, replace
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from certmark.data.framing import Framing
from certmark.data.images import Indices
from certmark.errors import InputError
from certmark.watermark.key import Arrays
from certmark.watermark.probes import Probes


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
    framing: Framing | None = None

    @property
    def coins(self) -> tuple[int, int, int]:
        broad, reserve = (each.coins if each else 0 for each in (self.broad, self.reserve))
        return self.single.coins, broad, reserve

    def arrays(self) -> Arrays:
        """As they are stored and committed to, so no name may change."""
        parts = {"": self.single, "field_": self.broad, "reserve_": self.reserve}
        texts = {
            "class_names": json.dumps(self.class_names) if self.class_names else None,
            "framing": self.framing.model_dump_json() if self.framing else None,
        }
        return {
            prefix + each.name: getattr(part, each.name)
            for prefix, part in parts.items()
            for each in (fields(part) if part else ())
        } | {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items() if text}

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        if not has_probes(arrays):
            raise InputError(
                "the key was made without training, so it has no probes, and its mark shows only "
                "in a suspect's file; for a mark that queries show, train one with a new key"
            )

        def part(kind: type[Part], prefix: str) -> Part:
            return kind(**{each.name: arrays[prefix + each.name] for each in fields(kind)})

        return cls(
            part(Probes, ""),
            part(LogitOffsets, "field_") if "field_images" in arrays else None,
            part(Probes, "reserve_") if "reserve_images" in arrays else None,
            tuple(json.loads(arrays["class_names"].tobytes())) if "class_names" in arrays else (),
            framing_of(arrays),
        )


def has_probes(arrays: Arrays) -> bool:
    return "images" in arrays


def has_weight_coins(arrays: Arrays) -> bool:
    """`WeightCoins` reads that part."""
    return "weights_seed" in arrays


def without_weight_coins(arrays: Arrays) -> Arrays:
    return {name: each for name, each in arrays.items() if not name.startswith("weights_")}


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
