"""`certify`: for each image, a radius within which the smoothed classifier's answer holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from certmark.data.images import Batch, Images, image_digest
from certmark.data.loading import FOR_TESTING, DataLike
from certmark.errors import InputError, RunError, require_at_least, require_error_rate
from certmark.files import PathLike, check_output
from certmark.models.accuracy import accuracy, check_labels
from certmark.models.loading import ModelLike, as_classifier
from certmark.noise import Noise, sampler_for
from certmark.progress import log, progress
from certmark.randomness import new_secret
from certmark.smoothing.budget import within_budget
from certmark.smoothing.certificates import Certificate, CertificateFile, Run, read_certificates
from certmark.smoothing.limits import require_thresholds
from certmark.smoothing.notes import about_answers, about_endpoint, about_images
from certmark.smoothing.paid_votes import PaidVotes
from certmark.smoothing.proofs import proof_for, telling_radii
from certmark.smoothing.sharing import share_out
from certmark.smoothing.smoothed import Description, Smoothed, noise_for, now
from certmark.stats.thresholds import with_thresholds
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
    queries: int | None
    """All the images that this run sent, if it had a budget."""
    clean_accuracy: float | None
    """Of the model itself, without noise."""
    norm: str
    alpha: float
    """0 under splitting noise, whose certificates are exact."""
    bounds: tuple[str, ...]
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
    base: ModelLike | None = None,
    queries: int | None = None,
    zeta: float = 1,
    iota: float = 0,
    precision: str | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> CertifyResult:
    """Certify each image in the Lp `norm`. A certificate is wrong with probability at most `alpha`.

    `draws` is the most spent on one image. With `radii`, an image stops once they are settled,
    and its own radius may be far below what more draws would show; without, once more draws would
    add little. If `out` holds part of the same run, the run goes on from there.

    `model` may be a denoiser for `base`. `queries` limits the images sent, over all attempts at
    `out`, and lowers `draws` to fit; a URL requires it. `zeta` and `iota` are Li et al.'s
    thresholds for abstaining.
    """
    require_error_rate(alpha)
    require_thresholds(zeta, iota)
    require_at_least("--limit", limit, 1)
    asked = tuple(sorted(set(map(float, radii)))) if radii is not None and len(radii) else None
    for radius in asked or ():
        require_at_least("a radius", radius, 0)
    classifier, team = as_classifier(model, device, base=base, queries=queries), current_team()
    if queries is None and classifier.address:
        raise InputError(
            f"certifying {classifier.address} may send {draws:,} queries for each image; "
            "give --queries N, the most that you will pay for"
        )
    if queries is not None and team.size > 1:
        raise InputError("ranks cannot share one budget; run --queries without torchrun")
    sampler = sampler_for(noise_for(classifier, noise))
    source = classifier.open_data(data)
    everything = source.load(split, FOR_TESTING)
    images = everything.subset(slice(limit))
    path = None if out is None else check_output(out, inputs=[source.path, *classifier.files])
    if path is not None and queries is not None:
        classifier.meter.keep_in(path.with_name(path.name + ".queries"))
        if path.exists() and path.stat().st_size:  # a raised budget is still the same run
            draws = min(draws, read_certificates(path)[0].most_draws)
    draws, proof = within_budget(
        classifier,
        len(images),
        draws,
        lambda draws: proof_for(sampler, norm, images.dimension, asked or (), draws, alpha),
    )
    fingerprint = images.fingerprint  # reads every image, so a damaged one is found at once
    sampler.check(images.blocks())
    smoothed = Smoothed(classifier, sampler, images.shape, precision)
    check_labels(smoothed.classifier, images)

    run = Run(
        classifier=smoothed.description,
        norm=f"{norm:.15g}",
        radii=asked,
        most_draws=draws,
        alpha=proof.alpha,
        zeta=zeta,
        iota=iota,
        rule=proof.fingerprint,
        canary_scores=smoothed.canary_scores,
        secret=team.from_leader(lambda: new_secret("noise", seed)).hex(),
        started=classifier.address and now(),
    )
    team.require_same("model, data and options", (run.tag, fingerprint))
    file = team.from_leader(lambda: _begin(path, run, everything, any_secret=seed is None))
    secret, tag, files = bytes.fromhex(file.run.secret), file.run.tag, images.files
    paid = PaidVotes(path, tag) if path is not None and classifier.remote else None
    clean = paid.clean_labels(classifier, images) if paid else smoothed.classifier.labels(images)

    def work(indices: Iterable[int], most_open: int | None) -> Iterator[Certificate]:
        rules = ((i, with_thresholds(proof.sample(_label(images, i)), zeta, iota)) for i in indices)
        jobs = ((index, _unchanged(images, index), rule) for index, rule in rules)
        for index, verdict in smoothed.sample(jobs, secret, len(missing) * draws, paid, most_open):
            radius, bound = proof.radius(verdict)
            yield Certificate(
                index=index,
                label=_label(images, index),
                prediction=verdict.prediction,
                radius=radius,
                bound=bound,
                draws=verdict.draws,
                probability=verdict.probability,
                image=images.digests[index].hex(),
                file=files[index] if files else None,
                run=tag,
                time=classifier.address and now(),
            )

    missing = [index for index in range(len(images)) if index not in file.rows]
    with progress("Certifying", len(images), len(images) - len(missing)) as advance:
        for row in share_out(missing, work, team) if missing else ():
            file.add(row)
            if paid:
                paid.forget(row.index)
            advance(1)
    team.from_leader(file.rewrite)
    classifier.meter.settle()
    if paid:
        paid.discard()
    rows = team.from_leader(lambda: tuple(file.rows[index] for index in range(len(images))))

    shown = asked or telling_radii(sampler.noise, norm, images.dimension)
    clean_accuracy = None if images.labels is None else accuracy(clean, images.labels)
    notes = [
        *about_endpoint(smoothed, file.run.started),
        *smoothed.notes,
        *about_images(smoothed, everything, len(images), seed),
        *about_answers(smoothed, images, clean, [row.prediction for row in rows]),
    ]
    return CertifyResult(
        certified_accuracy=tuple(at_radius(rows, r) for r in shown),
        images=len(rows),
        abstained=sum(row.prediction is None for row in rows),
        draws=sum(row.draws for row in rows),
        queries=queries and classifier.queries,
        clean_accuracy=clean_accuracy,
        norm=run.norm,
        alpha=proof.alpha,
        bounds=tuple(sorted({row.bound for row in rows if row.prediction is not None})),
        classifier=smoothed.description,
        out=path,
        notes=tuple(notes),
        certificates=rows,
    )


def at_radius(rows: Sequence[Certificate], radius: float) -> AtRadius:
    held = [row for row in rows if row.prediction is not None and row.radius >= radius]
    right = sum(row.prediction == row.label for row in held) / len(rows)
    return AtRadius(radius, None if rows[0].label is None else right, len(held) / len(rows))


def _unchanged(images: Images, index: int) -> Batch:
    image: Batch = images.batch(slice(index, index + 1))[0]
    if image_digest(image) != images.digests[index]:
        raise RunError(f"image {index} of {images.name} changed during the run")
    return image


def _label(images: Images, index: int) -> int | None:
    return None if images.labels is None else int(images.labels[index])


def _begin(path: Path | None, run: Run, images: Images, *, any_secret: bool) -> CertificateFile:
    file = CertificateFile.resume(path, run, any_secret=any_secret)
    known = images.subset(slice(max(file.rows, default=-1) + 1))
    identities = {i: (each.hex(), _label(known, i)) for i, each in enumerate(known.digests)}
    for index, row in file.rows.items():
        if identities.get(index) != (row.image, row.label):
            raise InputError(f"{path} is about other images or labels; choose another --out")
    if file.rows:
        log.info("Resuming: %s already holds %d images", path, len(file.rows))
    file.rewrite()
    return file
