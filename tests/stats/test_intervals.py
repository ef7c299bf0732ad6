from functools import cache

import numpy as np
import pytest
from helpers import within
from scipy.stats import binom

from certmark.data.images import Images
from certmark.data.sampling import limited
from certmark.stats.binomial import lower_bound
from certmark.stats.intervals import TAIL, Intervals, anytime_lower_bound


@pytest.mark.parametrize("trials", [1, 20, 150])
@pytest.mark.parametrize("alpha", [0, 0.1])
def test_each_end_misses_with_chance_at_most_its_tail(trials, alpha):
    """Exactly, with false certificates as common as alpha allows."""
    counts, truths = np.arange(trials + 1), np.linspace(0, 1, 201)[:, None]
    chances = binom.pmf(counts, trials, seeming := truths + alpha * (1 - truths))
    low, high = np.array([Intervals().of(each, trials, alpha) for each in counts]).T
    assert (chances * (low > truths)).sum(1).max() <= TAIL
    assert 0.8 * TAIL < (chances * (high < seeming)).sum(1).max() <= TAIL + 1e-12
    unadjusted = np.array([Intervals().of(each, trials)[0] for each in counts])
    assert ((chances * (unadjusted > truths)).sum(1).max() > TAIL) == (alpha > 0)


@pytest.mark.parametrize("bound", [anytime_lower_bound, lower_bound])
@pytest.mark.parametrize("truth", [0.3, 0.9])
def test_only_the_anytime_bound_bears_a_look_after_every_trial(bound, truth):
    """Exactly: `alive` has the chance of each count among the paths that have not yet erred."""
    alive, needed = np.ones(1), 1
    for trials in range(1, 300):
        alive = np.convolve(alive, [1 - truth, truth])
        while needed <= trials and bound(needed, trials, 0.05) < truth:
            needed += 1
        alive[needed:] = 0
    assert 1 - alive.sum() > 0.015
    assert (1 - alive.sum() <= 0.05) == (bound is anytime_lower_bound)


def test_intervals_hold_for_a_sample_that_is_stratified_as_by_limit():
    random, rates, interval = np.random.default_rng(0), np.array([0.95, 0.9, 0.3]), Intervals().of
    ends = []
    for _ in range(1500):
        labels = random.integers(3, size=100)
        sample, _ = limited(Images.of(np.empty((100, 1, 1, 1)), labels), 40)
        ends.append((random.random(40) < rates[sample.labels]).sum())
    low, high = np.array([*map(cache(lambda held: interval(held, 40)), ends)]).T
    assert within((low > rates.mean()).sum(), 1500, TAIL)
    assert within((high < rates.mean()).sum(), 1500, TAIL)
