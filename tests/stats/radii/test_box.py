"""The `box` bound, against searches over every image that share no code with it."""

import itertools
import math
from functools import reduce

import numpy as np
import pytest
from oracles import kept_probability, reference
from scipy.stats import norm

from certmark.noise import GridSampler, parse_noise
from certmark.noise.grid import PIXEL_ERROR
from certmark.stats.radii import Radius
from certmark.stats.radii.box import Rooms


def proved(name, image, probability, in_box=True):
    noise, image = parse_noise(name), np.float32(image)
    bound = Radius(noise.density, noise.sigma, 1, image.size, 1e-9, PIXEL_ERROR, in_box)
    return bound.proved(probability, Rooms.of(image, PIXEL_ERROR))


def shortest_harmful(name, image, probability, steps):
    """Among the images on a grid. It is infinite if none is harmful."""
    family, sigma = name.split(":")[0], float(name.split(":")[1])
    moves = np.meshgrid(*(abs(np.linspace(0, 1, steps) - x) for x in image), sparse=True)
    if family == "gaussian":
        kept = norm.cdf(norm.ppf(probability) - np.sqrt(sum(m**2 for m in moves)) / sigma)
    else:
        shared = math.prod((1 - m / (sigma * 12**0.5)).clip(0) for m in moves)
        kept = probability - (1 - shared)
    return np.where(kept <= 0.5, sum(moves), np.inf).min()


@pytest.mark.parametrize("family", ["gaussian", "uniform"])
def test_it_is_just_short_of_the_nearest_harmful_image(family):
    random, gains = np.random.default_rng(0), 0
    for _ in range(60):
        image = random.choice([0, 1, 0.5, *random.random(5)], 3)
        name, p = f"{family}:{random.uniform(0.2, 1.3)}", 1 - 0.5 * random.random() ** 2
        (radius, bound), truth = proved(name, image, p), shortest_harmful(name, image, p, 61)
        assert proved(name, image, p, in_box=False)[0] <= radius < truth
        if truth < math.inf:
            assert radius > truth - 0.06
            gains += bound == "box"
    assert gains > 8


def on_the_grid(sampler, level):
    """The chance of each noisy level, from the very thresholds that the sampler inverts."""
    chances = np.diff([0, *(int(each) / 2**64 for each in sampler.thresholds), 1])
    return np.pad(chances, (level, 255 - level))


def worst_on_the_grid(sampler, image, other, probability):
    """Neyman and Pearson's classifier, with a pixel's levels pooled where their ratios agree."""
    pixels = []
    for levels in zip(image, other, strict=True):
        clean, moved = (on_the_grid(sampler, int(each)) for each in levels)
        ratios = np.log((moved + 1e-300) / (clean + 1e-300)).round(6)
        _, pools = np.unique(ratios, return_inverse=True)
        pixels.append([np.bincount(pools, each) for each in (clean, moved)])
    clean, moved = (reduce(np.outer, each).ravel() for each in zip(*pixels, strict=True))
    order = np.argsort((moved + 1e-300) / (clean + 1e-300))
    return np.interp(probability, np.cumsum(clean[order]), np.cumsum(moved[order]))


@pytest.mark.parametrize("image", [(0, 255, 3), (128, 90, 200), (127, 128, 128)])
def test_no_classifier_breaks_it_under_the_noise_that_is_really_drawn(image):
    sampler, p = GridSampler(parse_noise("uniform:0.7")), 0.97
    radius, bound = proved("uniform:0.7", np.array(image) / 255, p)

    def least_kept(levels):
        """Two pixels go anywhere on a coarse grid, and the third as far as the radius lets it."""
        for order in itertools.permutations(range(3)):
            start = np.array(image)[list(order)]
            for first, second in itertools.product([0, 60, 195, 255, start[0]], [0, 255, start[1]]):
                if (left := levels - abs(first - start[0]) - abs(second - start[1])) >= 0:
                    third = np.clip(start[2] + (left if start[2] < 128 else -left), 0, 255)
                    yield worst_on_the_grid(sampler, start, (first, second, third), p)

    assert bound == "box" and min(least_kept(int(255 * radius))) > 0.5
    assert min(least_kept(int(255 * radius) + 3)) < 0.5


def test_no_classifier_breaks_it_under_gaussian_noise_in_many_pixels():
    (radius, _), noise = proved("gaussian:1", np.full(784, 0.25), 0.99), reference("gaussian")

    def kept(length, step):
        whole, rest = divmod(length, step)
        return kept_probability(noise, [(int(whole), step), (1, rest)], 0.99)

    assert radius > 3 * norm.ppf(0.99)
    assert min(kept(radius, step) for step in (0.75, 0.7, 0.5, 0.1)) > 0.499
    assert kept(1.05 * radius, 0.75) < 0.495


@pytest.mark.parametrize("name", ["gaussian:1", "uniform:2"])
def test_the_radius_for_any_image_is_the_least_and_rises_with_the_probability(name):
    noise, image = parse_noise(name), np.random.default_rng(0).uniform(0.2, 0.8, 3072)
    bound = Radius(noise.density, noise.sigma, 1, 3072, 1e-9, PIXEL_ERROR, in_box=True)
    chances = np.linspace(0.4, 1, 200)
    radii = np.array([bound.at(p) for p in chances])
    assert (np.diff(radii) >= 0).all() and radii[0] == 0
    assert radii.tolist() == [proved(name, np.zeros(3072), p)[0] for p in chances]
    assert (radii <= [proved(name, image, p)[0] for p in chances]).all()
    assert bound.at(bound.probability_for(4)) >= 4 > proved(name, image, 0.999, False)[0]


def test_other_norms_and_noises_are_left_alone():
    for name, q in ("gaussian:1", 2), ("uniform:2", 1.5), ("laplace:1", 1):
        noise = parse_noise(name)
        with_box, without = (Radius(noise.density, noise.sigma, q, 9, in_box=b) for b in (1, 0))
        assert with_box.proved(0.999) == without.proved(0.999)
