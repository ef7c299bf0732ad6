"""A run of `certify` in words and small tables, for the terminal, a notebook and the report."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from certmark.rendering.numbers import counted, radius_text, share_in_interval, share_text
from certmark.smoothing.accuracies import Accuracies, AtRadius, OfClass, leading, weakest_first
from certmark.smoothing.adversary import AfterAttack, about_broken
from certmark.smoothing.gate import Requirement
from certmark.smoothing.result import CertifyResult

Grid = list[tuple[str, ...]]
"""The heads, and then the rows."""


def point_text(point: AtRadius | AfterAttack) -> str:
    return share_in_interval(point.share, (point.low, point.high))


def radius_grid(norm: str, columns: Sequence[Sequence[AtRadius] | Sequence[AfterAttack]]) -> Grid:
    """The certified accuracy, and then any under attack."""
    labelled = columns[0][0].accuracy is not None
    heads = "certified accuracy" if labelled else "certified (no labels)", "under attack"
    rows = ((radius_text(at[0].radius), *map(point_text, at)) for at in zip(*columns, strict=True))
    return [(f"L{norm} radius", *heads[: len(columns)]), *rows]


def aligned(grid: Grid) -> Iterator[str]:
    widths = [max(map(len, column)) + 4 for column in zip(*grid, strict=True)]
    return ("".join(map(str.ljust, row, widths)).rstrip() for row in grid)


def base_and_smoothed(figures: Accuracies) -> dict[str, str]:
    """Those that are known."""
    both = {
        "Base": (figures.clean_accuracy, figures.clean_interval),
        "Smoothed": (figures.smoothed_accuracy, figures.smoothed_interval),
    }
    return {
        name: share_in_interval(share, interval)
        for name, (share, interval) in both.items()
        if share is not None and interval
    }


def class_text(figures: OfClass) -> str:
    return figures.name or f"Class {figures.label}"


def requirement_text(each: Requirement, images: int) -> str:
    return (
        f"the certified accuracy at radius {radius_text(each.radius)} must be at least "
        f"{100 * each.share:g}%, and {counted(images, 'image')} show {share_text(each.low)} or more"
    )


def result_grid(result: CertifyResult) -> Grid:
    attacked = [result.attacked_accuracy] if result.attacked_accuracy else []
    return radius_grid(result.norm, [result.certified_accuracy, *attacked])


def findings(result: CertifyResult) -> Iterator[str]:
    if known := base_and_smoothed(result):
        yield f"Base accuracy {known['Base']}, and smoothed {known['Smoothed']}."
        model = "substitute" if result.classifier.substitute_for else "model"
        yield f"Base is the {model} without noise, and smoothed is its vote under noise."
    counts = {"image": result.images, "abstention": result.abstained, "draw": result.draws}
    yield f"{', '.join(counted(number, noun) for noun, number in counts.items())}."
    yield "In brackets are 95% intervals, for other images from the same source."
    if len(result.per_class) > 1:
        weakest = weakest_first(result.per_class)[: len(result.weakest_classes)]
        named = (f"{class_text(each)} {point_text(leading(each))}" for each in weakest)
        yield f"Weakest at radius {radius_text(leading(result).radius)}: {', '.join(named)}."
    if attack := result.attack:
        yield f"The attack, by {attack.method}, flipped {counted(len(attack.flips), 'answer')}."
        yield about_broken(attack.broken) if attack.broken else "It broke no certificate."
    for each in result.requirements:
        yield f"{'Met' if each.met else 'NOT MET'}: {requirement_text(each, result.images)}."
    if result.uncounted:
        yield f"The run stopped there, and left out {counted(result.uncounted, 'image')}."


def as_html(result: CertifyResult) -> str:
    def tags(name: str, texts: Iterable[str]) -> str:
        return "".join(f"<{name}>{escape(each)}</{name}>" for each in texts)

    (heads, *rows), about = result_grid(result), result.classifier
    body = "".join(f"<tr>{tags('td', row)}</tr>" for row in rows)
    lines = [*findings(result), f"Noise {about.noise}, at α = {result.alpha:g} for each image."]
    return (
        f"<table><thead><tr>{tags('th', heads)}</tr></thead><tbody>{body}</tbody></table>"
        # The classes keep a notebook from reading dollar signs in a name as a formula.
        '<ul class="tex2jax_ignore mathjax_ignore">'
        f"{tags('li', [*lines, *(f'Note: {note}.' for note in result.notes)])}</ul>"
    )
