"""`certmark verify`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import certmark
from certmark.cli import options
from certmark.cli.output import run
from certmark.rendering.numbers import p_value_text, score_text

if TYPE_CHECKING:
    from certmark.watermark.verify import VerifyResult


@options.takes_model
def verify(
    model: options.OpenModel,
    key: options.Key,
    alpha: options.Alpha = 1e-6,
    labels_only: Annotated[
        bool, Option("--labels-only", help="Ignore the suspect's scores.")
    ] = False,
    scheme: options.OwnScheme = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Test a suspect for a key's mark. Exit status 1: no evidence."""
    result = run(
        lambda: certmark.verify(
            model(), key, alpha=alpha, labels_only=labels_only, scheme=scheme, device=device
        ),
        _describe,
        as_json,
    )
    raise Exit(0 if result.match else 1)


def _describe(result: "VerifyResult") -> Iterator[str]:
    score = (
        f"The {result.score_name} is {score_text(result.score)}, from {result.queries:,} queries."
    )
    if result.log10_p is None:
        yield f"No verdict. {score}"
        return
    verdict = "Match" if result.match else "No evidence"
    yield f"{verdict}: p ≤ {p_value_text(result.log10_p)}, against α = {result.alpha:g}."
    yield score
    if result.match:
        yield "The suspect depends on this key's coins. That alone does not show who leaked it."
    else:
        yield "That does not prove the suspect innocent: a mark can be worn away."
