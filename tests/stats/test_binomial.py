import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark.stats.binomial import lower_bound, upper_tail


def exact_tail(votes, draws, probability):
    with mpmath.workdps(50):
        p = mpmath.mpf(probability)
        term = mpmath.binomial(draws, votes) * p**votes * (1 - p) ** (draws - votes)
        total = term
        for k in range(votes, draws):
            term *= (draws - k) * p / ((k + 1) * (1 - p))
            total += term
            if term < total * 1e-40:
                break
        return total


@given(st.sampled_from([1, 7, 100, 3001, 100_000]), st.floats(0.5, 1), st.floats(-30, -0.4))
def test_the_bound_errs_downwards_and_only_just(draws, share, log_alpha):
    votes, alpha = max(1, round(share * draws)), 10**log_alpha
    bound = lower_bound(votes, draws, alpha)
    assert exact_tail(votes, draws, bound) <= alpha < exact_tail(votes, draws, bound + 1e-9)


@given(st.integers(1, 900), st.floats(0.5, 1))
def test_the_tail_errs_upwards(draws, share):
    votes = max(1, round(share * draws))
    exact = exact_tail(votes, draws, 0.5)
    assert exact <= upper_tail(votes, draws, 0.5) == pytest.approx(float(exact), rel=1e-6)


def test_no_votes_or_no_alpha_show_nothing():
    assert lower_bound(0, 50, 0.1) == lower_bound(50, 50, 0) == 0


@pytest.mark.parametrize("draws", [1_000_000, 99_999_744, 595_350_704])
def test_the_bound_holds_where_scipys_inverse_is_too_high(draws):
    for alpha in 1e-5, 1.4e-5, 3e-4:
        assert exact_tail(draws - 999, draws, lower_bound(draws - 999, draws, alpha)) <= alpha
