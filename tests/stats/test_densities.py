import mpmath
import numpy as np
import pytest
from oracles import noise_and_reference

from certmark.noise.grid import GridSampler
from certmark.stats.radii import cells


def exact_tail(name, x):
    family, _, shape = name.partition(",beta=")
    beta = mpmath.mpf(float(shape or 1))
    if family == "gennorm":
        scale = mpmath.sqrt(mpmath.gamma(1 / beta) / mpmath.gamma(3 / beta))
        return mpmath.gammainc(1 / beta, (x / scale) ** beta, regularized=True) / 2
    if family == "pareto":
        return (1 + x / mpmath.sqrt((beta - 1) * (beta - 2) / 2)) ** -beta / 2
    return {
        "gaussian": mpmath.ncdf(-x),
        "laplace": mpmath.exp(-mpmath.sqrt(2) * x) / 2,
        "uniform": max(0, 1 - x / mpmath.sqrt(3)) / 2,
        "cauchy": mpmath.acot(x) / mpmath.pi,
    }[family]


NAMES = [
    *("gaussian", "laplace", "uniform", "cauchy", "pareto,beta=2.1", "pareto,beta=900"),
    *(f"gennorm,beta={beta}" for beta in (0.1, 0.75, 1.5, 2.25, 4, 30, 1000)),
]


@pytest.mark.parametrize("name", NAMES)
def test_the_margins_on_cells_cover_their_true_error(name):
    density = noise_and_reference(name)[0].density
    edges = cells._knots(density)
    edges = edges[edges >= 0][:: 5 if name.endswith("=1000") else 1]  # mpmath is slow there
    masses, errors = cells._masses(density, edges)
    with mpmath.workdps(60):
        tails = [exact_tail(name, mpmath.mpf(edge)) for edge in edges]
        missed = [abs(a - b - mass) for a, b, mass in zip(tails, tails[1:], masses, strict=False)]
    assert (np.array(missed, float) <= errors).all()
    assert errors.sum() < 1e-10


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sigma", [0.001, 0.25, 10])
def test_the_samplers_stated_error_covers_each_threshold(name, sigma):
    sampler = GridSampler(noise_and_reference(name, sigma)[0])
    assert (sampler.thresholds[1:] >= sampler.thresholds[:-1]).all()
    each = sampler.error(1) / (len(sampler.thresholds) + 2)
    with mpmath.workdps(40):
        for level in np.unique(np.geomspace(1, sampler.reach, 60).round().astype(int)).tolist():
            ideal = exact_tail(name, (level - mpmath.mpf(0.5)) / 255 / sigma)
            assert (
                abs(mpmath.mpf(int(sampler.thresholds[sampler.reach - level])) / 2**64 - ideal)
                < each
            )
        beyond = exact_tail(name, (sampler.reach + mpmath.mpf(0.5)) / 255 / sigma)
    assert sampler.limits is not None or beyond < each


@pytest.mark.parametrize("name", [*NAMES, "two peaks", "triangle"])
def test_density_tail_and_quantile_agree(name):
    density = noise_and_reference(name)[0].density
    tails = np.linspace(0.49, 0.01, 50)
    distances = density.distance_for(tails)
    assert density.tail(distances) == pytest.approx(tails, rel=1e-9)
    slopes = (density.tail(distances * 0.99999) - density.tail(distances * 1.00001)) / distances
    assert np.ptp(np.log(slopes) - density.log_density(distances)) < 1e-4
