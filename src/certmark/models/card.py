"""What certmark's own model file says of itself."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from certmark.errors import InputError, require_known_version
from certmark.files import KEY_ENTRY
from certmark.models.spec import Record, Spec
from certmark.noise import Noise, parse_noise
from certmark.noise.custom import stored_noise
from certmark.stats.tabulated import Tabulated

CARD_ENTRY = "certmark"
ONNX_CARD_ENTRY = "preprocessing_and_noise"
"""An exported graph may be a customer's marked copy, so nothing in it names certmark."""
GRAPH_ENTRY = "certmark-graph"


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
    return Card.model_validate_json(text)
