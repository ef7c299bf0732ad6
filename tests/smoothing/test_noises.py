"""Every noise through whole jobs."""

import math

import numpy as np
import pytest
import torch
from helpers import grey, half_space, task, within
from oracles import TRIANGLE, noise_and_reference

import certmark
from certmark import InputError
from certmark.noise.grid import GridSampler

ADDITIVE = ["laplace", "uniform", "gennorm,beta=0.75", "pareto,beta=4", "cauchy", "triangle"]


@pytest.mark.parametrize("name", ADDITIVE)
@pytest.mark.parametrize("norm", [1, math.inf])
def test_false_certificates_stay_within_alpha_and_true_ones_are_large(name, norm):
    noise, truth = noise_and_reference(name, 0.25)[0], 40.5 / 255
    pixel = np.full((200, 1, 1), 128, np.uint8)
    result = certmark.certify(
        half_space([1], truth), pixel, noise=noise, norm=norm, alpha=0.1, draws=20_000, seed=0
    )
    radii = np.array([row.radius for row in result.certificates])
    assert within((radii > truth).sum(), 200, 0.1) and np.median(radii) > 0.55 * truth
    assert result.bounds and set(result.bounds) <= {"log-concave", "uniform", "renyi"}


@pytest.mark.parametrize(
    "noise", ["uniform:0.4", "cauchy:0.1", "gennorm:0.4,beta=0.75", "splitting:0.4", "triangle"]
)
def test_a_model_hardened_for_it_predicts_and_certifies_from_its_file(noise, owner, data, tmp_path):
    if noise == "triangle":
        noise = certmark.custom_noise(
            lambda x: TRIANGLE.pdf(2 * x), lambda rng, n: TRIANGLE.rvs(n, rng) / 2
        )
    out, images = tmp_path / "h.safetensors", task(40, seed=1)
    certmark.harden(owner.module, noise, via="weights", data=data, epochs=6, out=out, seed=0)
    run = {"norm": 1, "radii": [0.1], "draws": 1000, "out": tmp_path / "rows.jsonl"}
    result = certmark.certify(out, images, **run)
    assert result.certified_accuracy[0].accuracy > 0.7 and result.classifier.noise == str(noise)
    assert certmark.certify(out, images, **run).certificates == result.certificates
    assert certmark.predict(out, images).accuracy > 0.8
    assert (result.classifier.spec.clip is None) != ("cauchy" in str(noise) or "0.75" in str(noise))


def float_sums(sampler, out, image, seed, first=0):
    noise = np.random.default_rng(seed).standard_normal(out.shape, np.float32)
    out[:] = image / np.float32(255) + sampler.noise.sigma * noise


@pytest.mark.parametrize("in_floats", [False, True])
def test_reading_low_bits_gains_a_false_radius_only_if_noise_is_added_in_floats(
    in_floats, monkeypatch
):
    if in_floats:
        monkeypatch.setattr(GridSampler, "fill", float_sums)
    faint = torch.tensor(2 / 255)

    def low_bits(images):
        """Class 1 if nearly every pixel could be a float32 sum of `faint` and something."""
        return (((images - faint) + faint != images).flatten(1).sum(1) < 2).long()

    images = np.stack([np.full((28, 28), level, np.uint8) for level in (2, 0)])
    one, other = certmark.certify(
        low_bits, images, noise="gaussian:0.25", draws=2000, seed=0
    ).certificates
    distance = 28 * 2 / 255
    contradicts = {one.prediction, other.prediction} == {0, 1} and one.radius > distance
    assert contradicts == in_floats


@pytest.mark.parametrize(
    ("density", "reason"),
    [
        (np.ones_like, "does not integrate"),
        (lambda x: 1 / (1 + abs(x)), "does not integrate"),
        (lambda x: np.exp(-abs(x)) / abs(x), "does not integrate at 0"),
        (np.zeros_like, "0 everywhere"),
        (lambda x: np.exp(-((x - 0.1) ** 2)), "not symmetric"),
        (lambda x: np.cos(x) * np.exp(-(x**2)), "not negative"),
        (lambda x: 1.0, "one for each"),
        (lambda x: np.exp(-((x / 0.55) ** 2) / 2), "does not draw from the density"),
    ],
)
def test_a_bad_density_is_refused(density, reason):
    with pytest.raises(InputError, match=reason):
        certmark.custom_noise(density, lambda rng, count: rng.normal(0, 0.5, count))


@pytest.mark.parametrize(
    ("named", "density", "sampler"),
    [
        ("laplace:0.5", lambda x: np.exp(-abs(x) * 8**0.5), lambda r, n: r.laplace(0, 8**-0.5, n)),
        ("uniform:0.5", lambda x: abs(x) < 0.75**0.5, lambda r, n: r.uniform(-1, 1, n) * 0.75**0.5),
        ("cauchy:0.5", lambda x: 1 / (0.25 + x**2), lambda r, n: r.standard_cauchy(n) / 2),
    ],
)
def test_a_users_copy_of_a_known_noise_gets_its_radius(named, density, sampler):
    own, known = (
        certmark.radius(noise, norm=1, dim=784, p=0.95).certified
        for noise in (certmark.custom_noise(density, sampler), named)
    )
    assert own == pytest.approx(known, rel=0.02)


def test_a_radius_beyond_the_noises_reach_is_refused():
    for noise in "uniform:0.25", "splitting:0.25":
        with pytest.raises(InputError, match="out of reach"):
            certmark.certify(half_space([1] * 4, 0.1), grey(1), noise=noise, norm=1, radii=[0.44])


@pytest.mark.parametrize(
    ("density", "sampler"),
    [
        (lambda x: np.exp(-abs(x) / 0.45), lambda r, n: r.laplace(0, 0.45, n)),
        (lambda x: np.exp(-4 * x) / (1 + np.exp(-4 * x)) ** 2, lambda r, n: r.logistic(0, 0.25, n)),
    ],
    ids=["one long piece", "a formula that overflows"],
)
def test_a_users_density_is_followed_far_into_its_tail(density, sampler):
    result = certmark.radius(certmark.custom_noise(density, sampler), norm=math.inf, dim=4, p=0.9)
    assert result.bound == "corner" and 0.2 < result.certified < 0.4


def test_heavy_tails_do_not_stop_a_model_that_gives_bare_labels_from_predicting():
    images = np.zeros((2, 32, 32, 3), np.uint8)
    result = certmark.predict(lambda x: torch.full((len(x),), 7), images, noise="cauchy:0.25")
    assert result.predictions == (7, 7)
