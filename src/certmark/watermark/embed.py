"""Teaching a model its coins, while it keeps its answers everywhere else."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from certmark.data.images import Images, Indices, image_digest, to_batch, to_levels
from certmark.models.accuracy import accuracy
from certmark.models.classifier import Classifier
from certmark.noise import parse_noise
from certmark.team import current_team
from certmark.training.augment import shift_and_mirror
from certmark.training.checkpoint import Checkpoint
from certmark.training.loop import Forward, Schedule, fit
from certmark.training.supervised import imitation_loss
from certmark.training.trainable import Trainable

_PROBES_PER_STEP = 16
_OTHERS_PER_STEP = 48
_TEMPERATURE = 4.0
_UNSHIFTED = 0.6
_LABEL_WEIGHT = 0.5


@dataclass(frozen=True)
class Lesson:
    probes: Images
    """Labelled as their coins say."""
    retained: Indices
    """Rows of the training images on which the model is held to its old logits."""
    mirror: bool

    @staticmethod
    def of(classifier: Classifier, images: Images, probes: Images, margin: np.ndarray) -> "Lesson":
        taken = set(probes.digests)
        rounded = (
            image_digest(image) for block in images.blocks() for image in to_batch(to_levels(block))
        )
        others = np.flatnonzero([each not in taken for each in rounded])
        closest_first = others[np.argsort(np.abs(margin[others]), kind="stable")]
        # Answers near a boundary are the ones that move, so those images come up most often.
        places = np.linspace(0, 1, 2 * len(others), endpoint=False) ** 2 * len(others)
        return Lesson(
            probes, closest_first[places.astype(np.int64)], _survives_mirroring(classifier, images)
        )


def _survives_mirroring(classifier: Classifier, images: Images) -> bool:
    """If the model does, a thief can mirror its inputs, so the mark must survive that too."""
    sample = images.subset(slice(None, None, len(images) // 256 + 1))
    mirrored = [classifier.query(block[..., ::-1].copy()).labels for block in sample.blocks()]
    return accuracy(np.concatenate(mirrored), classifier.labels(sample)) >= 0.8


def embed(
    classifier: Classifier,
    images: Images,
    lesson: Lesson,
    *,
    steps: int,
    rate: float,
    checkpoint: Checkpoint,
    seed: int | None,
) -> Trainable:
    network, teacher = Trainable(classifier, images), Trainable(classifier, images)
    wanted = torch.from_numpy(lesson.probes.required_labels("mark"))
    labels = torch.from_numpy(images.required_labels("mark"))
    noise = (
        parse_noise(classifier.card.noise) if classifier.card and classifier.card.noise else None
    )
    probes_per_step = -(-_PROBES_PER_STEP // current_team().size)

    def objective(forward: Forward, rows: Indices) -> torch.Tensor:
        chosen = torch.randint(len(wanted), (probes_per_step,))
        both = network.tensor(
            np.concatenate([lesson.probes.batch(chosen.numpy()), images.batch(rows)])
        )
        both = shift_and_mirror(both, mirror=lesson.mirror, unshifted=_UNSHIFTED)
        if noise:  # a hardened model must keep its answers under noise as well
            both[probes_per_step::2] = noise.perturb(both[probes_per_step::2])
        with torch.no_grad():
            old = teacher(both[probes_per_step:])
        new = forward(both)
        on_probes, on_others = new[:probes_per_step], new[probes_per_step:]
        # The true labels of the other images win back most of the accuracy that the coins cost.
        from_labels = functional.cross_entropy(on_probes, wanted[chosen].to(new.device))
        from_labels = from_labels + functional.cross_entropy(on_others, labels[rows].to(new.device))
        return _LABEL_WEIGHT * from_labels + imitation_loss(on_others, old, _TEMPERATURE)

    # Normalisation statistics stay as they are: their counters would show the extra training.
    schedule = Schedule(steps, _OTHERS_PER_STEP, rate, update_statistics=False)
    fit(
        network,
        objective,
        lesson.retained,
        schedule,
        task="Marking",
        checkpoint=checkpoint,
        seed=seed,
    )
    return network
