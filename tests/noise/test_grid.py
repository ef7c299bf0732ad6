import numpy as np
import pytest
import torch
from oracles import noise_and_reference
from scipy.stats import chisquare

from certmark import InputError
from certmark.noise import parse_noise
from certmark.noise.grid import GridSampler, grid_levels

NOISES = [
    ("gaussian", 0.004),
    *((name, 0.25) for name in ("gaussian", "laplace", "uniform", "cauchy", "pareto,beta=4")),
    ("gennorm,beta=0.75", 0.25),
    ("two peaks", 1.0),
]


def draw(sigma, image, count, seed=0, name="gaussian"):
    noisy = np.empty((count, *image.shape), np.float32)
    GridSampler(noise_and_reference(name, sigma)[0]).fill(noisy, image, seed)
    return noisy


def fits(levels, centre, name, sigma, rarest):
    ideal = noise_and_reference(name, sigma)[1]
    inverse = getattr(ideal, "ppf", None) or ideal.icdf
    chances = np.concatenate([[rarest], np.linspace(0.01, 0.99, 150), [1 - rarest]])
    edges = np.array([-np.inf, *np.unique(np.rint(centre + 255 * inverse(chances))) + 0.5, np.inf])
    expected = np.diff(ideal.cdf((edges - centre) / 255)) * len(levels)
    possible = expected > 0
    return chisquare(np.histogram(levels, edges)[0][possible], expected[possible]).pvalue > 1e-4


@pytest.mark.parametrize(("name", "sigma"), NOISES)
@pytest.mark.parametrize("pixel", [np.uint8(0), np.uint8(200), np.float32(0.3014)])
def test_draws_follow_the_rounded_noise(name, sigma, pixel):
    levels = np.rint(draw(sigma, np.full((1, 1, 7), pixel), 80_000, name=name).ravel() * 255)
    assert fits(levels, float(pixel) * (1 if pixel.dtype == np.uint8 else 255), name, sigma, 7e-4)


@pytest.mark.parametrize(("name", "sigma"), NOISES)
def test_so_does_the_noise_for_training(name, sigma):
    torch.manual_seed(0)
    noisy = noise_and_reference(name, sigma)[0].perturb(torch.zeros(30_000))
    assert fits(np.rint(noisy.numpy() * 255), 0, name, sigma, 0.003)


@pytest.mark.parametrize("pixel", [np.uint8(0), np.uint8(255), np.float32(0.3014)])
def test_the_far_tails_are_cut_at_the_same_place_for_every_image(pixel):
    noisy = draw(10, np.full((1, 1, 1), pixel), 5000, name="cauchy")
    assert np.rint(255 * np.array([noisy.min(), noisy.max()])).tolist() == [-31744, 31999]


@pytest.mark.parametrize("pixel", [np.uint8(3), np.float32(0.0007), np.float32(0.7771)])
def test_no_low_bit_tells_of_the_clean_image(pixel):
    noisy = draw(0.05, np.full((1, 2, 2), pixel), 5000)
    from_integers = np.rint(noisy * 255).astype(np.int16) / np.float32(255)
    assert noisy.tobytes() == from_integers.tobytes()


def test_pixels_and_seeds_are_independent():
    first, second = (
        draw(0.25, np.zeros((1, 1, 9), np.uint8), 40_000, seed).reshape(-1, 9) for seed in (1, 2)
    )
    correlations = np.corrcoef(np.hstack([first, second]).T) - np.eye(18)
    assert np.abs(correlations).max() < 0.025


def test_floats_count_as_8_bit_only_on_the_grid():
    levels = np.arange(256, dtype=np.float32)
    for scaled in levels / 255, levels * np.float32(1 / 255):
        assert grid_levels(scaled).tolist() == levels.tolist()
    assert grid_levels(np.float32([0.5])) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("gaussian", "write it as gaussian:0.5"),
        ("gaussian:nan", "cannot read"),
        ("gaussian:0.5,beta=2", "cannot read"),
        ("gaussian:0,5", "cannot read"),
        ("gennorm:0.5", "gennorm:0.5,beta=4"),
        ("gennorm:0.5,beta=0", "from 0.1 to 1000"),
        ("gaussian:0", "from 0.001 to 10"),
        ("laplace:64", "from 0.001 to 10"),
        ("pareto:0.5,beta=2", "no variance"),
        ("splitting:0.001", "too small"),
        ("pink:1", "unknown noise"),
    ],
)
def test_bad_noise_is_refused(text, reason):
    with pytest.raises(InputError, match=reason):
        parse_noise(text)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" GenNorm: .50, Beta = 4.0", "gennorm:0.5,beta=4"),
        ("gennorm:0.5,beta=2", "gaussian:0.5"),
        ("gennorm:1,β=1", "laplace:1.0"),
        ("pareto:0.25,beta=10", "pareto:0.25,beta=10"),
        ("SPLITTING:1", "splitting:1.0"),
    ],
)
def test_each_noise_has_one_name(typed, name):
    assert str(parse_noise(typed)) == name
    assert parse_noise(name) == parse_noise(typed)
