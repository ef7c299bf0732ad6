"""`certmark attack`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import certmark
from certmark.cli import options
from certmark.cli.output import Report, Reporting, run
from certmark.cli.passphrases import passphrase_for
from certmark.rendering.numbers import p_value_text, score_text

if TYPE_CHECKING:
    from certmark.attacks.attack import AttackResult
    from certmark.attacks.results import Outcome

_FATES = {
    "survived": "survived",
    "lost": "LOST",
    "lost at a cost": "lost, at over 5 points",
    "not judged": "",
}


@options.takes_model
def attack(
    model: options.OpenModel,
    context: Context,
    key: options.Key,
    data: options.Data,
    attacks: Annotated[
        str | None, Option(metavar="A,B", help="Default: all. A wrong name lists them.")
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", help="Finished attacks. A run resumes from it.")
    ] = Path("attacks.json"),
    images: Annotated[
        Path | None,
        Option(metavar="DATA", help="The thief's images, which the model was never trained on."),
    ] = None,
    outside: Annotated[
        Path | None,
        Option(metavar="DATA", help="Images of another kind, for knockoff and transfer."),
    ] = None,
    innocent: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="An unmarked model to test too. May be repeated."),
    ] = None,
    arch: Annotated[
        str | None, Option(metavar="NAME", help="The other architecture to extract into.")
    ] = None,
    epochs: Annotated[int, Option(metavar="N", help="Passes in an extraction.")] = 20,
    alpha: options.Alpha = 1e-6,
    use_scores: Annotated[
        bool, Option("--use-scores", help="Verify from scores too, not from labels alone.")
    ] = False,
    scheme: options.OwnScheme = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Attack your own marked model, to see what the mark survives."""
    run(
        lambda: certmark.attack(
            model(),
            key,
            data,
            attacks=None if attacks is None else attacks.split(","),
            out=out,
            images=images,
            outside=outside,
            innocent=innocent or (),
            arch=arch,
            epochs=epochs,
            alpha=alpha,
            use_scores=use_scores,
            scheme=scheme,
            passphrase=passphrase_for(key),
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        reporting=Reporting(context, report),
    )


def _describe(result: "AttackResult") -> Iterator[str]:
    yield f"{'Attack':<21}{'Accuracy':<10}{'p':<10}{'Score':<8}{'Seconds':<9}Result"
    for row in result.attacks:
        yield _line(row, row.note or _FATES[row.fate(result.accuracy)])
    for row in result.innocent:
        yield _line(row, "innocent, and MATCHES" if row.match else "innocent")
    yield f"The score is the {result.score_name}. Accuracies are of {result.images:,} images."


def _line(row: "Outcome", verdict: str) -> str:
    share = "" if row.accuracy is None else f"{row.accuracy:.1%}"
    p_value = "" if row.log10_p is None else p_value_text(row.log10_p)
    figures = f"{share:<10}{p_value:<10}{score_text(row.score):<8}{row.seconds:<9.0f}"
    return f"{row.name:<20} {figures}{verdict}".rstrip()
