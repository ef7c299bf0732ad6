"""The loop that runs many images' stopping rules at once."""

from types import SimpleNamespace

import numpy as np
import pytest

from certmark.smoothing.engine import Job, sample_all
from certmark.stats.stopping import CertifyRule, Votes


def count(chunks):
    return [Votes({0: each.draws - each.seed % 3, 1: each.seed % 3}) for each in chunks]


def run(workers, most_open):
    """The verdicts, and the most images that were taken and not yet finished."""
    verdicts, held = {}, []

    def jobs():
        for index in range(30):
            held.append(index + 1 - len(verdicts))
            rule = CertifyRule(2000, 0.001, 0.5).sample(0)
            yield Job(index, np.zeros((1, 2, 2), np.float32), rule, b"secret")

    counter = SimpleNamespace(capacity=4096, room=4096, workers=workers, count=count)
    for index, verdict in sample_all(jobs(), counter, most_open):
        verdicts[index] = verdict
    return verdicts, max(held)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("most_open", [1, 7])
def test_images_are_left_for_other_ranks_and_get_the_same_verdicts(workers, most_open):
    verdicts, held = run(workers, None)
    assert held == len(verdicts) == 30
    assert run(workers, most_open) == (verdicts, most_open)
