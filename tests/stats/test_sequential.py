"""The chance that the running bound is ever too high, computed exactly."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from certmark.stats import sequential
from certmark.stats.sequential import Plan, RunningBound

TARGETS = 0.5, 0.84, 0.977


def chance_of_overstating(plan, probability):
    """Asks the bound what each count at each look would show alone, and follows every path."""
    alive, drawn = np.ones(1), 0
    for look, draws in enumerate(plan.looks):
        alive = np.convolve(alive, binom.pmf(range(draws - drawn + 1), draws - drawn, probability))
        drawn = draws
        for votes in range(draws, -1, -1):
            bound = RunningBound(plan)
            bound.observe(look, votes)
            if bound.value <= probability:
                break
            alive[votes] = 0
    return 1 - alive.sum()


@pytest.mark.parametrize("probability", [0.3, 0.4999, 0.6, 0.8399, 0.84, 0.9, 0.9769, 0.99])
@pytest.mark.parametrize("alpha", [0.001, 0.1])
def test_all_looks_together_keep_alpha(probability, alpha):
    assert alpha / 20 < chance_of_overstating(Plan.of(2000, alpha, TARGETS), probability) <= alpha


def test_the_check_notices_looks_that_do_not_share_alpha(monkeypatch):
    monkeypatch.setattr(sequential, "share_alpha", lambda alpha, looks, _: (alpha,) * len(looks))
    assert chance_of_overstating(Plan.of(2000, 0.001, TARGETS), 0.6) > 0.001


@given(st.integers(1, 10**9), st.floats(1e-12, 0.5), st.lists(st.floats(0.5, 1), max_size=4))
def test_every_band_spends_alpha_at_most(draws, alpha, targets):
    plan = Plan.of(draws, alpha, targets)
    assert plan.looks[-1] == draws and list(plan.looks) == sorted(set(plan.looks))
    for band in plan.bands:
        assert len(band.alphas) == len(plan.looks)
        assert math.fsum(band.alphas) <= alpha * (1 + 1e-12)


def test_a_higher_band_counts_only_once_the_lower_ones_are_cleared():
    plan = Plan((100,), (sequential.Band(0.6, (0.0,)), sequential.Band(1.0, (0.1,))))
    assert plan.best_possible() == 0
