"""`audit_privacy`: whether a model's answers tell which images it was trained on.

The attacks are Song, Shokri and Mittal's: a threshold on the confidence in the true class, or on
the entropy. Each threshold is chosen on half of the images, and judged on the other half.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import log_softmax, logsumexp

from certmark.attacks.results import Share
from certmark.data.images import Images
from certmark.data.provenance import appears_in
from certmark.errors import InputError
from certmark.models.accuracy import accuracy
from certmark.models.answers import Answers
from certmark.models.classifier import Classifier
from certmark.models.client import Client, sharing_budget
from certmark.models.loading import as_classifier
from certmark.noise import Noise, parse_noise, sampler_for
from certmark.progress import progress
from certmark.randomness import derive_seed, new_secret
from certmark.settings import job
from certmark.settings.evaluation import FEWEST_AUDITED, AuditPrivacySettings
from certmark.smoothing.engine import Job
from certmark.smoothing.smoothed import Smoothed, queries_for_checks
from certmark.stats.binomial import interval
from certmark.stats.stopping import Sampling, Verdict

Scores = NDArray[np.float64]

_FALSE_POSITIVES = 0.01


@dataclass(frozen=True)
class Rate:
    value: Share
    interval: tuple[Share, Share]
    """At 95% confidence."""

    @staticmethod
    def of(outcomes: NDArray[np.bool_]) -> "Rate":
        return Rate(float(outcomes.mean()), interval(int(outcomes.sum()), len(outcomes)))


@dataclass(frozen=True)
class Attack:
    signal: str
    success: Rate
    """Of guesses on as many members as others. One half is chance."""
    true_positives: Rate
    """At the threshold that gave 1% false positives on the images that chose it."""
    false_positives: Rate
    """What that threshold gave on the others."""


@dataclass(frozen=True)
class Audit:
    name: str
    noise: str | None
    member_accuracy: Share
    accuracy: Share
    attacks: Annotated[tuple[Attack, ...], Field(min_length=1)]


@dataclass(frozen=True)
class AuditPrivacyResult:
    models: tuple[Audit, ...]
    images: int
    """How many images were taken from each split. Half of them choose the thresholds."""
    notes: tuple[str, ...]
    queries: int | None = None
    """The images that were sent, to URLs or under a budget."""


@job(AuditPrivacySettings)
def audit_privacy(settings: AuditPrivacySettings) -> AuditPrivacyResult:
    """Measure how well a model's answers reveal which images it was trained on.

    This is the membership inference attack of Song, Shokri and Mittal (2019). `model` must have
    been trained on the train split of `data`, and not on its test split. Any `substitute` and
    `hardened` models are attacked too. `queries` limits the images sent to `model`, or to all the
    URLs together.
    """
    device, draws = settings.device, settings.draws
    noise, queries = settings.noise, settings.queries
    original = as_classifier(settings.model, device)
    plain = {"original": original}
    if settings.substitute is not None:
        plain["substitute"] = as_classifier(settings.substitute, device)
    subjects: list[tuple[str, Classifier, Noise | None]] = [(*each, None) for each in plain.items()]
    if noise is not None:
        subjects += [(f"smoothed {name}", each, parse_noise(noise)) for name, each in plain.items()]
    for each in (as_classifier(each, device) for each in settings.hardened):
        if each.card is None or (own := each.card.trained_noise()) is None:
            raise InputError("--hardened takes a model made by `harden`; for others, give --noise")
        kind = "substitute" if each.card.substitute_for else "original"
        subjects.append((f"hardened {kind}", each, own))

    source, secret = original.open_data(settings.data), new_secret("privacy", settings.seed)
    if "train" not in source.splits or not {"test", "val"} & set(source.splits):
        raise InputError("--data needs a train split, the members, and a test split of others")
    training = source.load("train", ())
    others = source.fitted_to(training).load(None, ("test", "val"))
    count = min(settings.limit, len(training), len(others)) // 2 * 2
    if count < FEWEST_AUDITED:
        raise InputError(f"too little data: each split needs {FEWEST_AUDITED} labelled images")
    random = np.random.default_rng(derive_seed(secret))
    groups = [
        each.subset(random.permutation(len(each))[:count]).cached() for each in (training, others)
    ]
    for group in groups:
        group.required_labels("audit-privacy")

    clients = sharing_budget([each for _, each, _ in subjects], queries)
    runs = [
        (name, client, noise) for (name, _, noise), client in zip(subjects, clients, strict=True)
    ]
    paid, images = [run for run in runs if run[1].pays], 2 * count
    costs = (
        images * draws + queries_for_checks(c, training.dimension, images) if n else images
        for _, c, n in paid
    )
    meter = paid[0][1].meter if paid else None
    if meter is not None:
        meter.require_room(sum(costs), "--limit")
    audits = tuple(_audit(*run, groups, draws, secret) for run in runs)
    notes = ["these attacks are simple ones: if they fail, a stronger one may not"]
    record = original.card.training_record if original.card else ()
    if record and not appears_in(record, training):
        notes.append("the model's file does not recognise the train split as its training images")
    return AuditPrivacyResult(audits, count, tuple(notes), meter.sent if meter else None)


def attack(signal: str, members: Scores, others: Scores) -> Attack:
    """Guesses "member" above a threshold. The first half of each group chooses it."""
    (known_in, new_in), (known_out, new_out) = (
        np.array_split(each, 2) for each in (members, others)
    )
    thresholds = np.unique([-np.inf, *known_in, *known_out])
    missed, cleared = (
        np.searchsorted(np.sort(each), thresholds, "right") for each in (known_in, known_out)
    )
    best = thresholds[np.argmax(cleared - missed)]
    strict = np.quantile(known_out, 1 - _FALSE_POSITIVES, method="inverted_cdf")
    right = np.concatenate([new_in > best, new_out <= best])
    return Attack(signal, Rate.of(right), Rate.of(new_in > strict), Rate.of(new_out > strict))


def _audit(
    name: str,
    client: Client,
    noise: Noise | None,
    groups: Sequence[Images],
    draws: int,
    secret: bytes,
) -> Audit:
    shape = client.model.spec.input_shape or groups[0].shape
    if shape != groups[0].shape:
        raise InputError(f"the {name} takes images of another shape than the original")
    client.expect(groups[0])
    smoothed = None if noise is None else Smoothed(client, sampler_for(noise), shape)
    accuracies, signals = [], []
    for number, images in enumerate(groups):
        if smoothed is None:
            answers = client.answers(images)
        else:
            answers = _votes(smoothed, images, draws, secret + bytes([number]))
        client.check_labels(images, None if smoothed else answers.labels)
        labels = images.required_labels("audit-privacy")
        accuracies.append(accuracy(answers.labels, labels))
        signals.append(dict(_signals(answers, labels)))
    attacks = tuple(attack(each, signals[0][each], signals[1][each]) for each in signals[0])
    return Audit(name, str(noise) if noise else None, accuracies[0], accuracies[1], attacks)


def _signals(answers: Answers, labels: NDArray[np.int64]) -> Iterator[tuple[str, Scores]]:
    if answers.logits is None:
        yield "correctness", (answers.labels == labels).astype(np.float64)
        return
    logits = answers.logits.astype(np.float64)
    is_true = np.arange(logits.shape[1]) == labels[:, None]
    # As log odds, since the probabilities of a confident model round to 1.
    yield "confidence", logits[is_true] - logsumexp(np.where(is_true, -np.inf, logits), 1)
    beliefs = log_softmax(logits, 1)
    yield "entropy", (np.exp(beliefs) * beliefs).sum(1)


def _votes(smoothed: Smoothed, images: Images, draws: int, secret: bytes) -> Answers:
    tallies: dict[int, dict[int, int]] = {}

    def sample(index: int) -> Sampling[Verdict]:
        tallies[index] = yield draws
        return Verdict(None, 0.0, draws)

    pixels = (image for block in images.blocks() for image in block)
    jobs = (Job(index, image, sample(index), secret) for index, image in enumerate(pixels))
    with progress("Smoothing", len(images)) as advance:
        for _ in smoothed.sample(jobs, len(images) * draws):
            advance(1)
    largest = max(images.required_labels("audit-privacy").max(), *map(max, tallies.values()))
    counts = np.zeros(
        (len(images), max(smoothed.client.model.classes or 2, largest + 1)), np.float32
    )
    for index, votes in tallies.items():
        counts[index, list(votes)] = list(votes.values())
    return Answers(counts.argmax(1), np.log(counts + 0.5 / counts.shape[1]))
