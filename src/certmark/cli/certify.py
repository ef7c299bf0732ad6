"""`certmark certify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

import certmark
from certmark.cli import options
from certmark.cli.output import Report, Reporting, run
from certmark.rendering.numbers import radius_text, share_text

if TYPE_CHECKING:
    from certmark.smoothing.certify import CertifyResult


@options.takes_model
def certify(
    model: options.OpenModel,
    context: Context,
    data: options.Data,
    out: Annotated[
        Path, Option(metavar="FILE", help="A .jsonl row for each image. A run resumes from it.")
    ],
    noise: options.MaybeNoise = None,
    norm: options.Norm = 2,
    radii: Annotated[
        str | None,
        Option(metavar="R,R", help="Stop once these radii are settled: 0.25,0.5 or 2/255."),
    ] = None,
    draws: options.Draws = 100_000,
    alpha: options.Alpha = 0.001,
    limit: options.Limit = None,
    split: options.Split = None,
    queries: options.Budget = None,
    zeta: options.Zeta = 1,
    iota: options.Iota = 0,
    precision: options.Precision = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    report: Report = None,
    as_json: options.Json = False,
) -> None:
    """Prove a radius within which each answer holds."""
    run(
        lambda: certmark.certify(
            model(),
            data,
            out=out,
            noise=noise,
            norm=norm,
            radii=options.numbers("--radii", radii),
            draws=draws,
            alpha=alpha,
            limit=limit,
            split=split,
            queries=queries,
            zeta=zeta,
            iota=iota,
            precision=precision,
            seed=seed,
            device=device,
        ),
        _describe,
        as_json,
        reporting=Reporting(context, report, data),
        shared=True,
    )


def _describe(result: "CertifyResult") -> Iterator[str]:
    about, labelled = result.classifier, result.clean_accuracy is not None
    yield f"{f'L{result.norm} radius':<13}certified {'accuracy' if labelled else '(no labels)'}"
    for row in result.certified_accuracy:
        share = row.certified if row.accuracy is None else row.accuracy
        yield f"{radius_text(row.radius):<13}{share_text(share)}"
    yield f"{result.images:,} images, {result.abstained:,} abstentions, {result.draws:,} draws."
    if result.queries is not None:
        yield f"Sent {result.queries:,} queries."
    risk = f"is wrong with probability at most {result.alpha:g}" if result.alpha else "is exact"
    yield f"Each row of {result.out} {risk}. Bound: {', '.join(result.bounds) or 'none used'}."
    which = f"SHA-256 {about.sha256}" if about.sha256 else about.name
    yield f"Classifier: {about.noise}, {about.runtime}, {about.precision}, {which}."
