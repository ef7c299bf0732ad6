import math

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import equal_shift, kept_probability, noise_and_reference, reference

from certmark.stats.densities import Gaussian
from certmark.stats.radii import Radius

INF = math.inf
CASES = [
    *((name, 2, 784) for name in ("gaussian", "uniform", "two peaks", "triangle")),
    ("gaussian", 3, 150_528),
    ("uniform", 1.2, 3),
    ("uniform", 1.5, 150_528),
    ("uniform", INF, 12),
    ("laplace", 1, 150_528),
    ("laplace", 1.5, 3072),
    ("laplace", 2, 2),
    ("laplace", 40, 48),
    ("laplace", INF, 150_528),
    ("gennorm,beta=0.3", 2, 3072),
    ("gennorm,beta=0.75", 1, 3072),
    ("gennorm,beta=0.75", INF, 150_528),
    ("gennorm,beta=0.75", 2, 1),
    ("gennorm,beta=4", 1.5, 3072),
    ("gennorm,beta=4", 2, 3072),
    ("gennorm,beta=4", 3, 12),
    ("gennorm,beta=4", INF, 3072),
    ("gennorm,beta=60", INF, 784),
    ("pareto,beta=4", 1, 150_528),
    ("pareto,beta=4", 3, 3072),
    ("cauchy", 1.5, 3072),
    ("cauchy", INF, 1),
    ("two peaks", 1, 1),
    ("triangle", INF, 3072),
]
PROBABILITIES = st.sampled_from([0.51, 0.6, 0.999, 0.99999]) | st.floats(0.51, 0.9999)


def radius_for(name, norm, dimension):
    noise, _ = noise_and_reference(name)
    return Radius(noise.density, noise.sigma, norm, dimension)


@pytest.mark.parametrize("case", CASES, ids=str)
@settings(max_examples=15)
@given(PROBABILITIES, st.floats(0, 1), st.floats(0, 1), st.sampled_from([0, 0.03, 0.3, 0.8]))
def test_no_direction_flips_the_worst_classifier(case, probability, few, many, amount):
    name, norm, dimension = case
    first = round(dimension ** (few**2))
    groups = [(first, 1), (round((dimension - first) * many**4) * (amount > 0), amount)]
    length = sum(count * share**norm for count, share in groups) ** (1 / norm)
    radius = radius_for(*case).at(probability)
    diagonal = equal_shift(dimension, radius, norm)
    for shift in [(count, share * radius / length) for count, share in groups], diagonal:
        assert kept_probability(noise_and_reference(name)[1], shift, probability) > 0.5 - 1e-6


@pytest.mark.parametrize(
    "case", [each for each in CASES if each[2] == 3072 and "0.3" not in each[0]], ids=str
)
@pytest.mark.parametrize("probability", [0.6, 0.9, 0.99, 0.999])
def test_some_direction_flips_it_not_far_beyond(case, probability):
    name, norm, dimension = case
    bound = radius_for(*case)
    beyond = bound.at(probability) / (0.95 if bound.proved(probability)[1] == "corner" else 0.7)
    shifts = (equal_shift(pixels, beyond, norm) for pixels in (dimension, 1, 2, 3, 5, 8))
    distribution = noise_and_reference(name)[1]
    assert any(kept_probability(distribution, each, probability) < 0.5 for each in shifts)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_radius_grows_with_the_probability_and_scales_with_sigma(case):
    bound = radius_for(*case)
    probabilities = np.concatenate([np.linspace(0.5, 0.99, 300), 1 - np.geomspace(0.01, 1e-12, 50)])
    radii = [bound.at(each) for each in probabilities]
    assert radii == sorted(radii)
    assert 0 == bound.at(0) == radii[0] < bound.at(0.55) < bound.at(0.7) < bound.at(0.9)
    smaller = Radius(bound.density, bound.sigma / 8, bound.norm, bound.dimension)
    assert [8 * smaller.at(each) for each in probabilities] == pytest.approx(radii, rel=1e-12)


@given(st.sampled_from([1, 1.5, 2, 3, INF]), st.sampled_from([1, 784, 150_528]), PROBABILITIES)
def test_gaussian_noise_is_just_inside_the_worst_half_space(norm, dimension, probability):
    with mpmath.workdps(40):
        l2 = mpmath.sqrt(2) * mpmath.erfinv(2 * mpmath.mpf(probability) - 1)
        truth = min(l2, l2 / mpmath.sqrt(dimension) * mpmath.power(dimension, 1 / norm))
    assert truth * 0.9999 <= Radius(Gaussian(), 1, norm, dimension).at(probability) < truth


@pytest.mark.parametrize("name", ["laplace", "uniform", "gennorm,beta=1.5", "gennorm,beta=4"])
@given(PROBABILITIES)
def test_log_concave_noise_in_l1_is_just_inside_the_quantile(name, probability):
    truth = reference(name).ppf(probability)
    assert truth * 0.9999 <= radius_for(name, 1, 3072).at(probability) < truth


@given(st.floats(1, 6), st.floats(0.51, 0.9999))
def test_uniform_noise_in_three_pixels_is_just_inside_the_overlap_of_cubes(norm, probability):
    first, second = np.meshgrid(*[np.linspace(0, probability - 0.5, 300)] * 2)
    third = (1 - (1.5 - probability) / (1 - first) / (1 - second)).clip(0)
    truth = 2 * math.sqrt(3) * (first**norm + second**norm + third**norm).min() ** (1 / norm)
    assert truth * 0.995 <= radius_for("uniform", norm, 3).at(probability) <= truth


@pytest.mark.parametrize("name", ["laplace", "gennorm,beta=0.75", "gennorm,beta=4", "cauchy"])
@pytest.mark.parametrize("norm", [1, 2, INF])
def test_in_the_plane_the_worst_classifier_holds_just_inside_the_radius(name, norm):
    distribution, probability = reference(name), 0.9
    radius = radius_for(name, norm, 2).at(probability)

    def worst(length):
        """The classifier gives its class on the cells that the shift drains most."""
        for angle in np.linspace(0, math.pi / 4, 6):
            direction = np.array([math.cos(angle), math.sin(angle)])
            edges = [-np.inf, *(distribution.ppf(np.linspace(0.002, 0.998, 300)) + 0.001), np.inf]
            clean, moved = (
                np.outer(*(np.diff(distribution.cdf(edges - step)) for step in shift)).ravel()
                for shift in (np.zeros(2), length * direction / np.linalg.norm(direction, norm))
            )
            cells = np.argsort(moved / clean)
            yield moved[cells[: np.searchsorted(np.cumsum(clean[cells]), probability) + 1]].sum()

    assert min(worst(0.999 * radius)) > 0.5 > min(worst(radius / 0.65))


@pytest.mark.parametrize("case", CASES[:10], ids=str)
@given(st.floats(0.5, 0.9999))
@settings(max_examples=10)
def test_the_probability_for_a_radius_is_the_least_that_is_enough(case, probability):
    bound = radius_for(*case)
    radius = bound.at(probability)
    needed = bound.probability_for(radius)
    assert bound.at(needed) >= radius and needed <= probability + 1e-11
    assert bound.probability_for(1e9) > 1


def test_the_errors_of_sampler_and_pixels_come_off():
    ideal = Radius(Gaussian(), 1, 2, 100)
    assert Radius(Gaussian(), 1, 2, 100, 0.1).at(0.9) == pytest.approx(ideal.at(0.8))
    assert Radius(Gaussian(), 1, 2, 100, 0, 0.01).at(0.9) == pytest.approx(ideal.at(0.9) - 0.1)
