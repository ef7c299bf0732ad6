"""What certmark's own model file says of itself."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from certmark.errors import InputError, require_known_version
from certmark.files import KEY_ENTRY
from certmark.models.spec import Record, Spec
from certmark.noise import Noise, parse_noise
from certmark.noise.custom import stored_noise
from certmark.stats.tabulated import Tabulated

DENOISER = "denoiser"

CARD_ENTRY = "certmark"
ONNX_CARD_ENTRY = "preprocessing_and_noise"
"""An exported graph may be a customer's marked copy, so nothing in it names certmark."""
GRAPH_ENTRY = "certmark-graph"
INT8_ENTRY = "certmark-int8-graph"
SOURCE_ENTRY = "certmark-graphs-of"


@dataclass(frozen=True)
class Graphs:
    """Those that are kept beside a model's weights."""

    source: str | None
    """A hash of what they were made from. They lapse when that changes."""
    float32: bytes | None = field(repr=False)
    int8: bytes | None = field(repr=False)


class Card(Record):
    version: Literal[1, 2] = 2
    architecture: str | None
    """One of certmark's own; None if the tensors belong to a module of the user's."""
    classes: int | None
    spec: Spec
    noise: str | None = None
    """The noise that the model was trained under."""
    noise_table: Tabulated | None = None
    """The density of that noise, if it is the user's own."""
    substitute_for: str | None = None
    """The hash of the black box that the model imitates, or "unknown"."""
    denoiser_for: str | None = None
    """The same, if the model is a denoiser to go in front of that black box."""
    training_record: tuple[str, ...] = ()
    graphs: Graphs | None = Field(default=None, exclude=True)
    """The file keeps them in entries of their own."""

    def keeping(self, graphs: Graphs | None) -> "Card":
        return self.model_copy(update={"graphs": graphs})

    def trained_noise(self) -> Noise | None:
        if self.noise is None:
            return None
        if self.noise_table is None:
            return parse_noise(self.noise)
        return stored_noise(self.noise, self.noise_table)


def card_in(metadata: Mapping[str, str], path: Path) -> Card | None:
    if KEY_ENTRY in metadata:
        raise InputError(f"{path} is a watermark key, not a model")
    if (text := metadata.get(CARD_ENTRY) or metadata.get(ONNX_CARD_ENTRY)) is None:
        return None
    require_known_version(path, json.loads(text)["version"], 2)
    float32, int8 = (base64.b64decode(metadata.get(name, "")) for name in (GRAPH_ENTRY, INT8_ENTRY))
    graphs = Graphs(metadata.get(SOURCE_ENTRY), float32 or None, int8 or None)
    return Card.model_validate_json(text).keeping(graphs if float32 or int8 else None)
