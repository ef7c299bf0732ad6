import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from certmark.stats.radii.envelope import worst_sums


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.integers(1, 3))
def test_no_split_of_the_budget_costs_more_even_if_costs_fall(costs, pixels):
    sums = worst_sums(np.arange(1.0, 5), np.array(costs), pixels)
    for quarters in itertools.product(range(17), repeat=pixels):
        if sum(quarters) in (4, 8, 12, 16):
            total = sum(costs[max(0, each - 1) // 4] for each in quarters)
            assert total <= sums[sum(quarters) // 4 - 1] + 1e-12
