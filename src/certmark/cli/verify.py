"""`certmark verify`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

import certmark
from certmark.cli import options
from certmark.cli.output import Report, Reporting, run
from certmark.cli.passphrases import passphrase_for
from certmark.errors import InputError
from certmark.rendering.numbers import p_value_text, score_text

if TYPE_CHECKING:
    from certmark.watermark.verify import VerifyResult


@options.takes_model
def verify(
    model: options.OpenModel,
    context: Context,
    key: options.Key,
    alpha: options.Alpha = 1e-6,
    labels_only: options.LabelsOnly = False,
    stop_early: Annotated[
        bool, Option("--stop-early", help="Show only as many probes as a match needs.")
    ] = False,
    reserve: Annotated[
        bool, Option("--reserve", help="Use the probes that were kept back, and only those.")
    ] = False,
    decoys: options.Decoys = None,
    decoys_per_probe: options.DecoysPerProbe = 1,
    mapping: Annotated[
        str | None,
        Option(metavar="2,0,-,1", help="Your class for each of the suspect's. Default: found."),
    ] = None,
    queries: options.Cap = None,
    ledger: options.KeptAnswers = None,
    scheme: options.OwnScheme = None,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Test a suspect for a key's mark, and trace whose copy it is. Exit status 1: no evidence."""
    result = run(
        lambda: certmark.verify(
            model(),
            key,
            alpha=alpha,
            labels_only=labels_only,
            stop_early=stop_early,
            reserve=reserve,
            decoys=decoys,
            decoys_per_probe=decoys_per_probe,
            mapping=None if mapping is None else _classes(mapping),
            queries=queries,
            ledger=ledger,
            passphrase=passphrase_for(key),
            scheme=scheme,
            device=device,
        ),
        describe_verdict,
        as_json,
        reporting=Reporting(context, report),
    )
    raise Exit(0 if result.match else 1)


def _classes(text: str) -> list[int | None]:
    try:
        return [None if each.strip() == "-" else int(each) for each in text.strip("[] ").split(",")]
    except ValueError:
        raise InputError(f"--mapping takes class numbers, or - for none, not {text!r}") from None


def describe_verdict(result: "VerifyResult") -> Iterator[str]:
    score = (
        f"The {result.score_name} is {score_text(result.score)}, from {result.queries:,} queries."
    )
    if result.log10_p is None:
        yield f"No verdict. {score}"
        return
    verdict = "Match" if result.match else "No evidence"
    yield f"{verdict}: p ≤ {p_value_text(result.log10_p)}, against α = {result.alpha:g}."
    yield score
    if not result.match:
        yield "That does not prove the suspect innocent: a mark can be worn away."
        return
    if result.mapping is not None and result.mapping_by == "procedure":
        yield "Its classes are not in the marked model's order; --json gives the mapping found."
    if result.recipients:
        yield f"It derives from the copy made for: {'; '.join(result.recipients)}."
        yield "That does not show how the copy got out: the owner had it too."
    else:
        yield "The suspect depends on this key's coins. That alone does not show who leaked it."
