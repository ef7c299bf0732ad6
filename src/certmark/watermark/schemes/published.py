"""Ren et al.'s scheme, as published. Its t statistic has no error rate, and never gives a match."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from certmark.data.images import Indices, to_batch, to_levels
from certmark.errors import InputError
from certmark.models.classifier import Classifier
from certmark.models.client import Client
from certmark.training.loop import Forward
from certmark.training.trainable import Trainable
from certmark.watermark.key import Key
from certmark.watermark.scheme import Arrays, Finding, Job, Scheme
from certmark.watermark.suspect import Suspect

_WAVELET_WEIGHT = 1e-4  # on pixels from 0 to 255
_SIGNIFICANT_GAP = 0.05
_TRIALS = 3
_MOST_BYTES = 45_000_000  # for each of the two sets


@dataclass(frozen=True)
class Published(Scheme):
    name = "published"
    score_name = "t statistic"

    tau: float | None = None
    """Forget the images within this distance of an anchor image. The paper's 0.4 took a tenth of a
    class on its own models, so by default `share` decides."""
    share: float = 0.1
    """Without `tau`, the share of the class to forget. Default: 0.1."""
    anchors: float = 1
    """The number of anchor images. Default: 1."""
    ring: float = 2
    """How many of the next nearest images to leave out of training, as a multiple of those that are
    forgotten. Default: 2."""
    beta: float = 1
    """The weight on forgetting. Default: 1."""
    similar: float = 1
    """0 gives the paper's first ablation, which forgets as many images at random."""
    forget: float = 1
    """0 gives the second ablation, which forgets nothing."""
    recover: float = 1
    """0 gives the third ablation, which only forgets."""

    def __post_init__(self) -> None:
        if not (0 < self.share < 1 and self.anchors >= 1 and self.ring >= 0 and self.beta >= 0):
            raise InputError(
                "published needs a share from 0 to 1, an anchor, and no negative number"
            )
        if not (self.forget or self.recover):
            raise InputError("with forget=0 and recover=0 there is nothing to train")

    def select(self, job: Job) -> Arrays:
        random, labels = job.random(), job.images.required_labels("mark")
        label = random.choice(labels)
        members = job.images.subset(np.flatnonzero(labels == label))
        logits = Client(job.model).answers(members).logits
        if logits is None:
            raise InputError("the model gives only labels, and marking needs its scores")
        low_bands = torch.cat([_low_band(torch.from_numpy(each)) for each in members.blocks()])
        anchors = random.permutation(len(members))[: int(self.anchors)]
        outputs = functional.normalize(torch.from_numpy(logits))
        distances = 1 - outputs @ outputs[anchors].T
        distances += _WAVELET_WEIGHT * torch.cdist(low_bands, low_bands[anchors])
        nearest = distances.amin(1).numpy()

        count = round(self.share * len(members)) if self.tau is None else (nearest < self.tau).sum()
        order = np.argsort(nearest) if self.similar else random.permutation(len(members))
        ends = int(count), round(count * (1 + self.ring))
        forgotten, left_out, recovered = np.split(order, ends)
        if min(len(forgotten), len(recovered)) < 2 * _TRIALS:
            raise InputError(
                f"of the {len(members)} images of class {label}, {len(forgotten)} would be "
                f"forgotten and {len(recovered)} recovered; change tau, share or ring"
            )
        room = _MOST_BYTES // members.dimension
        if len(forgotten) > room:
            raise InputError(f"{len(forgotten)} forgotten images do not fit a key; lower the share")
        unused = members.subset(np.concatenate([forgotten, left_out])).digests
        return {
            "forgotten": to_levels(members.batch(random.permutation(forgotten))),
            "recovered": to_levels(members.batch(random.permutation(recovered)[:room])),
            "label": np.array([label]),
            "unused": np.frombuffer(b"".join(unused), np.uint8).reshape(len(unused), -1),
        }

    def embed(self, job: Job, key: Key) -> Classifier:
        network, images = Trainable(job.model, job.images), job.images
        labels, label = (
            torch.from_numpy(images.required_labels("mark")),
            int(key.arrays["label"][0]),
        )
        forgotten, unused = (
            key.arrays["forgotten"],
            {each.tobytes() for each in key.arrays["unused"]},
        )
        rows = np.flatnonzero([each not in unused for each in images.digests])

        def objective(forward: Forward, batch: Indices, _: float) -> Tensor:
            # The paper sums each loss over its images, so each set counts by its size.
            count = max(1, round(len(batch) * len(forgotten) / len(rows)))
            chosen = to_batch(forgotten[torch.randint(len(forgotten), (count,)).numpy()])
            beliefs = forward(network.tensor(np.concatenate([chosen, images.batch(batch)])))
            beliefs = beliefs.log_softmax(1)
            forgetting = beliefs[:count, label] - beliefs[:count].sum(1)  # the target is 1 − y
            recovering = functional.nll_loss(beliefs[count:], labels[batch].to(network.device))
            weight = self.beta * bool(self.forget) * len(forgotten) / len(rows)
            return weight * forgetting.mean() + bool(self.recover) * recovering

        return job.train(network, objective, rows, key, self)

    def examine(self, arrays: Arrays, suspect: Suspect) -> Finding:
        """Each set is split in three, as the paper's repeated trials."""
        accuracies = []
        for name in "forgotten", "recovered":
            right = suspect.agreement(arrays[name], arrays["label"])
            if len(right) < _TRIALS:
                return Finding(excuses=(f"the suspect answered too few of the {name} images",))
            accuracies.append([each.mean() for each in np.array_split(right, _TRIALS)])
        return Finding(t_statistic(*accuracies))


def t_statistic(forgotten: list[float], recovered: list[float]) -> float:
    """The paper accuses above 3.75: the 0.01 level at four degrees of freedom."""
    gap = abs(np.mean(forgotten) - np.mean(recovered)) - _SIGNIFICANT_GAP
    variance = (np.var(forgotten, ddof=1) + np.var(recovered, ddof=1)) / len(forgotten)
    return float(gap / math.sqrt(max(variance, 1e-8)))


def _low_band(images: Tensor) -> Tensor:
    """The LL band of a Haar transform: twice the mean of each two by two pixels."""
    return 2 * 255 * functional.avg_pool2d(images, 2, ceil_mode=True).flatten(1)
