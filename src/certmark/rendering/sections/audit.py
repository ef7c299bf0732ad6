"""The parts of a report that are about one run of `certify`, or about a pair."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import PurePath

import numpy as np

from certmark.rendering.charts import chart, draw_shares
from certmark.rendering.numbers import counted, interval_text, p_value_text, radius_text, share_text
from certmark.rendering.page import Chart, Table, Verdict
from certmark.rendering.plots import norm_text
from certmark.rendering.results import Certification
from certmark.rendering.summary import base_and_smoothed, class_text, point_text, requirement_text
from certmark.smoothing.accuracies import Accuracies, class_name, leading, weakest_first
from certmark.smoothing.adversary import about_broken
from certmark.smoothing.certificates import Certificate
from certmark.stats.binomial import upper_tail

_MOST_CLASSES, _MOST_IMAGES = 20, 8
_EDGES = 0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 0.999
_MEANS = {"gradients": "with the model's gradients,", "queries": "with queries alone,"}


def two_lines(share: float | None, interval: tuple[float, float] | None) -> str | tuple[str, str]:
    if share is None:
        return ""
    return (share_text(share), interval_text(interval)) if interval else share_text(share)


def alarms(name: str, run: Certification) -> Iterator[Verdict]:
    if broken := [each for each in run.flips if each.inside]:
        text = (
            f"{about_broken(broken)} Chance alone allows {run.alpha * run.images:.3g} false "
            "certificates on average in a run of this size. Rely on none of its figures until the "
            "cause is known."
        )
        headline = f"{name}: an attack broke {counted(len(broken), 'certificate')}."
        yield Verdict("False certificate", "alert", headline, text)


def gate_verdicts(name: str, run: Certification) -> Iterator[Verdict]:
    for each in run.requirements:
        text = "That is the lower end of the 95% interval."
        if run.uncounted:
            text += (
                " The images were taken in a random order, and the run stopped with "
                f"{run.uncounted:,} left. Its intervals allow for that."
            )
        headline = f"{name}: {requirement_text(each, run.images)}."
        label = "Requirement met" if each.met else "Requirement not met"
        yield Verdict(label, "good" if each.met else "alert", headline, text)


def about_accuracy(run: Certification) -> str:
    known = base_and_smoothed(run.figures) if run.figures else {}
    if len(known) < 2:
        return ""
    return (
        f" On unchanged images the {_model(run)} is right {known['Base']} of the time, and the "
        f"smoothed classifier {known['Smoothed']}."
    )


def _model(run: Certification) -> str:
    return "substitute" if run.classifier.substitute_for else "model"


def about_attack(run: Certification, radius: float) -> str:
    """At the headline's radius, so that the two figures can be compared."""
    if run.attack is None or not (points := run.attacked_accuracy):
        return ""
    point = next((each for each in points if each.radius == radius), points[-1])
    inside = "" if any(each.inside for each in run.flips) else " It broke no certificate."
    return (
        f" An attack {_MEANS[run.attack.method]} within radius {radius_text(point.radius)}, left "
        f"{point_text(point)} of the answers {'unchanged' if point.accuracy is None else 'right'}."
        f"{inside}"
    )


def classes_table(
    name: str, run: Certification, radius: float, classes: Sequence[str]
) -> Iterator[Table]:
    """From the saved figures if there are any, since rows do not have the base accuracy."""
    whole, parts = run.figures, run.per_class
    if not parts and run.rows:
        whole = run.scoring.overall(run.rows, [radius], None)
        parts = run.scoring.per_class(run.rows, [radius], None, classes)
    if not (whole and parts):
        return
    has_base = whole.clean_accuracy is not None

    def row(title: str, each: Accuracies) -> list[str | tuple[str, str]]:
        at, images = leading(each), f"{each.images:,}"
        return [
            title,
            (images, f"{each.abstained:,} abstained") if each.abstained else images,
            *[two_lines(each.clean_accuracy, each.clean_interval)] * has_base,
            two_lines(each.smoothed_accuracy, each.smoothed_interval),
            two_lines(at.share, (at.low, at.high)),
        ]

    certified = f"Certified at {radius_text(leading(whole).radius)}"
    heads = ["Class", "Images", *["Base"] * has_base, "Smoothed", certified]
    shown = weakest_first(parts)[:_MOST_CLASSES]
    caption = (
        f"Base accuracy is the {_model(run)}'s own, without noise. "
        * has_base
        + "Smoothed accuracy is that of the vote, and counts an abstention as wrong. The weakest "
        "classes come first"
        + f", and {len(parts) - len(shown):,} others are left out" * (len(parts) > len(shown))
        + ". Below each figure is its 95% interval. With few images, a class may seem weak by luck."
    )
    rows = [row("All", whole), *(row(class_text(each), each) for each in shown)]
    yield Table(f"{name}: accuracy by class", caption, heads, rows, range(1, len(heads)))


def probabilities_chart(runs: Mapping[str, Certification]) -> Iterator[Chart]:
    shares = {
        name: np.bincount(
            np.searchsorted(_EDGES, [row.probability for row in run.rows]),
            minlength=len(_EDGES) + 1,
        )
        / len(run.rows)
        for name, run in runs.items()
        if run.rows
    }
    caption = (
        "The top-class probability is the chance that a noisy copy gets the smoothed classifier's "
        "answer, and the radius grows with it. The chart shows its proved lower bounds. The true "
        "values are higher, because the voting on an image stops as soon as its result is settled. "
        "The first group holds the abstentions."
    )
    if shares:
        ticks = [f"{100 * low:g} to\n{100 * high:g}" for low, high in pairwise((0, *_EDGES, 1))]
        draw = partial(draw_shares, shares=shares, ticks=ticks, label="top-class probability, %")
        yield chart("The spread of the top-class probability", caption, draw, 2.4)


def least_robust_table(name: str, run: Certification, classes: Sequence[str]) -> Iterator[Table]:
    flips = {each.index: each for each in run.flips}
    broken = {index for index, flip in flips.items() if flip.inside}
    right = (row for row in run.rows if row.is_right)
    ranked = sorted(right, key=lambda row: (row.index not in broken, row.radius, row.probability))

    def cells(row: Certificate) -> list[str]:
        flipped = "not flipped"
        if flip := flips.get(row.index):
            flipped = "INSIDE: " * flip.inside + radius_text(flip.distance)
        return [
            image_text(row, run),
            answer_text(row, classes),
            share_text(row.probability),
            radius_text(row.radius),
            *[flipped] * bool(run.attack),
        ]

    heads = ["Image", "Answer", "Probability", f"{norm_text(run.norm)} radius"]
    heads += ["Flipped at"] * bool(run.attack)
    caption = (
        "False certificates come first. "
        * bool(broken)
        + "These are the answers with the smallest certified radii, leaving out abstentions and "
        "any that are known to be wrong. The probability is the proved share of the vote."
        + " A radius of 0 means that the vote gave an answer, but stopped before it proved any "
        "radius."
        * any(row.radius == 0 for row in ranked)
        + " “Flipped at” is the size of the smallest change found by the attack that alters the "
        "answer." * bool(run.attack)
    )
    if ranked:
        rows = [*map(cells, ranked[:_MOST_IMAGES])]
        yield Table(f"{name}: the least robust images", caption, heads, rows, range(2, len(heads)))


def image_text(row: Certificate, run: Certification) -> str:
    """With its folder if there are several, since class folders repeat the same names."""
    if not row.file:
        return f"image {row.index}"
    folders = {PurePath(each.file).parent for each in run.rows if each.file}
    return "/".join(PurePath(row.file).parts[-2 if len(folders) > 1 else -1 :])


def answer_text(row: Certificate, classes: Sequence[str]) -> str:
    return class_name(row.prediction, classes) or f"Class {row.prediction}"


def paired_table(runs: Mapping[str, Certification], radii: Sequence[float]) -> Iterator[Table]:
    """McNemar's exact test, which needs the same images, a fixed number of them, all finished."""
    seen = {tuple((row.image, row.label) for row in run.rows) for run in runs.values()}
    whole = all(run.rows and not (run.requirements or run.unfinished) for run in runs.values())
    if len(runs) != 2 or len(seen) != 1 or not (whole and radii):
        return
    rows = []
    for radius in radii:
        first, second = (
            np.array([row.is_right and row.radius >= radius for row in run.rows])
            for run in runs.values()
        )
        only = int(np.sum(first & ~second)), int(np.sum(second & ~first))
        p_value = max(1e-300, min(1.0, 2 * upper_tail(max(only), sum(only), 0.5)))
        counts = (f"{each:,}" for each in (np.sum(first & second), *only))
        rows.append([radius_text(radius), *counts, p_value_text(math.log10(p_value))])
    caption = (
        "The table counts the images that both runs certified, and those that only one did. The "
        "p-value is the chance of so uneven a split if the two were equally good, by McNemar's "
        "exact test, so a small one shows a real difference. It holds for one radius that was "
        "chosen beforehand, and not for the best of several."
    )
    heads = ["Radius", "Both", *(f"Only {name}" for name in runs), "p-value"]
    yield Table("The two runs, image by image", caption, heads, rows, range(1, len(heads)))
