"""`certmark claim` and its steps."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Typer

import certmark
from certmark.cli.commands import command
from certmark.cli.passphrases import passphrase_for
from certmark.cli.verify import about_exhibit, describe_verdict
from certmark.settings import claims

if TYPE_CHECKING:
    from certmark.claim.chain import Check
    from certmark.claim.disputes import DisputeResult
    from certmark.claim.judging import JudgeResult
    from certmark.claim.registering import Registered
    from certmark.claim.signing import Identity, Issued

steps = Typer(rich_markup_mode=None, help="Evidence for someone who distrusts the owner.")


def _identity(made: "Identity") -> Iterator[str]:
    yield f"Keep {made.private} secret. Hand out {made.public}: {made.public_key}"


def _nonce(issued: "Issued") -> Iterator[str]:
    yield f"Wrote {issued.out} for the owner {issued.owner}. Count it as one try."


def _next_step(state: "Registered") -> Iterator[str]:
    yield f"Claim {state.id[:16]} is in {state.claim}."
    if state.original and state.request:
        yield f"Keep {state.original} private, for any dispute."
    if state.complete:
        yield "The key has its coins. Next: `certmark mark`, with the same model, data and key."
    elif state.request:
        by = f" at least a minute before {state.round_due}" if state.round_due else ""
        yield f"Next{by}: `claim stamp`, with an authority's URL or its reply to {state.request}."
    elif state.round:
        yield f"Stamped {state.stamped}. Next: `claim complete`, with round {state.round}."
    else:
        yield f"Stamped {state.stamped}. Next: the judge's `claim nonce`, then `claim complete`."


def describe_checks(checks: "Iterable[Check]") -> Iterator[str]:
    for check in checks:
        yield f"  {'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}"


def _judgement(result: "JudgeResult") -> Iterator[str]:
    yield f"{'Upheld' if result.upheld else 'Not upheld'}: {result.reason}."
    yield from describe_checks(result.checks)
    if result.verdict is not None:
        yield f"Stamped {result.stamped}. p allows for {result.registrations:,} registrations."
        yield from describe_verdict(result.verdict)
        yield from (f"Note: {note}." for note in result.verdict.notes)


def _ruling(result: "DisputeResult") -> Iterator[str]:
    outcome = f"For the {result.favours} party" if result.favours else "Inconclusive"
    yield f"{outcome}: {result.reason}."
    for name, each in ("first", result.first), ("second", result.second):
        yield f"\nThe {name} party's claim, against the other's original:"
        yield from _judgement(each)


def _dispute(first: Any, second: Any, **given: Any) -> "DisputeResult":
    one, other = (
        certmark.claim.Party(claim, key, model, passphrase_for(Path(key)))
        for claim, key, model in (first, second)
    )
    return certmark.claim.dispute(one, other, **given)


for _name, _step in {
    "identity": command(claims.IdentitySettings, call="claim.identity")(_identity),
    "commit": command(claims.CommitCommand, call="claim.commit")(_next_step),
    "stamp": command(claims.StampSettings, call="claim.stamp")(_next_step),
    "nonce": command(claims.NonceSettings, call="claim.nonce")(_nonce),
    "complete": command(claims.CompleteSettings, call="claim.complete")(_next_step),
    "judge": command(
        claims.JudgeSettings,
        call="claim.judge",
        report=True,
        succeeded=lambda r: r.upheld,
        ending=about_exhibit,
        opens_model=True,
    )(_judgement),
    "dispute": command(
        claims.DisputeSettings, call=_dispute, report=True, succeeded=lambda r: r.favours
    )(_ruling),
}.items():
    steps.command(_name)(_step)
