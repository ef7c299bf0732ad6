"""Neyman-Pearson tests built from SciPy's distributions, sharing no code with the proofs."""

import math
from functools import cache

import numpy as np
from scipy import stats

import certmark
from certmark.noise import parse_noise

TWO_PEAKS = stats.Mixture([stats.Normal(mu=-0.8, sigma=0.45), stats.Normal(mu=0.8, sigma=0.45)])
TRIANGLE = stats.triang(0.5, loc=-2, scale=4)


class TwoSided:
    def __init__(self, positive):
        self.positive = positive

    def cdf(self, values):
        tail = self.positive.sf(abs(values)) / 2
        return np.where(values < 0, tail, 1 - tail)

    def ppf(self, chances):
        return np.sign(chances - 0.5) * self.positive.isf(2 * np.minimum(chances, 1 - chances))


def reference(name, sigma=1.0):
    """SciPy's version of `name`, a family or `family,beta=B`, at standard deviation `sigma`."""
    family, _, beta = name.partition(",beta=")
    if family == "pareto":
        return TwoSided(
            stats.lomax(float(beta), scale=sigma / stats.lomax(float(beta)).moment(2) ** 0.5)
        )
    if family == "gennorm":
        return stats.gennorm(float(beta), scale=sigma / stats.gennorm(float(beta)).std())
    return {
        "gaussian": stats.norm(scale=sigma),
        "laplace": stats.laplace(scale=sigma / math.sqrt(2)),
        "uniform": stats.uniform(-sigma * math.sqrt(3), 2 * sigma * math.sqrt(3)),
        "cauchy": stats.cauchy(scale=sigma),
    }[family]


@cache
def noise_and_reference(name, sigma=1.0):
    if name == "two peaks":
        noise = certmark.custom_noise(TWO_PEAKS.pdf, lambda rng, n: TWO_PEAKS.sample(n, rng=rng))
    elif name == "triangle":
        noise = certmark.custom_noise(TRIANGLE.pdf, lambda rng, n: TRIANGLE.rvs(n, rng))
    else:
        family, comma, shape = name.partition(",")
        return parse_noise(f"{family}:{sigma}{comma}{shape}"), reference(name, sigma)
    return noise, TWO_PEAKS if name == "two peaks" else TRIANGLE


@cache
def _edges(distribution):
    inverse = getattr(distribution, "ppf", None) or distribution.icdf
    half = inverse(stats.norm.cdf(np.linspace(-7, 0, 700)))
    return np.concatenate([half, -half])


def _one_pixel(distribution, shift):
    """Probabilities of fine intervals, clean and moved, and their log ratio."""
    edges = np.unique([*_edges(distribution), *(_edges(distribution) + shift), -np.inf, np.inf])
    clean, moved = (np.diff(distribution.cdf(edges - each)).clip(1e-300) for each in (0, shift))
    return clean, moved, np.log(moved / clean).clip(-25, 25)


def kept_probability(distribution, groups, probability):
    """What is left of `probability` under the worst classifier for `groups` of (pixels, shift).

    The classifier is a real one: it adds up each pixel's rounded log ratio, and thresholds the sum.
    """
    pixels = [(count, *_one_pixel(distribution, shift)) for count, shift in groups if count]
    spreads = [math.sqrt(moved @ ratio**2) for _, _, moved, ratio in pixels]
    total = math.hypot(*(s * math.sqrt(each[0]) for s, each in zip(spreads, pixels, strict=True)))
    size = 2**17 if max(count for count, _ in groups) > 4000 else 2**14
    step = 40 * total / size
    sums = []
    for side in (1, 2):
        spectrum = 1
        for pixel in pixels:
            places = np.rint(pixel[3] / step).clip(-size // 8, size // 8).astype(int) % size
            spectrum = spectrum * np.fft.rfft(np.bincount(places, pixel[side], size)) ** pixel[0]
        sums.append(np.fft.irfft(spectrum, size).clip(0))
    # The sum is taken modulo `size`, so the best set is found by sorting, not by position.
    clean, moved = sums
    order = np.argsort((moved + 1e-15) / (clean + 1e-15))
    return np.interp(probability, np.cumsum(clean[order]), np.cumsum(moved[order]))


def equal_shift(pixels, radius, norm):
    return [(pixels, radius / pixels ** (1 / norm))]
