"""`recheck`: a third party's test of a certificate file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from certmark.data.images import Images
from certmark.data.pictures import conversions
from certmark.data.sampling import limited
from certmark.errors import InputError
from certmark.models.loading import as_classifier
from certmark.noise import GridSampler, Sampler
from certmark.noise.custom import stored_noise
from certmark.progress import progress
from certmark.randomness import digest, new_secret
from certmark.settings import job
from certmark.settings.smoothing import PredictSettings, RecheckSettings
from certmark.smoothing.accuracies import AtRadius, Scoring
from certmark.smoothing.certificates import (
    ABOUT_SEED,
    Certificate,
    Run,
    about_box,
    about_copies,
    about_unfinished,
    naming_images,
    read_certificates,
)
from certmark.smoothing.description import Description
from certmark.smoothing.engine import Job
from certmark.smoothing.proofs import Proof, proof_of_reachable, rooms_for, telling_radii
from certmark.smoothing.sample import Sample
from certmark.smoothing.smoothed import Smoothed, queries_for_checks, set_up
from certmark.stats.binomial import lower_bound, upper_tail
from certmark.stats.intervals import Intervals
from certmark.stats.stopping import Sampling, Verdict

FALSE_ALARM = 1e-6
"""The chance that fresh draws refute any certificate, if all are true."""

_SLACK = 1 + 1e-6  # another version of SciPy may differ in a radius's last digits
_PRECISIONS = "float32", "bfloat16", "float16", "int8"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str
    indices: tuple[int, ...] = ()
    """The images at fault."""


@dataclass(frozen=True)
class RecheckResult:
    passed: bool
    checks: tuple[Check, ...]
    """The checks that were made, as far as the first one that failed."""
    certified_accuracy: tuple[AtRadius, ...]
    """The figures that the file's rows give. Empty unless all the checks passed."""
    images: int
    norm: str
    alpha: float
    classifier: Description
    """The classifier that the file names."""
    queries: int | None
    notes: tuple[str, ...]


@job(RecheckSettings)
def recheck(settings: RecheckSettings) -> RecheckResult:
    """Check someone's certificate file against the model and the data.

    Every row's hashes and arithmetic are checked, and a random sample of the rows is tested with
    new noise. If all the certificates are true, that test fails with probability at most 1e-6. It
    cannot show a small overstatement, or one outside the sample.

    The noise, the norm, the precision and any preprocessing that `model` does not state are taken
    from the file. A URL needs `queries`.
    """
    run, rows, counted = _read(Path(settings.certificates))
    named, norm = run.classifier, float(run.norm)
    voting = _as_certified(settings, named)
    client, sampler = set_up(voting, settings.queries)
    if settings.queries is None and client.runtime.address:
        raise InputError("every draw is a query; give --queries N, the most that you will pay for")
    data = Sample.open(client, sampler, voting).exact
    radii = run.radii or telling_radii(sampler.noise, norm, data.dimension)
    proof = proof_of_reachable(
        sampler, norm, data.dimension, (0.0,), run.most_draws, run.alpha, run.box
    )
    draws = settings.draws if isinstance(sampler, GridSampler) else sampler.noise.passes
    # The file's writer must not know which rows are picked.
    secret, answered = new_secret("recheck", settings.seed), _answered(rows)
    picked = sorted(answered, key=lambda row: digest(secret, row.index))[: settings.limit]
    checking = queries_for_checks(client, data.dimension, len(picked))
    client.meter.require_room(checking + len(picked) * draws, "--limit or --draws")

    notes = [*_about_sample(counted, data), *about_box(counted), *[ABOUT_SEED] * run.seeded]
    checks = [_images(rows, counted, data)]
    if checks[-1].passed:
        checks.append(_arithmetic(run, rows, data, proof, sampler))
    if checks[-1].passed:
        telling = data.subset(np.array(run.canaries.images) % len(data))
        smoothed = Smoothed(client, sampler, data.shape, telling, earlier=named)
        checks.append(_classifier(run, smoothed))
        notes += smoothed.notes
        if checks[-1].passed:
            checks.append(_fresh_draws(picked, data, smoothed, proof, norm, draws, secret))
    passed, scoring = checks[-1].passed, Scoring(run.alpha, Intervals())
    return RecheckResult(
        passed=passed,
        checks=tuple(checks),
        certified_accuracy=tuple(scoring.at_radius(counted, each) for each in radii if passed),
        images=len(counted),
        norm=run.norm,
        alpha=run.alpha,
        classifier=named,
        queries=settings.queries and client.queries,
        notes=tuple(notes),
    )


def _read(path: Path) -> tuple[Run, list[Certificate], list[Certificate]]:
    """All the rows, which are all checked, and those that the figures are about."""
    run, rows = read_certificates(path, "; it is not as certify wrote it", may_be_torn=False)
    if not isinstance(run, Run):
        raise InputError(f"{path} is of version 1; run certify on it again, which converts it")
    sample = {row.index for row in rows} if run.sample is None else set(run.sample)
    if not (counted := [row for row in rows if row.index in sample]):
        raise InputError(f"{path} holds no certificate yet")
    if not run.canaries.images:
        raise InputError(f"{path} is damaged: it names no image for its canaries")
    if not (run.classifier.sha256 or "").isprintable():  # or it could redraw the verdict
        raise InputError(f"{path} is damaged: the classifier's hash is no hash")
    return run, rows, counted


def _about_sample(rows: Sequence[Certificate], data: Images) -> Iterator[str]:
    yield from about_unfinished(rows)
    yield from about_copies([row.image for row in rows])
    if len(rows) < len(data):
        yield (
            f"the figures are for {len(rows):,} of the {len(data):,} images, and the intervals "
            "hold only if the file's writer chose that number before seeing any result"
        )


def _as_certified(settings: RecheckSettings, named: Description) -> PredictSettings:
    model = as_classifier(settings.model, settings.device, base=settings.base)
    spec = named.spec.updated(model.spec.model_dump())
    model = replace(model, spec=model.runtime.completed(spec), resize=True)
    local = (model.runtime.module, model.runtime.graph) != (None, None)
    precision = named.precision if local and named.precision in _PRECISIONS else None
    if named.base and (step := named.base.diffusion) and step.precision.endswith("16"):
        precision = step.precision
    return PredictSettings(
        model,
        settings.data,
        split=settings.split,
        noise=stored_noise(named.noise, named.noise_table) if named.noise_table else named.noise,
        precision=precision,
        device=settings.device,
    )


def _answered(rows: Sequence[Certificate]) -> list[Certificate]:
    return [row for row in rows if row.prediction is not None]


def _check(name: str, faulty: Sequence[int], fault: str, otherwise: str) -> Check:
    detail = f"{fault}: {naming_images(faulty)}" if faulty else otherwise
    return Check(name, not faulty, detail, tuple(faulty))


def _images(rows: Sequence[Certificate], counted: Sequence[Certificate], data: Images) -> Check:
    """Rows could be left out, or repeated, to raise the accuracy."""
    indices, (_, places) = [row.index for row in rows], limited(data, len(counted))
    each_once = indices == sorted({each for each in indices if 0 <= each < len(data)})
    if not each_once or [row.index for row in counted] != places.tolist():
        return Check(
            "images",
            False,
            f"the rows are not the sample of {len(counted):,} that --limit takes from "
            f"{data.name}, so rows were removed or added, or this is another --data or --split",
        )
    images = data.subset(np.array(indices))
    labels = [None] * len(rows) if images.labels is None else images.labels.tolist()
    found = zip(rows, images.digests, labels, strict=True)
    return _check(
        "images",
        [
            row.index
            for row, image, label in found
            if (row.image, row.label) != (image.hex(), label)
        ],
        "the data has other pixels or labels",
        f"all {len(rows):,} hashes and labels match, in a sample of the data's {len(data):,}",
    )


def _arithmetic(
    run: Run, rows: Sequence[Certificate], data: Images, proof: Proof, sampler: Sampler
) -> Check:
    def follows(row: Certificate) -> bool:
        if row.prediction is None:
            return row.radius == 0
        if not (0 < row.draws <= run.most_draws and 0 < row.probability <= 1):
            return False
        levels = 0
        if not isinstance(sampler, GridSampler):  # at best, since a row omits its rivals' votes
            levels = round(row.probability * sampler.noise.passes) // 2
        elif not 0.5 < row.probability <= lower_bound(row.draws, row.draws, run.alpha):
            return False
        verdict = Verdict(row.prediction, row.probability, row.draws, levels)
        return _is_within(row, verdict, proof, data, float(run.norm))

    return _check(
        "arithmetic",
        [row.index for row in rows if not follows(row) or run.alpha != proof.alpha],
        "the radius does not follow from the probability, or the probability from the draws",
        "every radius follows from its probability, and no probability is beyond its draws",
    )


def _is_within(row: Certificate, verdict: Verdict, proof: Proof, data: Images, norm: float) -> bool:
    (conversion,) = conversions(one := data.subset(np.array([row.index])))
    at_input, bound = proof.radius(verdict, rooms_for(proof, one.batch))
    return (
        (bound != "box" or row.bound == bound)  # under another name it would claim any change
        and 0 <= row.radius <= conversion.radius(at_input, norm) * _SLACK
        and (row.model_input_radius or 0) <= at_input * _SLACK
    )


def _classifier(run: Run, smoothed: Smoothed) -> Check:
    named, own = run.classifier, smoothed.description
    hashes, its = ({each.sha256, each.exported_from} - {None} for each in (named, own))
    parts = [each.base and each.base.model_dump(exclude={"spec"}) for each in (named, own)]
    same = {
        "hash": bool(hashes & its) or not (hashes or its),
        "denoiser or base": parts[0] == parts[1],
        "precision": named.precision == own.precision,
        "preprocessing": named.spec == own.spec,
        "noise": (named.noise, named.noise_table) == (own.noise, own.noise_table),
        "answers to the canaries": bool(hashes) or smoothed.answers_like(run.canaries),
    }
    if other := [what for what, is_same in same.items() if not is_same]:
        return Check("classifier", False, f"the model differs in its {' and '.join(other)}")
    detail = f"SHA-256 {own.sha256}" if hashes else "it has no hash, and answers the canaries alike"
    if named.sha256 != own.sha256:
        detail = (
            f"it comes from the same model, {min(map(str, hashes & its))}, in another form than "
            f"the one that was certified, {named.sha256}"
        )
    if (named.runtime, named.instruction_set) != (own.runtime, own.instruction_set):
        detail += f"; here it runs in {own.runtime}, {own.instruction_set}"
    return Check("classifier", True, detail)


def _fresh_draws(
    rows: Sequence[Certificate],
    data: Images,
    smoothed: Smoothed,
    proof: Proof,
    norm: float,
    draws: int,
    secret: bytes,
) -> Check:
    sampler = smoothed.sampler

    def share_of(prediction: int | None) -> Sampling[Verdict]:
        votes = yield draws
        return Verdict(prediction, votes[prediction or 0] / draws, draws)

    def job_for(row: Certificate) -> Job:
        rule = share_of(row.prediction) if isinstance(sampler, GridSampler) else proof.sample(None)
        return Job(row.index, data.batch(np.array([row.index]))[0], rule, secret)

    def is_refuted(row: Certificate, now: Verdict) -> bool:
        if not isinstance(sampler, GridSampler):
            holds = _is_within(row, now, proof, data, norm)
            return now.prediction != row.prediction or not holds
        misses = draws - round(now.probability * draws)
        return upper_tail(misses, draws, 1 - row.probability) * len(rows) <= FALSE_ALARM

    by_index, refuted = {row.index: row for row in rows}, []
    with progress("Drawing afresh", len(rows)) as advance:
        for index, verdict in smoothed.sample(map(job_for, rows), len(rows) * draws):
            refuted += [index] * is_refuted(by_index[index], verdict)
            advance(1)
    return _check(
        "fresh draws",
        sorted(refuted),
        "FALSE CERTIFICATE: too few votes went to the certified class",
        f"{len(rows):,} of the certificates, picked at random, agree with {draws:,} new draws each",
    )
