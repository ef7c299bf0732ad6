"""The default scheme's key as typed parts. Only here are the names of its arrays known."""

import json
from dataclasses import dataclass, fields
from typing import Self, TypeVar

import numpy as np
from pydantic import ValidationError

from certmark.data.framing import Framing
from certmark.errors import InputError
from certmark.watermark.key import Arrays
from certmark.watermark.offsets import LogitOffsets
from certmark.watermark.probes import Probes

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
        def part(kind: type[Part], prefix: str) -> Part:
            return kind(**{each.name: arrays[prefix + each.name] for each in fields(kind)})

        return cls(
            part(Probes, ""),
            part(LogitOffsets, "field_") if "field_images" in arrays else None,
            part(Probes, "reserve_") if "reserve_images" in arrays else None,
            tuple(json.loads(arrays["class_names"].tobytes())) if "class_names" in arrays else (),
            framing_of(arrays),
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
