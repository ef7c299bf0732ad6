"""`verify`: does a suspect depend on a key's coins?"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.errors import require_error_rate
from certmark.files import PathLike
from certmark.models.loading import ModelLike, as_classifier
from certmark.watermark.evidence import log10_p
from certmark.watermark.key import Key
from certmark.watermark.scheme import Scheme, Suspect
from certmark.watermark.schemes import scheme_of_key

SEEDED_NOTE = "this key's secret came from --seed, so anyone who uses that seed can have its coins"
UNPROVED_NOTE = "this scheme has no proved error rate: innocent models can score highly too"


@dataclass(frozen=True)
class VerifyResult:
    match: bool
    log10_p: float | None
    """Rounded up. A suspect that is independent of the coins reaches p with chance at most p.
    None for a scheme with no proved error rate, which never matches."""
    alpha: float
    queries: int
    recipient: str | None
    scheme: str
    coins: int
    score: float | None
    score_name: str
    used_scores: bool
    suspect_sha256: str | None
    notes: tuple[str, ...]


def verify(
    model: ModelLike,
    key: PathLike | Key,
    *,
    alpha: float = 1e-6,
    labels_only: bool = False,
    scheme: str | Scheme | None = None,
    device: str = "auto",
) -> VerifyResult:
    """Test a suspect for the mark. An independent model matches with probability at most `alpha`.

    A match shows that the suspect depends on the key's coins, not who made or leaked it. `scheme`
    is needed only for a key made by a scheme of your own.
    """
    require_error_rate(alpha)
    key = key if isinstance(key, Key) else Key.load(Path(key))
    method = scheme_of_key(key.scheme, scheme)
    # A thief must not escape a verdict by dressing up the scores, or by changing the image size.
    suspect = replace(as_classifier(model, device), accept_multi_label=True, resize=True)
    finding = method.examine(key.arrays, Suspect(suspect, labels_only))

    heads = key.heads(max(map(np.size, finding.statistics), default=0))
    evidence = log10_p(finding.statistics, heads) if finding.statistics else None
    match, score = evidence is not None and evidence <= math.log10(alpha), finding.score
    if finding.guesses is not None:
        score = float(np.mean(finding.guesses == np.where(heads[: len(finding.guesses)], 1, -1)))
    notes = [] if match else list(finding.excuses)
    if evidence is None or key.seeded:
        notes.append(UNPROVED_NOTE if evidence is None else SEEDED_NOTE)
    return VerifyResult(
        match=match,
        log10_p=evidence,
        alpha=alpha,
        queries=suspect.queries,
        recipient=None,
        scheme=key.scheme,
        coins=len(heads),
        score=score,
        score_name=method.score_name,
        used_scores=finding.used_scores,
        suspect_sha256=suspect.backend.sha256,
        notes=tuple(notes),
    )
