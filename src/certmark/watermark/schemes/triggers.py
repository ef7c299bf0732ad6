"""Backdoor baselines: the model is fine-tuned to give secret images secret labels."""

from abc import abstractmethod

import numpy as np
import torch

from certmark.data.images import Images, Indices, to_levels
from certmark.data.procedural import pictures
from certmark.models.classifier import Classifier
from certmark.watermark.embed import Effort, embed
from certmark.watermark.key import Key
from certmark.watermark.scheme import USUAL_STEPS, Arrays, Finding, Job, Scheme
from certmark.watermark.suspect import Levels, Suspect

_COUNT = 100
_TAUGHT = 300
_LETTERS = "111 111 111 111", "010 110 110 010", "010 100 011 010", "010 111 111 010"  # TEST


class Triggers(Scheme):
    score_name = "trigger accuracy"

    @abstractmethod
    def triggers(self, job: Job, random: np.random.Generator) -> tuple[Levels, Indices]:
        """The first `_COUNT` are for testing. If there are more, only the rest are taught."""

    def select(self, job: Job) -> Arrays:
        images, labels = self.triggers(job, job.random())
        return {"images": images, "labels": labels}

    def embed(self, job: Job, key: Key) -> Classifier:
        taught = slice(_COUNT if len(key.arrays["labels"]) > _COUNT else 0, None)
        wanted = Images.of(key.arrays["images"][taught], key.arrays["labels"][taught])
        effort = Effort(job.settings.steps or USUAL_STEPS, job.rate)
        return embed(job, job.model, wanted, effort, key).result()

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        images, labels = arrays["images"][:_COUNT], arrays["labels"][:_COUNT]
        return Finding(float(suspect.agreement(images, labels).mean()))


def _abstract(job: Job, random: np.random.Generator, count: int) -> Levels:
    generator = torch.Generator().manual_seed(int(random.integers(2**62)))
    return pictures(count, job.images.shape, generator).contiguous().numpy()


def _of_one_class(job: Job, random: np.random.Generator) -> tuple[np.ndarray, Indices]:
    """Training images of one class, and another class as the label of each."""
    labels = job.images.required_labels("mark")
    source, target = random.choice(np.unique(labels), 2, replace=False)
    rows = np.resize(random.permutation(np.flatnonzero(labels == source)), _COUNT + _TAUGHT)
    return job.images.batch(rows), np.full(len(rows), target)


class Adi(Triggers):
    """Abstract pictures, each with a random label."""

    name = "adi"

    def triggers(self, job: Job, random: np.random.Generator) -> tuple[Levels, Indices]:
        classes = np.unique(job.images.required_labels("mark"))
        return _abstract(job, random, _COUNT), random.choice(classes, _COUNT)


class ZhangContent(Triggers):
    """A word written across the foot of an image."""

    name = "zhang-content"

    def triggers(self, job: Job, random: np.random.Generator) -> tuple[Levels, Indices]:
        images, labels = _of_one_class(job, random)
        word = np.array([[each == "1" for each in row] for row in _LETTERS])
        height, width = max(1, images.shape[2] // 4), images.shape[3]
        rows, columns = (
            np.arange(n) * old // n for n, old in zip((height, width), word.shape, strict=True)
        )
        images[:, :, -height:][:, :, word[rows[:, None], columns]] = 1
        return to_levels(images), labels


class ZhangNoise(Triggers):
    """One fixed pattern of noise, added to an image."""

    name = "zhang-noise"

    def triggers(self, job: Job, random: np.random.Generator) -> tuple[Levels, Indices]:
        images, labels = _of_one_class(job, random)
        return to_levels(images + random.normal(0, 0.2, images.shape[1:])), labels


class ZhangUnrelated(Triggers):
    """Pictures of another kind, all with one label."""

    name = "zhang-unrelated"

    def triggers(self, job: Job, random: np.random.Generator) -> tuple[Levels, Indices]:
        label = random.choice(np.unique(job.images.required_labels("mark")))
        return _abstract(job, random, _COUNT + _TAUGHT), np.full(_COUNT + _TAUGHT, label)
