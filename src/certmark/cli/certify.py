"""`certmark certify`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from certmark.cli.commands import command
from certmark.rendering.numbers import radius_text, share_text
from certmark.settings.smoothing import CertifySettings

if TYPE_CHECKING:
    from certmark.smoothing.certify import CertifyResult


@command(CertifySettings, report=True)
def certify(result: "CertifyResult") -> Iterator[str]:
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
