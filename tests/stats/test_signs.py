import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark.stats.signs import log10_tail, spread


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=1, max_size=11))
def test_the_tail_is_that_of_all_sign_patterns(units):
    weights, heads = map(np.array, zip(*units, strict=True))
    sums = np.array(list(itertools.product([-1, 1], repeat=len(units)))) @ weights
    exact = math.log10(np.mean(sums >= np.where(heads, 1, -1) @ weights))
    assert exact <= log10_tail(weights, heads) <= exact + 1e-6


@pytest.mark.parametrize("wrong", [0, 1, 300, 2048])
def test_tails_below_the_smallest_float_stay_exact(wrong):
    patterns = sum(math.comb(4096, k) for k in range(wrong + 1))
    exact = math.log10(patterns) - 4096 * math.log10(2)
    assert exact <= log10_tail(np.ones(4096, int), np.arange(4096) >= wrong) <= exact + 1e-6


def test_many_sets_of_coins_get_the_tails_that_each_would_alone():
    random = np.random.default_rng(0)
    weights, heads = random.integers(-8, 9, 60), random.random((20, 60)) < 0.5
    assert log10_tail(weights, heads).tolist() == [log10_tail(weights, each) for each in heads]


@pytest.mark.parametrize("most", [1, 8])
def test_the_spread_of_innocent_models_is_standard(most):
    weights = 3 * np.random.default_rng(0).integers(1, most + 1, 400)
    shown = spread(weights, np.ones(400, bool))
    z, chance = np.array(shown.z), np.array(shown.chance)
    assert [chance.sum(), chance @ z, chance @ z**2] == pytest.approx([1, 0, 1], abs=0.01)
    assert shown.suspect == pytest.approx(weights.sum() / np.linalg.norm(weights))
    assert spread(0 * weights, weights > 0) is None
