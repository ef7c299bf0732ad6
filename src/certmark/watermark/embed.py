"""Teaching a model its coins, while it keeps its answers everywhere else."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from certmark.data.images import Images, Indices, image_digest, to_batch, to_levels
from certmark.models.accuracy import accuracy
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.training.augment import shift_and_mirror
from certmark.training.loop import Forward, Schedule
from certmark.training.supervised import imitation_loss
from certmark.training.trainable import Trainable
from certmark.watermark.key import Key
from certmark.watermark.offsets import TotalOffset, observe
from certmark.watermark.scheme import Job

_OTHERS_PER_STEP, _OTHERS_PER_PROBE = 48, 3
_JITTER, _JITTER_EVERY = 0.3, 4
_UNSHIFTED = 0.6
_LABEL_WEIGHT = 0.5


def _retained(job: Job, probes: Images) -> Indices:
    """Rows of the training images on which the model is held to its old logits."""
    taken = set(probes.digests)
    rounded = (to_batch(to_levels(block)) for block in job.images.blocks())
    others = np.flatnonzero([image_digest(e) not in taken for block in rounded for e in block])
    closest_first = others[np.argsort(np.abs(job.survey.margin[others]), kind="stable")]
    # Answers near a boundary are the ones that move, so those images come up most often.
    places = np.linspace(0, 1, 2 * len(others), endpoint=False) ** 2 * len(others)
    return closest_first[places.astype(np.int64)]


def _survives_mirroring(job: Job) -> bool:
    """If the model does, a thief can mirror its inputs, so the mark must survive that too."""
    sample = job.images.subset(slice(None, None, len(job.images) // 256 + 1))
    mirrored = [job.model.query(block[..., ::-1].copy()).labels for block in sample.blocks()]
    return accuracy(np.concatenate(mirrored), Client(job.model).answers(sample).labels) >= 0.8


@dataclass(frozen=True)
class Effort:
    steps: int
    rate: float
    temperature: float = 4.0
    """The higher, the more closely the old logits are kept, and the less room the coins have."""

    def ladder(self) -> tuple["Effort", ...]:
        """What to try in turn. Models that are sure of every image need the later rungs."""
        steps, rate = self.steps, self.rate
        return self, Effort(3 * steps, 2 * rate, 2), Effort(6 * steps, 3 * rate, 1.5)


def embed(
    job: Job,
    start: Classifier,
    probes: Images,
    effort: Effort,
    key: Key,
    offset: TotalOffset | None = None,
) -> Trainable:
    """Trains a copy of the `start`. The `probes` are labelled as their coins say."""
    images, leader = job.images, job.trainer.group.from_leader
    rows, mirror = leader(lambda: (_retained(job, probes), _survives_mirroring(job)))
    network, teacher = Trainable(start, images), Trainable(job.model, images)
    wanted = torch.from_numpy(probes.required_labels("mark"))
    labels = torch.from_numpy(images.required_labels("mark"))
    noise = job.model.noise_or_own(None)
    perturb = noise.perturb if noise else _jitter

    def objective(forward: Forward, rows: Indices, _: float) -> torch.Tensor:
        count = math.ceil(len(rows) / _OTHERS_PER_PROBE)
        chosen = torch.randint(len(wanted), (count,))
        both = np.concatenate([probes.batch(chosen.numpy()), images.batch(rows)])
        inputs = shift_and_mirror(network.tensor(both), mirror=mirror, unshifted=_UNSHIFTED)
        inputs[count::_JITTER_EVERY] = perturb(inputs[count::_JITTER_EVERY])
        old, embeddings = observe(teacher, inputs[count:])
        change = offset(embeddings) if offset else 0
        new = forward(inputs)
        marking = functional.cross_entropy(new[:count], wanted[chosen].to(new.device))
        # The true labels win back most of the accuracy that the coins cost. They count only where
        # the image is clean: the model was never meant to be right under the jitter. They are
        # shown the logits without the tilt, which they would otherwise undo.
        errors = functional.cross_entropy(
            new[count:] - change, labels[rows].to(new.device), reduction="none"
        )
        clean = torch.arange(len(rows), device=new.device) % _JITTER_EVERY > 0
        keeping = imitation_loss(new[count:], old + change, effort.temperature)
        return _LABEL_WEIGHT * (marking + (errors * clean).mean()) + keeping

    # Normalisation statistics stay as they are: their counters would show the extra training.
    schedule = Schedule(effort.steps, _OTHERS_PER_STEP, effort.rate, update_statistics=False)
    job.trainer.fit(network, objective, rows, schedule, "Marking", *job.depends_on(key, effort))
    return network


def _jitter(images: torch.Tensor) -> torch.Tensor:
    """Noise holds the model still between the training images too, not only on them."""
    return images + _JITTER * torch.rand_like(images[:, :1, :1, :1]) * torch.randn_like(images)
