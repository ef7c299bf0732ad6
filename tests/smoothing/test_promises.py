"""Whole runs of `certify` on linear classifiers, whose true radius is known."""

import math

import numpy as np
import pytest
from helpers import Counting, grey, half_space, within

import certmark
from certmark.stats import sequential
from certmark.stats.radii import Radius

SIGMA, ALPHA, TRIALS = 0.25, 0.1, 800
DIAGONAL = [1, -1, 1, 1]
DISTANCE = 63.25 / 255  # halfway between two sums of pixels, so that rounding favours no side
SETTINGS = {"noise": f"gaussian:{SIGMA}", "alpha": ALPHA, "draws": 3000, "seed": 0}


def unshared_alpha(monkeypatch):
    monkeypatch.setattr(sequential, "share_alpha", lambda alpha, looks, _: (alpha,) * len(looks))


def inflated_radius(monkeypatch):
    honest = Radius.proved
    monkeypatch.setattr(Radius, "proved", lambda *given: (1.1 * honest(*given)[0], "inflated"))


LOOSENINGS = pytest.mark.parametrize("loosen", [None, unshared_alpha, inflated_radius])


def false_certificates(result, true_radius):
    return sum(row.prediction == 0 or row.radius > true_radius for row in result.certificates)


@LOOSENINGS
@pytest.mark.parametrize(
    ("weights", "distance", "norm", "true_radius", "asked"),
    [
        (DIAGONAL, DISTANCE, 2, DISTANCE, None),
        (DIAGONAL, DISTANCE, 2, DISTANCE, [0.5, 1.001, 1.5]),
        (DIAGONAL, DISTANCE, math.inf, DISTANCE / 2, [1.001]),
        ([0, 1, 0, 0], 63.5 / 255, 1, 63.5 / 255, None),
    ],
)
def test_false_certificates_stay_within_alpha_unless_loosened(
    weights, distance, norm, true_radius, asked, loosen, monkeypatch
):
    if loosen:
        loosen(monkeypatch)
    radii = asked and [share * true_radius for share in asked]
    result = certmark.certify(
        half_space(weights, distance), grey(TRIALS), norm=norm, radii=radii, **SETTINGS
    )
    assert within(false_certificates(result, true_radius), TRIALS, ALPHA) == (loosen is None)


@LOOSENINGS
def test_so_they_do_in_a_run_that_is_killed_again_and_again(loosen, monkeypatch, tmp_path):
    if loosen:
        loosen(monkeypatch)
    plane, result, kills = half_space(DIAGONAL, DISTANCE), None, 0
    while result is None:
        box = certmark.load_model(Counting(plane, breaks_after=150_000), name="plane")
        try:
            result = certmark.certify(box, grey(TRIALS), out=tmp_path / "rows.jsonl", **SETTINGS)
        except KeyboardInterrupt:
            kills += 1
    assert kills >= 2
    assert within(false_certificates(result, DISTANCE), TRIALS, ALPHA) == (loosen is None)


def test_an_image_on_the_boundary_is_rarely_given_a_class():
    on_boundary = np.full((TRIALS, 1, 2, 2), 128.5 / 255, np.float32)
    result = certmark.certify(half_space([1, 0, 0, 0], 0, at=128.5 / 255), on_boundary, **SETTINGS)
    assert within(TRIALS - result.abstained, TRIALS, ALPHA)


@pytest.mark.parametrize("sigmas", [0.25, 0.5, 1, 2, 3, 4])
@pytest.mark.parametrize("pixel", [128 / 255, 0.4321], ids=["8-bit", "float"])
def test_the_median_radius_is_most_of_the_truth(sigmas, pixel):
    truth, images = sigmas * SIGMA, np.full((41, 1, 2, 2), pixel, np.float32)
    result = certmark.certify(
        half_space(DIAGONAL, truth, pixel), images, noise=f"gaussian:{SIGMA}", seed=0
    )
    assert 0.8 * truth <= np.median([row.radius for row in result.certificates]) <= truth
    assert max(row.draws for row in result.certificates) <= 100_000


def test_a_label_never_sets_the_prediction():
    wrongly_labelled = grey(50), np.zeros(50, int)
    result = certmark.certify(half_space(DIAGONAL, DISTANCE), wrongly_labelled, **SETTINGS)
    assert {row.prediction for row in result.certificates} == {1}
    assert result.certified_accuracy[0].accuracy == 0
