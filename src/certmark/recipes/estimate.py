"""What jobs will cost, from a timing of each network on this device."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from certmark.data.images import Images, Shape
from certmark.devices import choose_device
from certmark.estimates import Estimate
from certmark.estimates.rehearsal import Rehearsal
from certmark.estimates.steps import TimedTrainer
from certmark.recipes.lab import Job, Lab
from certmark.training.hyperparameters import RATE_FROM_SCRATCH, Hyperparameters
from certmark.training.supervised import new_classifier, teach

_SECONDS_FOR_ANY_JOB = 1.5


def estimate(jobs: Sequence[Job], lab: Lab, *, trains: bool) -> Estimate:
    """Only if it `trains` each network for a few steps does it know the memory."""
    counts: Counter[tuple[str, Shape]] = Counter()
    device, chosen = choose_device(lab.device), Hyperparameters(1, RATE_FROM_SCRATCH, None, False)
    with Rehearsal() as rehearsal:
        for each in (each for job in jobs for each in job.passes(lab)):
            counts[each.arch, lab.open(each.data).train.shape] += round(each.images)
        for (arch, shape), count in counts.items():
            images = Images.of(np.zeros((64, *shape), np.uint8), np.arange(64) % 10)
            model = new_classifier(arch, images, 10, b"", device)
            rehearsal.passes(model, shape, count)
            if trains:
                teach(model, images, chosen, TimedTrainer(device, rehearsal=rehearsal))
        seconds = round(rehearsal.seconds + _SECONDS_FOR_ANY_JOB * len(jobs)) if jobs else 0
        return Estimate(seconds, 0, rehearsal.megabytes if trains else None)
