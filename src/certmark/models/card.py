"""What certmark's own model file says of itself."""

from typing import Literal

from certmark.models.spec import Record, Spec

CARD_ENTRY = "certmark"
GRAPH_ENTRY = "certmark-graph"


class Card(Record):
    version: Literal[1] = 1
    architecture: str | None
    """One of certmark's own; None if the tensors belong to a module of the user's."""
    classes: int | None
    spec: Spec
    noise: str | None = None
    """The noise that the model was trained under."""
    substitute_for: str | None = None
    """The hash of the black box that the model imitates, or "unknown"."""
    training_record: tuple[str, ...] = ()
