"""A report on runs of `certify`."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import PurePath

from matplotlib.ticker import MaxNLocator

from certmark.data.images import shape_text
from certmark.data.loading import DataLike
from certmark.errors import InputError
from certmark.rendering.charts import chart, draw_curves
from certmark.rendering.curves import Curve
from certmark.rendering.numbers import counted, interval_text, odds_text, radius_text, share_text
from certmark.rendering.page import (
    Cell,
    Details,
    Display,
    Facts,
    Gallery,
    Sample,
    Section,
    Table,
    Verdict,
)
from certmark.rendering.plots import norm_text
from certmark.rendering.results import Certification
from certmark.rendering.samples import Found, find_samples, pictures
from certmark.rendering.sections import audit, distinct, hash_text
from certmark.smoothing.accuracies import class_name, leading_radius

_MOST_RADII = 8
_METHOD = (
    "The method is randomized smoothing. The model is shown many copies of an image, each with "
    "random noise added, and its answers are put to a vote. This vote is the smoothed classifier, "
    "which abstains if the vote is too close. A clear vote proves a certificate: no change to "
    "the image that is smaller than a stated size, the radius, can alter the answer. The certified "
    "accuracy is the share of the images whose answer is both right and certified at that radius."
)
_SUBSTITUTE = (
    "A substitute is a new network that was trained to give the answers of the original model. "
    "The original is called the black box, because it was only asked for answers. Every figure "
    "here is the substitute's. "
)
_NORMS = {
    1: "adds up the changes to all pixels",
    2: "is the straight-line distance between two images",
    math.inf: "is the largest change to any one pixel",
}


def certificates_section(results: Sequence[Certification], data: "DataLike | None") -> Section:
    # A saved result may come along with its own certificate file, which then adds nothing.
    described = {each.certificates_sha256 for each in results if each.certified_accuracy}
    results = [
        each
        for each in results
        if each.certified_accuracy or each.certificates_sha256 not in described
    ]
    names = distinct(each.name or PurePath(each.out or "The model").stem for each in results)
    runs = dict(zip(names, results, strict=True))
    section = Section("Can a small change flip the answers?", _METHOD, limits=[*_limits(results)])

    section.verdicts += [each for name, run in runs.items() for each in audit.alarms(name, run)]
    groups: dict[tuple[float, bool], dict[str, Certification]] = {}
    leads: dict[str, float] = {}
    for name, run in runs.items():
        groups.setdefault((run.norm, _is_labelled(run)), {})[name] = run
    for (norm, labelled), group in groups.items():
        curves = {name: Curve.of(run) for name, run in group.items()}
        radii = _radii(list(group.values()), list(curves.values()))
        for name, run in group.items():
            leads[name] = leading_radius(_reported(run) or radii)
            section.verdicts += audit.gate_verdicts(name, run)
            section.verdicts.append(_verdict(name, run, curves[name], leads[name]))
        section.displays += _comparison(group, curves, radii, norm, labelled)
        section.displays += audit.paired_table(group, _settled_by_all([*group.values()], radii))
        section.displays += audit.probabilities_chart(group)

    samples = {
        name: find_samples(run, data) for name, run in runs.items() if data is not None and run.rows
    }
    if samples and not any(samples.values()):
        raise InputError("--data does not hold the images that were certified, in their order")
    for name, run in runs.items():
        found = samples.get(name)
        classes = run.classifier.spec.class_names or (found and found.images.class_names) or ()
        section.displays += audit.classes_table(name, run, leads[name], classes)
        section.displays += audit.least_robust_table(name, run, classes)
        if found and found.rows:
            section.displays.append(_gallery(name, run, found, classes))
        elif found and found.withheld:
            run.notes += (
                "no image is shown, since these may be training images, and a watermark's probes "
                "are among those; for samples, give data with both a train and a test split",
            )
        if not run.rows:
            run.notes += ("the certificate file was not found, so only a few radii are known",)
        section.details.append(Details(name, run, _facts(run), _outline(run)))
        section.records += _records(name, run, classes)
    return section


def _is_labelled(run: Certification) -> bool:
    return (run.rows[0].label if run.rows else run.certified_accuracy[0].accuracy) is not None


def _asked(run: Certification) -> Sequence[float]:
    return (run.settings.radii or ()) if run.settings else ()


def _reported(run: Certification) -> Sequence[float]:
    return [each.radius for each in run.certified_accuracy] or _asked(run)


def _radii(runs: Sequence[Certification], curves: Sequence[Curve]) -> list[float]:
    """Those that the runs reported on, or else round ones."""
    each_runs = [*map(_reported, runs)]
    radii = {radius for its in each_runs for radius in its}
    if not all(each_runs) or (len(runs) > 1 and len(radii) > _MOST_RADII):
        largest = max(curve.radii.max(initial=0) for curve in curves)
        ticks = MaxNLocator(_MOST_RADII - 1, steps=[1, 2.5, 5, 10]).tick_values(0, largest)
        radii = {0.0, *(float(f"{tick:.3g}") for tick in ticks if 0 < tick <= largest)}
    return sorted(radii)


def _settled_by_all(runs: Sequence[Certification], radii: Sequence[float]) -> list[float]:
    """A run that was asked for some radii understates the others, and would lose even to itself."""
    limited = [_reported(run) for run in runs if run.settings is None or run.settings.radii]
    return sorted(set.intersection(*map(set, limited or [radii])))


def _at(run: Certification, curve: Curve, radius: float) -> tuple[float, tuple[float, float]]:
    if run.rows:
        point = run.scoring.at_radius(run.rows, radius)
        return point.share, (point.low, point.high)
    share = float(curve.at([radius])[0])
    # Between the saved radii, any image that held at the last one may hold here too.
    before = max((each for each in curve.radii if each <= radius), default=None)
    most = 1.0 if before is None else float(curve.at([before])[0])
    held, undecided = round(share * run.images), round(max(0, most - share) * run.images)
    return share, run.scoring.intervals.of(held, run.images, run.alpha, undecided + run.unfinished)


def _cell(run: Certification, curve: Curve, radius: float) -> str | tuple[str, str]:
    share, interval = _at(run, curve, radius)
    if radius and _asked(run) and radius not in _asked(run):
        return share_text(share), "not asked for"
    return audit.two_lines(share, interval)


def _verdict(name: str, run: Certification, curve: Curve, radius: float) -> Verdict:
    (share, interval), norm = _at(run, curve, radius), norm_text(run.norm)
    right = "answered rightly and " * _is_labelled(run)
    substitute = run.classifier.substitute_for is not None
    headline = (
        f"{name}: {share_text(share)} of {counted(run.images, 'image')} are {right}certified at "
        f"{norm} radius {radius_text(radius)}{', by a substitute model' * substitute}."
    )
    risk = "is exact"
    if run.alpha:
        risk = f"has at most a {odds_text(math.log10(run.alpha))} chance of being wrong"
    text = _SUBSTITUTE * substitute + (
        f"For other images from the same source, the 95% interval is {interval_text(interval)}. "
        f"Each certificate {risk}.{audit.about_accuracy(run)}"
    )
    if run.abstained:
        text += f" The vote gave no answer for {counted(run.abstained, 'image')}."
    text += audit.about_attack(run, radius)
    return Verdict("Certificates" if share else "None certified", "plain", headline, text)


def _limits(runs: Sequence[Certification]) -> Iterator[str]:
    yield (
        "A certificate is about the smoothed classifier. It does not hold for the same model used "
        "in the usual way, without the noise and the vote."
    )
    if any(run.classifier.substitute_for for run in runs):
        yield "A certificate for a substitute says nothing about the model that it learnt from."
    if any(run.classifier.sha256 is None for run in runs):
        yield (
            "A model with no hash was seen only through its answers. Its certificates assume that "
            "each answer depends on its own image alone, and that the model has not changed since."
        )
    yield (
        "A certificate says nothing about other images, or about larger changes. Cropping, "
        "turning or relighting a picture is usually a far larger change."
    )
    yield "An interval assumes that the images were drawn independently from those of interest."
    if any(run.attack for run in runs):
        yield "An answer that the attack did not flip is not thereby proved safe."
    if any(run.alpha for run in runs):
        yield "The chance of error is for each image: among very many, a few may be wrong."
    if not all(map(_is_labelled, runs)):
        yield "Without labels, an answer that is certified may still be the wrong answer."


def _comparison(
    runs: Mapping[str, Certification],
    curves: Mapping[str, Curve],
    radii: Sequence[float],
    norm: float,
    labelled: bool,
) -> list[Display]:
    measure, ball = "certified accuracy" if labelled else "share certified", norm_text(norm)
    caption = (
        f"The share of all images whose answer is {'right and ' * labelled}certified at each "
        "radius. Pixels run from 0 to 1"
        + (f", and the {ball} radius {_NORMS[norm]}." if norm in _NORMS else ".")
    )
    if any(map(_asked, runs.values())):
        caption += (
            " A run that was asked for certain radii stops voting once those are settled, so "
            "its curve may be too low elsewhere."
        )
    images = {tuple(row.image for row in run.rows) or run.images for run in runs.values()}
    best = Curve.best_of(list(curves.values())) if len(runs) > 1 and len(images) == 1 else None
    attacked = {name: Curve.under_attack(run) for name, run in runs.items()}
    if any(attacked.values()):
        caption += (
            " A thin line is the share that an attack could not flip, as far as its triangle. The "
            "share that no attack at all can flip lies between a run's thick and thin lines."
        )
    grid: list[Sequence[str | tuple[str, str]]] = [
        ("", *(f"Radius {radius_text(each)}" for each in radii), "Robust score")
    ]
    for name, run in runs.items():
        cells = (_cell(run, curves[name], each) for each in radii)
        grid.append((name, *cells, radius_text(curves[name].area)))
        if after := {
            at.radius: (at.share, (at.low, at.high)) for at in run.attacked_accuracy or ()
        }:
            cells = (audit.two_lines(*after.get(each, (None, None))) for each in radii)
            grid.append((f"{name}, under attack", *cells, ""))
    about = "The robust score is the area under a curve: larger is better."
    if best is not None:
        grid.append(("Best of the runs", *map(share_text, best.at(radii)), radius_text(best.area)))
        about += " “Best of the runs” is the highest figure at each radius, from whichever run."
    elif len(runs) > 1:
        about += " These runs are not known to be on the same images, so they are not combined."
    if len(grid) <= len(grid[0]):  # a page has more room for rows than for columns
        grid = [*zip(*grid, strict=True)]
    draw = partial(
        draw_curves, curves=curves, attacked=attacked, best=best, norm=ball, measure=measure
    )
    return [
        chart(f"{measure.capitalize()} against {ball} radius", caption, draw, 3),
        Table(
            f"{measure.capitalize()} at each {ball} radius",
            f"Shares are rounded down, with their 95% intervals below. {about}",
            [*map(str, grid[0])],
            grid[1:],
            figures=range(1, len(grid[0])),
        ),
    ]


def _gallery(name: str, run: Certification, found: Found, classes: Sequence[str]) -> Gallery:
    samples = [
        Sample(
            *pictures(found.images, row, run.norm),
            title=audit.answer_text(row, classes),
            lines=[
                f"{norm_text(run.norm)} radius {radius_text(row.radius)}",
                audit.image_text(row, run),
            ],
        )
        for row in found.rows
    ]
    caption = (
        "Certified images, from the smallest radius to the largest. Beside each is a copy with a "
        "random change of up to its radius, to show the size. The certificate covers every such "
        "change, also the most harmful one."
    )
    return Gallery(f"{name}: sample images at their radius", caption, samples)


def _facts(run: Certification) -> Facts:
    about, endpoint = run.classifier, run.classifier.endpoint
    started = run.settings.started if run.settings else None
    times = [each for each in (started, *(row.time for row in run.rows)) if each]
    clean = run.clean_accuracy
    return {
        "Classifier": endpoint.address if endpoint else about.name,
        "Asked": f"from {min(times)} to {max(times)}" if times else None,
        "Assumed": endpoint.assumption if endpoint else None,
        "Noisy pixels were": endpoint.rounding if endpoint else None,
        "Hash of the model": hash_text(about.sha256),
        "Substitute for": about.substitute_for,
        "Denoiser": about.base.diffusion.summary if about.base and about.base.diffusion else None,
        "Behind the denoiser": (about.base.sha256 or "no hash") if about.base else None,
        "Runtime": f"{about.runtime}, {about.precision}",
        "Input": about.spec.input_shape and shape_text(about.spec.input_shape),
        "Preprocessing": about.spec.summary,
        "Noise": about.noise,
        "Pixels": about.pixels,
        "Error rate, α": f"{run.alpha:g} for each image",
        "Images": f"{run.images:,}, with {counted(run.abstained, 'abstention')}",
        "Noisy copies": f"{run.draws:,}",
        "Queries": None if run.queries is None else f"{run.queries:,}",
        "Accuracy without noise": None if clean is None else share_text(clean),
        "Formula from votes to radius": ", ".join(
            sorted({r.bound for r in run.rows if r.prediction is not None})
        )
        or None,
    }


def _outline(run: Certification) -> str:
    settings = run.settings
    options = {
        "noise": run.classifier.noise,
        "norm": f"{run.norm:.15g}",
        "radii": ",".join(map(repr, _asked(run))),
        "draws": settings.most_draws if settings else "DRAWS",
        "alpha": run.alpha,
        "limit": run.images + run.uncounted,
        "zeta": settings and settings.zeta != 1 and repr(settings.zeta),
        "iota": settings and settings.iota,
        "queries": run.queries or (run.classifier.endpoint and "QUERIES"),
    }
    words = (each for name, value in options.items() if value for each in (f"--{name}", str(value)))
    gates = (f" --require {each.radius!r}:{each.share!r}" for each in run.requirements)
    extras = "".join(gates) + " --attack" * bool(run.attack)
    return f"certmark certify MODEL --data DATA --out FILE {shlex.join(words)}{extras}"


def _records(name: str, run: Certification, classes: Sequence[str]) -> Iterator[dict[str, Cell]]:
    shared: dict[str, Cell] = {"job": "certify", "run": name, "norm": norm_text(run.norm)}
    flips = {each.index: each.distance for each in run.flips}
    for row in run.rows:
        yield (
            shared
            | {
                "index": row.index,
                "file": row.file,
                "label": row.label,
                "label_name": class_name(row.label, classes),
                "prediction": row.prediction,
                "prediction_name": class_name(row.prediction, classes),
                "radius": row.radius,
                "draws": row.draws,
            }
            | ({"flipped_at": flips.get(row.index)} if run.attack else {})
        )
    if not run.rows:
        yield from (shared | point.model_dump() for point in run.certified_accuracy)
