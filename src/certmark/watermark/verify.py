"""`verify`: does a suspect depend on a key's coins?"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.images import Images
from certmark.errors import require_error_rate
from certmark.files import PathLike
from certmark.models.accuracy import accuracy, near_chance
from certmark.models.answers import Answers
from certmark.models.loading import ModelLike, as_classifier
from certmark.watermark.evidence import log10_p, weigh
from certmark.watermark.key import Key

SEEDED_NOTE = "this key's secret came from --seed, so anyone who uses that seed can have its coins"


@dataclass(frozen=True)
class VerifyResult:
    match: bool
    log10_p: float
    """Rounded up. A suspect that is independent of the coins reaches p with chance at most p."""
    alpha: float
    queries: int
    recipient: str | None
    coins: int
    agreement: float
    """The share of the probes that the suspect labels as their coins say."""
    used_scores: bool
    suspect_sha256: str | None
    notes: tuple[str, ...]


def verify(
    model: ModelLike,
    key: PathLike | Key,
    *,
    alpha: float = 1e-6,
    labels_only: bool = False,
    device: str = "auto",
) -> VerifyResult:
    """Test a suspect for the mark. An independent model matches with probability at most `alpha`.

    A match shows that the suspect depends on the key's coins, not who made or leaked it.
    """
    require_error_rate(alpha)
    key = key if isinstance(key, Key) else Key.load(Path(key))
    probes, count = key.probes, len(key.probes.own)
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    suspect = replace(as_classifier(model, device), accept_multi_label=True, resize=True)
    images = Images.of(np.concatenate([probes.images, probes.controls]))
    images = replace(images, source=Path("the key"))
    answers = Answers.join(suspect.stream(suspect.open_data(images).load(None, ["all"])))

    on_probes = answers[:count]
    statistics = weigh(on_probes, probes, labels_only=labels_only)
    heads = key.heads()
    evidence = log10_p(statistics, heads)
    match = evidence <= math.log10(alpha)

    notes = []
    if not match and (
        complaint := near_chance(answers.labels[count:], probes.control_labels, suspect.classes)
    ):
        notes.append(
            f"the preprocessing or the class order may be wrong: on easy images {complaint}"
        )
    if key.seeded:
        notes.append(SEEDED_NOTE)
    return VerifyResult(
        match=match,
        log10_p=evidence,
        alpha=alpha,
        queries=suspect.queries,
        recipient=None,
        coins=count,
        agreement=accuracy(on_probes.labels, np.where(heads, probes.rival, probes.own)),
        used_scores=len(statistics) > 1,
        suspect_sha256=suspect.backend.sha256,
        notes=tuple(notes),
    )
