"""Recognising a model's training images later, without giving them away.

A hash of each image would let anyone who has the model ask "was this picture trained on?". So the
record hashes runs of consecutive images: to match one, you must already have the whole run.
"""

from certmark.data.images import Images
from certmark.randomness import digest

RUN_LENGTH = 16
_MOST_RUNS = 4096


def _run_hash(digests: list[bytes], start: int) -> str:
    return digest(*digests[start : start + RUN_LENGTH])[:8].hex()


def training_record(images: Images) -> tuple[str, ...]:
    """Give it the images in their source's order, before any are held back."""
    stride = RUN_LENGTH * max(1, len(images) // (RUN_LENGTH * _MOST_RUNS))
    starts = range(0, len(images) - RUN_LENGTH + 1, stride)
    return tuple(_run_hash(images.digests, start) for start in starts)


def appears_in(record: tuple[str, ...], images: Images) -> bool:
    runs = set(record)
    starts = range(len(images) - RUN_LENGTH + 1) if runs else ()
    return any(_run_hash(images.digests, start) in runs for start in starts)
