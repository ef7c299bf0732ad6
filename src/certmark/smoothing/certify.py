"""`certify`: for each image, a radius within which the smoothed classifier's answer holds."""

import math
import time
from pathlib import Path

import numpy as np

from certmark.data.pictures import were_converted
from certmark.errors import InputError
from certmark.files import check_output
from certmark.models.client import Client
from certmark.process_group import current_group
from certmark.progress import log
from certmark.randomness import new_secret
from certmark.settings import job
from certmark.settings.smoothing import CertifySettings
from certmark.smoothing.accuracies import weakest_first
from certmark.smoothing.adversary import Attack, about_broken, attack
from certmark.smoothing.budget import within_budget
from certmark.smoothing.certificates import (
    Canaries,
    CertificateFile,
    Run,
    about_box,
    about_copies,
    about_unfinished,
    image_key,
)
from certmark.smoothing.directions import direction_for
from certmark.smoothing.gate import Gate
from certmark.smoothing.migration import run_id
from certmark.smoothing.notes import notes_on
from certmark.smoothing.proofs import Proof, proof_for, telling_radii
from certmark.smoothing.result import CertifyResult as CertifyResult
from certmark.smoothing.resuming import Earlier, keeping_votes
from certmark.smoothing.rounds import Rounds
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import TELLING, Smoothed, now, set_up

_WEAKEST = 3


@job(CertifySettings)
def certify(settings: CertifySettings) -> CertifyResult:
    """Prove for each image a radius within which the smoothed classifier's answer cannot change.

    This is randomized smoothing (Cohen et al., 2019), for any noise and norm (Li et al., 2024).
    Each certificate is wrong with probability at most `alpha`, and each accuracy has a 95%
    interval. The result is valid whenever the run ends, and the same call resumes from `out`.

    With `radii`, an image stops once those are settled, so its own radius may be far below what
    more draws would show. With `require`, the result covers only the images that were needed to
    settle the requirement. A URL needs `queries`, which covers all attempts at one `out`.
    """
    began, seconds = time.monotonic(), 60 * (settings.minutes or math.inf)
    norm, required, share = settings.norm, settings.required, settings.share_for_certifying
    gated = [radius for radius, _ in required]
    asked = settings.asked_radii(gated)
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
    if earlier and not (earlier.run.radii or settings.asked_radii()):
        asked = None  # it was begun without a gate, and serves for any radius
    if required:
        images.required_labels("--require")
    if settings.attack and data.exact is data.rounded and were_converted(images):
        raise InputError(
            "under splitting noise, --attack needs 8-bit pictures in the model's shape"
        )

    def proof_with(draws: int) -> Proof:
        box = earlier is None or earlier.run.box
        return proof_for(sampler, norm, images.dimension, asked or (), draws, settings.alpha, box)

    if earlier and client.pays and earlier.run.most_draws <= settings.draws:
        draws, proof = earlier.run.most_draws, proof_with(earlier.run.most_draws)
    else:
        draws, proof = within_budget(client, images, settings.draws, proof_with, share)
    gate = Gate(required, proof.alpha, len(images))
    for warning in gate.out_of_reach():
        log.warning("The requirement will not be met: %s.", warning)
    shown = sorted({*(asked or telling_radii(sampler.noise, norm, images.dimension)), *gated})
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
            box=proof.uses_box,
            id=group.from_leader(lambda: run_id(new_secret("noise", settings.seed))),
            started=client.runtime.address and now(),
            canaries=Canaries.of(smoothed.expected.answers, telling.tolist()),
        )
        group.require_same("model, data and options", (run.tags, fingerprint))
        file = group.from_leader(lambda: _begin(settings, path, run, earlier, smoothed, data))
        rounds, deadline = Rounds(file, smoothed, data, norm), began + share * seconds
        if required:
            counted = gate.run(rounds, file, group, deadline)
        else:
            rounds.run(group, deadline, counted := rounds.indices)
        rows = group.from_leader(lambda: tuple(file.rows[index] for index in counted))

        def attacking() -> Attack:
            how = smoothed, direction_for(client.given, smoothed), data, rows, shown, norm
            return attack(*how, settings.seed, began + seconds)

        found = group.from_leader(attacking) if settings.attack else None
        group.from_leader(lambda: file.rewrite(queries=_paid(client)))

    # An abstention that time forced says nothing about how well the model bears the noise.
    answers = {
        row.index: row.prediction for row in rows if row.finished or row.prediction is not None
    }
    seen = [answers.get(*each) for each in zip(rounds.indices, clean.tolist(), strict=True)]
    scoring, base = gate.scoring(len(rows)), clean[np.isin(data.places, counted)].tolist()
    names = smoothed.description.spec.class_names or images.class_names or ()
    classes, requirements = scoring.per_class(rows, shown, base, names), gate.judge(rows)
    if found and found.broken:
        log.error("%s", about_broken(found.broken))
    return CertifyResult(
        **vars(scoring.overall(rows, shown, base)),
        per_class=classes,
        weakest_classes=tuple(each.label for each in weakest_first(classes)[:_WEAKEST]),
        attacked_accuracy=tuple(found.at_radius(rows, r, scoring) for r in shown)
        if found
        else None,
        attack=found,
        requirements=requirements,
        passed=all(each.met for each in requirements) and not (found and found.broken),
        uncounted=len(images) - len(rows),
        unfinished=sum(not row.finished for row in rows),
        draws=sum(row.draws for row in rows),
        queries=settings.queries and client.queries,
        norm=run.norm,
        alpha=proof.alpha,
        bounds=tuple(sorted({row.bound for row in rows if row.prediction is not None})),
        classifier=smoothed.description,
        artefact=None if file.run.artefact is None else Path(file.run.artefact),
        out=path,
        notes=(
            *about_unfinished(rows),
            *about_box(rows),
            *gate.out_of_reach(),
            *(found.notes() if found else ()),
            *notes_on(smoothed, data, clean, seen, file.run.started, settings.seed),
            *about_copies(images.digests),
        ),
        certificates=rows,
    )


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
