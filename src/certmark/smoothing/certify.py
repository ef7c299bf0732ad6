"""`certify`: for each image, a radius within which the smoothed classifier's answer holds."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from certmark.errors import InputError, require_at_least
from certmark.files import check_output
from certmark.models.accuracy import accuracy
from certmark.models.client import Client
from certmark.process_group import current_group
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.smoothing import CertifySettings
from certmark.smoothing.budget import within_budget
from certmark.smoothing.certificates import (
    Canaries,
    Certificate,
    CertificateFile,
    Run,
    about_unfinished,
    image_key,
)
from certmark.smoothing.description import Description
from certmark.smoothing.migration import run_id
from certmark.smoothing.notes import notes_on
from certmark.smoothing.proofs import Proof, proof_for, telling_radii
from certmark.smoothing.resuming import Earlier, keeping_votes
from certmark.smoothing.rounds import Rounds
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import TELLING, Smoothed, now, set_up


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
    unfinished: int
    """Images whose radius another run on `out` may raise, because `minutes` ended this one."""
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
    artefact: Path | None
    """The file of the ONNX graph that ran, whose hash is the classifier's."""
    out: Path | None
    notes: tuple[str, ...]
    certificates: tuple[Certificate, ...] = field(repr=False)


@job(CertifySettings)
def certify(settings: CertifySettings) -> CertifyResult:
    """Certify each image by randomized smoothing (Cohen et al., 2019; Li et al., 2024).

    A certificate is wrong with probability at most `alpha`. With `radii`, an image stops once they
    are settled, and its own radius may be far below what more draws would show; without, once more
    draws would add little. Every image has a valid row from the start, which only improves. So the
    run may end at any time, as `minutes` makes it, and the same call then goes on from `out`.

    `queries` covers all attempts at `out`, and a URL requires it.
    """
    deadline = time.monotonic() + 60 * (settings.minutes or math.inf)
    given, norm = settings.radii, settings.norm
    asked = tuple(sorted(set(map(float, given)))) if given is not None and len(given) else None
    for radius in asked or ():
        require_at_least("a radius", radius, 0)
    (client, sampler), group = set_up(settings, settings.queries), current_group()
    if settings.queries is None and client.runtime.address:
        raise InputError(
            f"certifying {client.runtime.address} may send {settings.draws:,} queries for each "
            "image; give --queries N, the most that you will pay for"
        )
    if settings.queries is not None and group.size > 1:
        raise InputError("ranks cannot share one budget; run --queries without torchrun")
    data = Sample.open(client, sampler, settings)
    images = data.images
    path = None if settings.out is None else check_output(settings.out, inputs=client.model.files)
    earlier = group.from_leader(lambda: Earlier.at(path))

    def proof_with(draws: int) -> Proof:
        return proof_for(sampler, norm, images.dimension, asked or (), draws, settings.alpha)

    if earlier and client.pays and earlier.run.most_draws <= settings.draws:
        draws, proof = earlier.run.most_draws, proof_with(earlier.run.most_draws)
    else:
        draws, proof = within_budget(client, images, settings.draws, proof_with)
    fingerprint = images.fingerprint  # reads every image, so a damaged one is found at once
    sampler.check(images.blocks())
    telling = data.first_in_sample(TELLING)
    if earlier:
        earlier.check_images(data.exact, data.rounded)
        telling = earlier.canary_images() if len(earlier.canary_images()) else telling

    with keeping_votes(client, path, earlier):
        graph = (
            group.from_leader(lambda: earlier.graph(client.model, images.shape))
            if earlier
            else None
        )
        examples, before = data.exact.subset(telling), earlier.run.classifier if earlier else None
        smoothed = Smoothed(client, sampler, images.shape, examples, graph, before, group)
        clean = data.clean_labels(smoothed.client)
        run = Run(
            classifier=smoothed.description,
            norm=f"{norm:.15g}",
            radii=asked,
            most_draws=draws,
            alpha=proof.alpha,
            zeta=settings.zeta,
            iota=settings.iota,
            rule=proof.fingerprint,
            id=group.from_leader(lambda: run_id(new_secret("noise", settings.seed))),
            started=client.runtime.address and now(),
            canaries=Canaries.of(smoothed.expected.answers, telling.tolist()),
        )
        group.require_same("model, data and options", (run.tags, fingerprint))
        file = group.from_leader(lambda: _begin(settings, path, run, earlier, smoothed, data))
        Rounds(file, smoothed, data, norm).run(group, deadline)
        group.from_leader(lambda: file.rewrite(queries=_paid(client)))
    rows = group.from_leader(lambda: tuple(file.rows[index] for index in data.places.tolist()))

    shown = asked or telling_radii(sampler.noise, norm, images.dimension)
    predictions = [row.prediction for row in rows]
    # An abstention that time forced says nothing about how well the model bears the noise.
    seen = [
        its if row.prediction is None and not row.finished else row.prediction
        for row, its in zip(rows, clean, strict=True)
    ]
    return CertifyResult(
        certified_accuracy=tuple(at_radius(rows, r) for r in shown),
        images=len(rows),
        abstained=predictions.count(None),
        unfinished=sum(not row.finished for row in rows),
        draws=sum(row.draws for row in rows),
        queries=settings.queries and client.queries,
        clean_accuracy=None if images.labels is None else accuracy(clean, images.labels),
        norm=run.norm,
        alpha=proof.alpha,
        bounds=tuple(sorted({row.bound for row in rows if row.prediction is not None})),
        classifier=smoothed.description,
        artefact=None if file.run.artefact is None else Path(file.run.artefact),
        out=path,
        notes=(
            *about_unfinished(rows),
            *notes_on(smoothed, data, clean, seen, file.run.started, settings.seed),
        ),
        certificates=rows,
    )


def at_radius(rows: Sequence[Certificate], radius: float) -> AtRadius:
    held = [row for row in rows if row.prediction is not None and row.radius >= radius]
    right = sum(row.prediction == row.label for row in held) / len(rows)
    return AtRadius(radius, None if rows[0].label is None else right, len(held) / len(rows))


def _paid(client: Client) -> int:
    return client.meter.earlier + client.queries if client.pays else 0


def _begin(
    settings: CertifySettings,
    path: Path | None,
    run: Run,
    earlier: Earlier | None,
    smoothed: Smoothed,
    data: Sample,
) -> CertificateFile:
    """The file, with a row for each image, and a secret for each new one. Only now is it drawn."""
    file = CertificateFile(path, run, {})
    if earlier is not None:
        file = earlier.file_for(run, smoothed, data.rounded, settings.seed is not None)
    beside = path and path.with_name(f"{path.name}.onnx")
    artefact = smoothed.artefact(beside)
    rounds, fresh = Rounds(file, smoothed, data, settings.norm), {}
    for index in rounds.unfinished():
        if index not in file.rows or not file.rows[index].draws:
            file.rows[index] = rounds.abstention(index)
        fresh[image_key(index, file.rows[index].image)] = new_secret("noise", settings.seed).hex()
    file.rewrite(
        unfinished=fresh | file.run.unfinished,
        artefact=artefact and str(artefact),
        seeded=file.run.seeded or settings.seed is not None,
        sample=tuple(data.places.tolist()) if file.run.earlier_tag else None,
        queries=_paid(smoothed.client),
    )
    return file
