"""`certmark audit-privacy`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import certmark
from certmark.cli import options
from certmark.cli.output import Report, Reporting, run
from certmark.rendering.numbers import share_with_interval

if TYPE_CHECKING:
    from certmark.attacks.membership import AuditPrivacyResult, Rate


@options.takes_model
def audit_privacy(
    model: options.OpenModel,
    context: Context,
    data: options.Data,
    substitute: Annotated[
        str | None, Option(metavar="FILE", help="The model's substitute, from `distil`.")
    ] = None,
    hardened: Annotated[
        list[str] | None, Option(metavar="FILE", help="A model from `harden`. May be repeated.")
    ] = None,
    noise: Annotated[
        str | None,
        Option(
            "--noise", metavar="NOISE", help="Also smooth the model and substitute as they are."
        ),
    ] = None,
    draws: Annotated[int, Option(metavar="N", help="Votes that a smoothed model shows.")] = 100,
    limit: Annotated[int, Option(metavar="N", help="Images to take from each split.")] = 4000,
    queries: options.Cap = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Measure how well answers reveal which images were trained on."""
    run(
        lambda: certmark.audit_privacy(
            model(),
            data,
            substitute=substitute,
            hardened=hardened or (),
            noise=noise,
            draws=draws,
            limit=limit,
            queries=queries,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        reporting=Reporting(context, report),
    )


def _rate(rate: "Rate") -> str:
    return share_with_interval(rate.value, rate.interval)


def _describe(result: "AuditPrivacyResult") -> Iterator[str]:
    heads = f"{'Success':<25}{'True positives':<23}False positives"
    yield f"{'Model':<22}{'Accuracy':<10}{'Attack':<13}{heads}"
    for model in result.models:
        for attack in model.attacks:
            rates = f"{_rate(attack.success):<25}{_rate(attack.true_positives):<23}"
            rates += _rate(attack.false_positives)
            yield f"{model.name:<22}{model.accuracy:<10.1%}{attack.signal:<13}{rates}"
    yield f"Judged on {result.images // 2:,} members and as many others, with 95% intervals."
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."
    yield "Chance is 50% success, and as many true positives as false, which were aimed at 1%."
