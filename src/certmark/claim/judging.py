"""`claim judge`: check the chain, derive the coins again, and query the suspect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from certmark.claim.chain import Chain, Check, Trust, follow
from certmark.claim.record import Claim
from certmark.claim.signing import read_public
from certmark.claim.thresholds import SOURCES, fewest_coins, needed_log10_p
from certmark.errors import InputError
from certmark.progress import log
from certmark.settings import job
from certmark.settings.claims import JudgeSettings
from certmark.settings.watermark import Querying
from certmark.watermark.evidence import count_statistics
from certmark.watermark.key_file import open_key
from certmark.watermark.learnt import Learnt
from certmark.watermark.parts import Parts
from certmark.watermark.planning import plan_of
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes.unlearning import Unlearning, kinds_of, reserved_coins, usual_coins
from certmark.watermark.suspect import Suspect
from certmark.watermark.verify import (
    VerifyResult,
    examiner_of,
    keeping_answers,
    open_suspect,
    verdict,
)

_FILE_NOTE = (
    "the owner could add marked weights to any file without changing its answers; make sure that "
    "the suspect's file came from the accused, and not through the owner"
)
_SUPPLIED_NOTE = (
    "the owner has known the coins since the claim was completed, and could plant them in any "
    "images or labels that they supplied, chose or cleaned after that; ask whether such data "
    "reached the suspect's training, for an honest model would then match too"
)
_CHOSEN_NOTE = (
    "p holds only if any decoys and --images did not come from the owner, who knows the coins"
)


@dataclass(frozen=True)
class JudgeResult:
    upheld: bool
    reason: str
    checks: tuple[Check, ...]
    """The checks of the claim, as far as the first one that failed."""
    claim_id: str
    owner: str
    """A public key. Whose it is, you must learn elsewhere."""
    stamped: str | None
    registrations: int
    """How many claims the owner is assumed to have made. The p-value is multiplied by twice this,
    since there are two sources of randomness."""
    verdict: VerifyResult | None
    """The test of the suspect. None if a check failed, since the suspect is then not queried."""
    exhibit: Path | None = None
    """The exhibit that was written. None if a check failed."""


@job(JudgeSettings)
def judge(settings: JudgeSettings) -> JudgeResult:
    """Check a claim's signatures, timestamp and randomness, and then test a suspect against it.

    An innocent suspect is accused with probability at most `alpha`, even if the owner cheats, as
    long as they made no more claims than `registrations`. Only the `authority`, `judge` and
    `beacon` that you name are trusted. The owner must have no say in how the suspect is queried.
    """
    examiner, (held, chain) = examiner_of(settings), checked_claim(settings)
    if chain.key is None:
        if examiner:
            log.warning("No exhibit is written, since the suspect is not tested.")
        return conclude(held, chain, None)
    suspect = open_suspect(settings, held.terms.labels_only, key=chain.key, recorded=bool(examiner))
    suspect.adapts, plans = True, judges_plans(settings, held, chain, suspect)
    with keeping_answers(suspect, chain.key, settings, "judge"):
        result = conclude(held, chain, committed_test(held, chain, suspect, settings.alpha, plans))
        if examiner is None:
            return result
        written = examiner.write(result, chain.key, suspect, plans, claim=held)
        return replace(result, exhibit=written)


def checked_claim(settings: JudgeSettings) -> tuple[Claim, Chain]:
    held, trust = Claim.read(Path(settings.claim)), Trust.of(settings)
    signer = None if settings.owner is None else read_public(settings.owner)
    return held, follow(held, open_key(settings.key, settings.passphrase), trust, signer)


def judges_plans(settings: Querying, claim: Claim, chain: Chain, suspect: Suspect) -> list[Plan]:
    assert chain.key is not None
    if lack := lack_of_coins(claim, chain, suspect, settings.alpha):
        raise InputError(f"no suspect could be accused: {lack}")
    plan = plan_of(settings, chain.key, suspect, "judge")
    return committed_plans(claim, chain, suspect, settings.alpha, plan)


def lack_of_coins(claim: Claim, chain: Chain, suspect: Suspect, alpha: float) -> str | None:
    """With too few, the probes would be shown for nothing, and a copy be called no evidence."""
    assert chain.key is not None
    arrays = chain.key.arrays
    kinds = kinds_of(arrays, suspect.may_see_private)
    if suspect.reads_weights or not kinds:  # weights have coins enough for any α
        return None
    coins = max(usual_coins(arrays, each) for each in kinds)
    broad = "private" in kinds and Parts.of(arrays).broad is not None
    offsets = Learnt.of(arrays) if "learnt" in kinds else None
    mixed = broad or bool(offsets and offsets.of_classes)
    if coins >= (fewest := _fewest_coins(claim, chain, alpha, len(kinds), mixed=mixed)):
        return None
    return f"this --alpha and --registrations need {fewest} coins, and the mark has {coins}"


def _fewest_coins(claim: Claim, chain: Chain, alpha: float, tests: int, *, mixed: bool) -> int:
    needed = needed_log10_p(alpha, claim.terms.slots, chain.registrations, tests)
    return fewest_coins(needed, count_statistics(scores=not claim.terms.labels_only, mixed=mixed))


def committed_plans(
    claim: Claim, chain: Chain, suspect: Suspect, alpha: float, plan: Plan
) -> list[Plan]:
    """The reserve goes first, before an endpoint can recognise a probe that it has seen."""
    assert chain.key is not None
    arrays, method = chain.key.arrays, Unlearning()
    if not suspect.can_be_asked(arrays):
        return []
    kinds, plans = kinds_of(arrays, suspect.may_see_private), []
    fewest = partial(_fewest_coins, claim, chain, alpha, mixed=False)
    if any(reserved_coins(arrays, each) >= fewest(len(kinds) + 1) for each in kinds):
        plans = method.plans(arrays, suspect, replace(plan, reserve=True, probes=None))
    left = None if plan.probes is None else plan.probes - sum(each.probes or 0 for each in plans)
    rest = replace(plan, probes=left, fewest_coins=fewest(max(1, len(kinds) + len(plans))))
    return plans + method.plans(arrays, suspect, rest)


def committed_test(
    claim: Claim, chain: Chain, suspect: Suspect, alpha: float, plans: Sequence[Plan]
) -> VerifyResult:
    assert chain.key is not None
    slots, tries = range(claim.terms.slots), SOURCES * chain.registrations
    found = verdict(Unlearning(), chain.key, suspect, plans, slots, alpha, tries)
    chosen = found.decoys or any(each.images is not None for each in plans)
    warnings = _SUPPLIED_NOTE, *[_CHOSEN_NOTE] * bool(chosen), *[_FILE_NOTE] * suspect.reads_weights
    return replace(found, notes=found.notes + warnings * found.match)


def conclude(claim: Claim, chain: Chain, verdict: VerifyResult | None) -> JudgeResult:
    if verdict is None:
        reason = chain.checks[-1].detail
    elif verdict.match:
        reason = "the suspect depends on coins that the owner could not choose"
    else:
        reason = "the suspect shows no evidence of the claim's coins"
    return JudgeResult(
        upheld=verdict is not None and verdict.match,
        reason=reason,
        checks=chain.checks,
        claim_id=claim.id.hex(),
        owner=claim.terms.owner,
        stamped=chain.stamped,
        registrations=chain.registrations,
        verdict=verdict,
    )
