"""`certmark claim` and its steps."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

import certmark
from certmark.cli import options
from certmark.cli.output import Report, Reporting, run
from certmark.cli.passphrases import passphrase_for
from certmark.cli.verify import describe_verdict

if TYPE_CHECKING:
    from certmark.claim.disputes import DisputeResult
    from certmark.claim.judging import JudgeResult
    from certmark.claim.registering import Registered

steps = Typer(rich_markup_mode=None, help="Evidence for someone who distrusts the owner.")


ClaimFile = Annotated[Path, Argument(metavar="CLAIM", help="The claim file.")]
Identity = Annotated[Path, options.file_option("Your signing key, from `claim identity`.")]
Judge = Annotated[
    Path | None, options.file_option("The public key of the judge who gives the nonce.")
]
Beacon = Annotated[str, Option(metavar="NAME", help="quicknet, or a drand chain's info file.")]
MaybeBeacon = Annotated[
    str | None,
    Option(metavar="NAME", help="In place of a judge: quicknet, or a chain's info file."),
]
Authority = Annotated[
    Path, options.file_option("Root certificates of the timestamp authorities that you trust.")
]
Registrations = Annotated[
    int | None,
    Option(metavar="N", help="Tries the owner may have had. Default: 1e6 nonces, or 1e9 stamps."),
]
Side = Annotated[
    tuple[Path, Path, str],
    Option(metavar="CLAIM KEY MODEL", help="A party's claim, key and unmarked model's file."),
]


@steps.command()
def identity(
    out: Annotated[Path, Argument(metavar="FILE", help="The signing key to write.")],
    as_json: options.Json = False,
) -> None:
    """Make a signing key, for an owner or a judge."""
    run(
        lambda: certmark.claim.identity(out),
        lambda made: [f"Keep {made.private} secret. Hand out {made.public}: {made.public_key}"],
        as_json,
    )


@steps.command()
@options.takes_model
def commit(
    model: options.OpenModel,
    data: options.Data,
    key: options.Key,
    out: Annotated[Path, options.file_option("The claim to write. It holds no secret.")],
    identity: Identity,
    judge: Judge = None,
    beacon: MaybeBeacon = None,
    wait: Annotated[
        float, Option(metavar="MINUTES", help="Until the beacon's round. Stamp before then.")
    ] = 30,
    recipients: Annotated[int, Option(metavar="N", help="The most that there will be.")] = 0,
    labels_only: options.LabelsOnly = False,
    val_data: options.ValData = None,
    split: options.Split = None,
    coins: options.Coins = None,
    reserve: options.Reserve = None,
    encrypt: options.Encrypt = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Owner, before marking: fix a new key's probes, test and secret, and sign for them."""
    run(
        lambda: certmark.claim.commit(
            model(),
            data,
            key=key,
            out=out,
            identity=identity,
            judge=judge,
            beacon=beacon,
            wait=wait,
            recipients=recipients,
            labels_only=labels_only,
            val_data=val_data,
            split=split,
            coins=coins,
            reserve=reserve,
            passphrase=passphrase_for(key, encrypt=encrypt),
            device=device,
        ),
        _next_step,
        as_json,
    )


@steps.command()
def stamp(
    claim: ClaimFile,
    source: Annotated[
        str, Argument(metavar="URL|FILE", help="An RFC 3161 authority, or its reply to CLAIM.tsq.")
    ],
    authority: Authority,
    as_json: options.Json = False,
) -> None:
    """Owner: have the claim timestamped."""
    run(lambda: certmark.claim.stamp(claim, source, authority=authority), _next_step, as_json)


@steps.command()
def nonce(
    claim: ClaimFile,
    identity: Identity,
    out: Annotated[Path, options.file_option("The nonce to write, for the owner.")],
    as_json: options.Json = False,
) -> None:
    """Judge: sign a nonce for a claim that names you."""
    run(
        lambda: certmark.claim.nonce(claim, identity=identity, out=out),
        lambda issued: [f"Wrote {issued.out} for the owner {issued.owner}. Count it as one try."],
        as_json,
    )


@steps.command()
def complete(
    claim: ClaimFile,
    source: Annotated[
        str, Argument(metavar="FILE|URL", help="The judge's nonce; a beacon's round, or its relay.")
    ],
    key: options.Key,
    beacon: Beacon = "quicknet",
    as_json: options.Json = False,
) -> None:
    """Owner: take in the later randomness, which gives the key its coins."""
    run(
        lambda: certmark.claim.complete(
            claim, source, key=key, beacon=beacon, passphrase=passphrase_for(key)
        ),
        _next_step,
        as_json,
    )


@steps.command()
@options.takes_model
def judge(
    model: options.OpenModel,
    context: Context,
    claim: Annotated[Path, options.file_option("The owner's claim.")],
    key: options.Key,
    authority: Authority,
    judge: Judge = None,
    beacon: MaybeBeacon = None,
    owner: Annotated[
        Path | None, options.file_option("The public key that must have signed.")
    ] = None,
    registrations: Registrations = None,
    alpha: options.Alpha = 1e-6,
    decoys: options.Decoys = None,
    decoys_per_probe: options.DecoysPerProbe = 1,
    queries: options.Cap = None,
    ledger: options.KeptAnswers = None,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Judge: check a claim, and test a suspect against it. Exit status 1: not upheld."""
    result = run(
        lambda: certmark.claim.judge(
            model(),
            claim,
            key=key,
            authority=authority,
            judge=judge,
            beacon=beacon,
            owner=owner,
            registrations=registrations,
            alpha=alpha,
            decoys=decoys,
            decoys_per_probe=decoys_per_probe,
            queries=queries,
            ledger=ledger,
            passphrase=passphrase_for(key),
            device=device,
        ),
        _judgement,
        as_json,
        reporting=Reporting(context, report),
    )
    raise Exit(0 if result.upheld else 1)


@steps.command()
def dispute(
    context: Context,
    first: Side,
    second: Side,
    authority: Authority,
    judge: Judge = None,
    beacon: MaybeBeacon = None,
    registrations: Registrations = None,
    alpha: options.Alpha = 1e-6,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Judge: test each party's original for the other's mark. Exit status 1: inconclusive."""

    def job() -> "DisputeResult":
        parties = [
            certmark.claim.Party(claim, key, model, passphrase_for(key))
            for claim, key, model in (first, second)
        ]
        return certmark.claim.dispute(
            *parties,
            authority=authority,
            judge=judge,
            beacon=beacon,
            registrations=registrations,
            alpha=alpha,
            device=device,
        )

    result = run(job, _ruling, as_json, reporting=Reporting(context, report))
    raise Exit(0 if result.favours else 1)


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


def _judgement(result: "JudgeResult") -> Iterator[str]:
    yield f"{'Upheld' if result.upheld else 'Not upheld'}: {result.reason}."
    for check in result.checks:
        yield f"  {'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}"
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
