"""`certify`: for each image, a radius within which the smoothed classifier's answer holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from certmark.data.images import Images
from certmark.data.loading import FOR_TESTING, DataLike
from certmark.data.provenance import RUN_LENGTH, appears_in
from certmark.errors import InputError, require_at_least, require_error_rate
from certmark.files import PathLike, check_output
from certmark.models.accuracy import accuracy, checked_predictions, near_chance
from certmark.models.loading import ModelLike, as_classifier
from certmark.noise import Noise
from certmark.noise.grid import GridSampler
from certmark.progress import log, progress
from certmark.randomness import digest, new_secret
from certmark.smoothing.certificates import Certificate, CertificateFile, Run
from certmark.smoothing.limits import require_enough_draws
from certmark.smoothing.sharing import share_out
from certmark.smoothing.smoothed import Description, Smoothed, noise_for
from certmark.stats.radii import GaussianRadius
from certmark.stats.stopping import CertifyRule
from certmark.team import current_team


@dataclass(frozen=True)
class AtRadius:
    radius: float
    accuracy: float | None
    """The share of all images that are right and certified this far. None without labels."""
    certified: float
    """The share certified this far, right or wrong. Labels lower it: wrong images stop early."""


@dataclass(frozen=True)
class CertifyResult:
    certified_accuracy: tuple[AtRadius, ...]
    images: int
    abstained: int
    draws: int
    """Over all the images."""
    clean_accuracy: float | None
    """Of the model itself, without noise."""
    norm: str
    alpha: float
    classifier: Description
    out: Path | None
    notes: tuple[str, ...]
    certificates: tuple[Certificate, ...] = field(repr=False)


def certify(
    model: ModelLike,
    data: DataLike,
    *,
    out: PathLike | None = None,
    noise: str | Noise | None = None,
    norm: float = 2,
    radii: Sequence[float] | None = None,
    draws: int = 100_000,
    alpha: float = 0.001,
    limit: int | None = None,
    split: str | None = None,
    precision: str | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> CertifyResult:
    """Certify each image in the Lp `norm`. A certificate is wrong with probability at most `alpha`.

    `draws` is the most spent on one image. With `radii`, an image stops once they are settled,
    and its own radius may be far below what more draws would show; without, once more draws would
    add little. If `out` holds part of the same run, the run goes on from there.
    """
    require_error_rate(alpha)
    require_at_least("--norm", norm, 1)
    require_at_least("--limit", limit, 1)
    asked = tuple(sorted(set(map(float, radii)))) if radii is not None and len(radii) else None
    for radius in asked or ():
        require_at_least("a radius", radius, 0)
    base, team = as_classifier(model, device), current_team()
    sampler = GridSampler(noise_for(base, noise))
    source = base.open_data(data)
    everything = source.load(split, FOR_TESTING)
    images = everything.subset(slice(limit))
    path = None if out is None else check_output(out, inputs=[source.path, *base.files])
    bound = sampler.noise.radius(norm, images.dimension, sampler.error(images.dimension))
    rule = _rule(bound, asked, draws, alpha)
    smoothed = Smoothed(base, sampler, images.shape, precision)
    clean = checked_predictions(smoothed.classifier, images)

    run = Run(
        classifier=smoothed.description,
        norm=f"{norm:.15g}",
        radii=asked,
        most_draws=draws,
        alpha=alpha,
        rule=digest(
            repr(rule.plan.looks), *(f"{a:.9g}" for b in rule.plan.bands for a in b.alphas)
        )[:8].hex(),
        secret=team.from_leader(lambda: new_secret("noise", seed)).hex(),
    )
    team.require_same("model, data and options", (run, images.fingerprint))
    file = team.from_leader(lambda: _begin(path, run, everything, any_secret=seed is None))
    secret, files = bytes.fromhex(file.run.secret), images.files

    def work(indices: Iterable[int]) -> Iterator[Certificate]:
        jobs = (
            (i, images.batch(slice(i, i + 1))[0], rule.sample(_label(images, i))) for i in indices
        )
        for index, verdict in smoothed.sample(jobs, secret, len(missing) * draws):
            yield Certificate(
                index=index,
                label=_label(images, index),
                prediction=verdict.prediction,
                radius=bound.at(verdict.probability),
                draws=verdict.draws,
                probability=verdict.probability,
                image=images.digests[index].hex(),
                file=files[index] if files else None,
            )

    missing = [index for index in range(len(images)) if index not in file.rows]
    with progress("Certifying", len(images), len(images) - len(missing)) as advance:
        for row in share_out(missing, work, team) if missing else ():
            file.add(row)
            advance(1)
    team.from_leader(file.rewrite)
    rows = team.from_leader(lambda: tuple(file.rows[index] for index in range(len(images))))

    unit = sampler.noise.sigma * bound.norm_factor
    clean_accuracy = None if images.labels is None else accuracy(clean, images.labels)
    notes = smoothed.notes + _notes(smoothed, everything, clean, rows)
    return CertifyResult(
        certified_accuracy=tuple(at_radius(rows, r) for r in asked or [n * unit for n in range(4)]),
        images=len(rows),
        abstained=sum(row.prediction is None for row in rows),
        draws=sum(row.draws for row in rows),
        clean_accuracy=clean_accuracy,
        norm=run.norm,
        alpha=alpha,
        classifier=smoothed.description,
        out=path,
        notes=tuple(notes),
        certificates=rows,
    )


def at_radius(rows: Sequence[Certificate], radius: float) -> AtRadius:
    held = [row for row in rows if row.prediction is not None and row.radius >= radius]
    right = sum(row.prediction == row.label for row in held) / len(rows)
    return AtRadius(radius, None if rows[0].label is None else right, len(held) / len(rows))


def _rule(
    bound: GaussianRadius, radii: Sequence[float] | None, draws: int, alpha: float
) -> CertifyRule:
    targets = [bound.probability_for(radius) for radius in radii or ()]

    def rule(draws: int) -> CertifyRule:
        return CertifyRule(draws, alpha, bound.probability_for(0), targets)

    goal = f"radius {max(radii):g}" if radii else "a certificate"
    require_enough_draws(draws, lambda n: rule(n).can_succeed(), f"{goal} at α = {alpha:g}")
    return rule(draws)


def _label(images: Images, index: int) -> int | None:
    return None if images.labels is None else int(images.labels[index])


def _begin(path: Path | None, run: Run, images: Images, *, any_secret: bool) -> CertificateFile:
    file = CertificateFile.resume(path, run, any_secret=any_secret)
    known = images.subset(slice(max(file.rows, default=-1) + 1))
    for index, row in file.rows.items():
        if not 0 <= index < len(known) or (row.image, row.label) != (
            known.digests[index].hex(),
            _label(known, index),
        ):
            raise InputError(f"{path} is about other images or labels; choose another --out")
    if file.rows:
        log.info("Resuming: %s already holds %d images", path, len(file.rows))
    file.rewrite()
    return file


def _notes(
    smoothed: Smoothed, everything: Images, clean: np.ndarray, rows: Sequence[Certificate]
) -> list[str]:
    notes, card = [], smoothed.classifier.card
    seen = everything.subset(slice(max(len(rows), RUN_LENGTH)))
    if everything.split == "train" or (card and appears_in(card.training_record, seen)):
        notes.append("these look like training images: new images will be certified less often")
    labels = None if everything.labels is None else everything.labels[: len(rows)]
    if labels is not None and (
        complaint := near_chance(clean, labels, smoothed.classifier.classes)
    ):
        return [*notes, complaint]
    kept = np.mean([row.prediction == label for row, label in zip(rows, clean, strict=True)])
    noise = smoothed.description.noise
    if kept < 0.7 and (card is None or card.noise != noise):
        notes.append(
            f"little is certified because the model keeps only {kept:.0%} of its answers under "
            f"this noise; train it for the noise with `certmark harden --noise {noise}`"
        )
    return notes
