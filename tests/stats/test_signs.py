import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark.stats.signs import log10_tail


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
