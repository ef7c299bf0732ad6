import mpmath
import numpy as np
import pytest
from scipy.stats import chisquare, norm

from certmark import InputError
from certmark.noise import Gaussian, parse_noise
from certmark.noise.grid import GridSampler, grid_levels


def draw(sigma, image, count, seed=0):
    noisy = np.empty((count, *image.shape), np.float32)
    GridSampler(Gaussian(sigma)).fill(noisy, image, seed)
    return noisy


@pytest.mark.parametrize("sigma", [0.001, 0.25, 1.0])
def test_the_stated_error_covers_the_true_one(sigma):
    sampler = GridSampler(Gaussian(sigma))
    with mpmath.workdps(40):
        edges = [(k + mpmath.mpf(0.5)) / 255 / sigma for k in range(-sampler.reach, sampler.reach)]
        pairs = zip(sampler.thresholds.tolist(), edges, strict=True)
        distance = sum(abs(mpmath.mpf(ours) / 2**64 - mpmath.ncdf(edge)) for ours, edge in pairs)
        assert distance + 2 * mpmath.ncdf(edges[0]) < sampler.error(1) < 1e-10


@pytest.mark.parametrize("sigma", [0.004, 0.25])
@pytest.mark.parametrize("pixel", [np.uint8(0), np.uint8(200), np.float32(0.3014)])
def test_draws_follow_the_rounded_gaussian_unclipped(sigma, pixel):
    levels = np.rint(draw(sigma, np.full((1, 1, 7), pixel), 300_000).ravel() * 255)
    centre = float(pixel) * (1 if pixel.dtype == np.uint8 else 255)
    edges = np.array(
        [-np.inf, *np.unique(np.rint(centre + 255 * sigma * np.linspace(-4, 4, 200))) + 0.5, np.inf]
    )
    expected = np.diff(norm.cdf(edges, centre, 255 * sigma)) * len(levels)
    assert chisquare(np.histogram(levels, edges)[0], expected).pvalue > 1e-4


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
    "text", ["gaussian", "gaussian:0", "gaussian:nan", "gaussian:64", "pink:1"]
)
def test_bad_noise_is_refused(text):
    with pytest.raises(InputError, match=text):
        parse_noise(text)
