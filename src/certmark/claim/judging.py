"""`claim judge`: check the chain, derive the coins again, and query the suspect."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from certmark.claim.chain import Chain, Check, Trust, follow
from certmark.claim.record import Claim
from certmark.claim.signing import read_public
from certmark.claim.thresholds import SOURCES, fewest_coins, needed_log10_p
from certmark.data.loading import DataLike
from certmark.errors import InputError, require_error_rate
from certmark.files import PathLike
from certmark.models.loading import ModelLike
from certmark.watermark.evidence import count_statistics
from certmark.watermark.field import Field
from certmark.watermark.key import Key
from certmark.watermark.key_file import open_key
from certmark.watermark.probes import RESERVE
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import trace
from certmark.watermark.verify import (
    VerifyResult,
    add_decoys,
    describe,
    keeping_answers,
    open_suspect,
    probes_within,
)


@dataclass(frozen=True)
class JudgeResult:
    upheld: bool
    reason: str
    checks: tuple[Check, ...]
    """The chain, as far as its first broken link."""
    claim_id: str
    owner: str
    """A public key. Whose it is, you must learn elsewhere."""
    stamped: str | None
    registrations: int
    """Allowed with each of the two sources of randomness. The p-value is multiplied by both."""
    verdict: VerifyResult | None
    """None if the chain is broken: the suspect is then not queried."""


def judge(
    model: ModelLike,
    claim: PathLike,
    *,
    key: PathLike | Key,
    authority: PathLike,
    judge: PathLike | None = None,
    beacon: PathLike | None = None,
    owner: PathLike | None = None,
    registrations: int | None = None,
    alpha: float = 1e-6,
    decoys: DataLike | None = None,
    decoys_per_probe: int = 1,
    queries: int | None = None,
    ledger: PathLike | None = None,
    passphrase: str | None = None,
    device: str = "auto",
) -> JudgeResult:
    """Test a suspect against a claim. However its owner cheats within so many `registrations`, a
    suspect that is independent of the coins is accused with probability at most `alpha`.

    You trust the timestamp authorities whose root certificates are in `authority`, and the `judge`
    or `beacon` that you name. How the suspect is queried must not be the owner's choice.
    """
    require_error_rate(alpha)
    held, trust = Claim.read(Path(claim)), Trust.of(authority, judge, beacon, registrations)
    signer = None if owner is None else read_public(owner)
    chain = follow(held, open_key(key, passphrase), trust, signer)
    if chain.key is None:
        return conclude(held, chain, None)
    if lack := lack_of_coins(held, chain, alpha):
        raise InputError(f"no suspect could be accused: {lack}")
    suspect = open_suspect(model, device, held.terms.labels_only, queries)
    add_decoys(suspect, chain.key, decoys, decoys_per_probe)
    with keeping_answers(suspect, chain.key, ledger, "judge"):
        verdict = committed_test(held, chain, suspect, alpha, probes_within(queries, suspect))
    return conclude(held, chain, verdict)


def lack_of_coins(claim: Claim, chain: Chain, alpha: float) -> str | None:
    """With too few, the probes would be shown for nothing, and a copy be called no evidence."""
    assert chain.key is not None
    field = Field.among(chain.key.arrays)
    coins = len(chain.key.arrays["own"]) + (field.coins if field else 0)
    fewest = _fewest_coins(claim, chain, alpha, tests=1, broad=field is not None)
    if coins >= fewest:
        return None
    return f"this --alpha and --registrations need {fewest} coins, and the mark has {coins}"


def _fewest_coins(claim: Claim, chain: Chain, alpha: float, tests: int, *, broad: bool) -> int:
    needed = needed_log10_p(alpha, claim.terms.slots, chain.registrations, tests)
    return fewest_coins(needed, count_statistics(scores=not claim.terms.labels_only, broad=broad))


def committed_test(
    claim: Claim, chain: Chain, suspect: Suspect, alpha: float, probes: int | None = None
) -> VerifyResult:
    """The reserve goes first, before an endpoint can recognise a probe that it has seen."""
    key, method = chain.key, Unlearning()
    assert key is not None
    fewest = partial(_fewest_coins, claim, chain, alpha, broad=False)
    coins, controls = (len(key.arrays.get(RESERVE + name, ())) for name in ("images", "controls"))
    reserved = coins + controls if coins >= fewest(2) else 0
    others = None if probes is None else probes - reserved
    plans = [Plan(reserve=True)] * bool(reserved)
    plans.append(Plan(probes=others, fewest_coins=fewest(len(plans) + 1)))
    tries = SOURCES * chain.registrations
    found = trace(method, key, suspect, plans, range(claim.terms.slots), alpha, tries)
    return describe(found, method, key, suspect, alpha)


def conclude(claim: Claim, chain: Chain, verdict: VerifyResult | None) -> JudgeResult:
    if verdict is None:
        reason = chain.checks[-1].detail
    elif verdict.match:
        reason = "the suspect depends on coins that the owner could not choose"
    else:
        reason = "the suspect's answers are no evidence of the claim's coins"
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
