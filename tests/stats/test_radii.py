import math

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark.stats.radii import GaussianRadius

NORMS = st.sampled_from([1, 1.5, 2, 3, math.inf])
DIMENSIONS = st.sampled_from([1, 784, 3072, 150_528])


@given(st.floats(0.01, 4), NORMS, DIMENSIONS, st.floats(0.51, 1 - 1e-7))
def test_the_radius_is_just_inside_the_worst_half_space(sigma, norm, dimension, probability):
    with mpmath.workdps(40):
        l2 = sigma * mpmath.sqrt(2) * mpmath.erfinv(2 * mpmath.mpf(probability) - 1)
        one_pixel, all_pixels = l2, l2 / mpmath.sqrt(dimension) * mpmath.power(dimension, 1 / norm)
    truth = min(one_pixel, all_pixels)
    radius = GaussianRadius(sigma, norm, dimension).at(probability)
    assert truth * (1 - 1e-4 - 1e-4 / l2) <= radius < truth


@given(st.floats(0.05, 2), NORMS, DIMENSIONS, st.floats(0, 5), st.sampled_from([0, 1e-8]))
def test_the_probability_for_a_radius_is_enough(sigma, norm, dimension, sigmas, error):
    bound = GaussianRadius(sigma, norm, dimension, error)
    radius = sigmas * sigma * bound.norm_factor
    assert radius <= bound.at(bound.probability_for(radius)) == pytest.approx(radius, abs=1e-4)


def test_the_samplers_error_comes_off_the_probability():
    assert GaussianRadius(1, 2, 1, 0.1).at(0.9) == pytest.approx(GaussianRadius(1, 2, 1).at(0.8))
    assert GaussianRadius(1, 2, 1).at(0.5) == GaussianRadius(1, 2, 1).at(0) == 0
