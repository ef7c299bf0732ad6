"""`claim dispute`: two sound claims on one model, since a thief can honestly mark it again.

The true original is older than both sets of coins. The thief's "original" carries the owner's.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from certmark.claim.chain import Chain, Check, Trust, follow
from certmark.claim.judging import (
    JudgeResult,
    committed_plans,
    committed_test,
    conclude,
    lack_of_coins,
)
from certmark.claim.record import Claim
from certmark.errors import CertmarkError, InputError
from certmark.files import PathLike
from certmark.models.classifier import Classifier
from certmark.models.loading import ModelLike, as_classifier
from certmark.models.user_code import names_code
from certmark.settings import job
from certmark.settings.claims import DisputeSettings
from certmark.settings.watermark import Querying
from certmark.urls import is_url
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.scheme import Plan
from certmark.watermark.verify import open_suspect

_NAMES = "first", "second"


@dataclass(frozen=True)
class Party:
    """One side of a dispute: its `claim` file, its `key` and any `passphrase` for that, and its
    unmarked model.
    """

    claim: PathLike
    key: PathLike | Key
    original: ModelLike
    """The unmarked model that the claim committed to: the path of the party's file, or a module
    that you built. Of a module or a loaded model only the tensors are checked, so never load it
    from the party's code or configuration."""
    passphrase: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class DisputeResult:
    favours: Literal["first", "second"] | None
    reason: str
    first: JudgeResult
    """The first party's claim, held against the second's original."""
    second: JudgeResult


@dataclass(frozen=True)
class _Side:
    claim: Claim
    chain: Chain
    original: Classifier


@job(DisputeSettings)
def dispute(settings: DisputeSettings) -> DisputeResult:
    """Test each party's unmarked model for the other's watermark, to learn which came later.

    The outcome is inconclusive if both tests match, or if neither does.
    """
    trust, device, alpha = Trust.of(settings), settings.device, settings.alpha
    sides = _side(settings.first, trust, device), _side(settings.second, trust, device)
    broken = [
        f"the {name} claim is unsound: {side.chain.checks[-1].detail}"
        for name, side in zip(_NAMES, sides, strict=True)
        if side.chain.key is None
    ]
    favours: Literal["first", "second"] | None
    results, small = [], []
    for name, side, other in zip(_NAMES, sides, sides[::-1], strict=True):
        asking = Querying(other.original, device=device)
        suspect = open_suspect(asking, side.claim.terms.labels_only, key=side.chain.key)
        test, verdict = (side.claim, side.chain, suspect, alpha / 2), None
        lack = None
        if not broken:
            try:
                verdict = committed_test(*test, committed_plans(*test, Plan()))
                lack = lack_of_coins(*test)
            except CertmarkError as error:  # or a thief could block a ruling with a broken key
                lack = str(error)
        if lack:
            small.append(f"the {name} claim could not be upheld: {lack}")
        result = conclude(side.claim, side.chain, verdict)
        if verdict is None and side.chain.key is not None:
            result = replace(result, reason=f"not tested: {broken[0] if broken else lack}")
        results.append(result)
    match results[0].upheld, results[1].upheld:
        case True, False:
            favours, reason = "first", "the second original depends on the first's coins"
        case False, True:
            favours, reason = "second", "the first original depends on the second's coins"
        case True, True:
            favours, reason = None, "each original depends on the other's coins"
        case _:  # A small mark is not refused, since a thief could then block a ruling with one.
            favours, reason = None, "; ".join(broken + small)
    return DisputeResult(favours, reason or "neither original shows the other's mark", *results)


def _side(party: Party, trust: Trust, device: str) -> _Side:
    from certmark.training.trainable import has_weights
    from certmark.watermark.preparing import weights_sha256

    claim = Claim.read(Path(party.claim))
    chain = follow(claim, open_key(party.key, party.passphrase), trust)
    from_party = isinstance(party.original, str | os.PathLike)
    if from_party and (is_url(str(party.original)) or names_code(str(party.original))):
        raise InputError(
            "an original cannot be a URL, which would be shown the other side's probes, or a "
            "party's code; give the model's file, or the CLAIM.original.onnx of `claim commit`"
        )
    original = replace(as_classifier(party.original, device), spec=claim.terms.preprocessing)
    if chain.key is not None:
        # Tensors do not fix what is computed with them: a party could edit a configuration.
        built_in = bool(original.card and original.card.architecture)
        if has_weights(original) and (
            not from_party or (built_in and not claim.terms.graph_sha256)
        ):
            same = weights_sha256(original, "a dispute") == claim.terms.model_sha256
        else:
            same = original.runtime.sha256 == (claim.terms.graph_sha256 or "none")
        check = Check(
            "original", same, f"the original is {'not ' * (not same)}the one committed to"
        )
        chain = replace(chain, checks=(*chain.checks, check), key=chain.key if same else None)
    return _Side(claim, chain, original)
