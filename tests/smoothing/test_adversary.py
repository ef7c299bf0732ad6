"""Attacks on linear classifiers, whose true radius is known; and the attack as an oracle."""

import math

import numpy as np
import pytest
import torch
from helpers import Counting, grey, half_space, task, within
from PIL import Image
from scipy.optimize import minimize

import certmark
from certmark.smoothing import adversary
from certmark.smoothing.perturbations import furthest_along, length
from certmark.stats.radii import Radius

WEIGHTS = np.array([3, -1, 1, 2, 0, 0, -2, 1, 1, 0, 1, -1, 0, 2, 0, 1], float)
PLANE = half_space(WEIGHTS, 0.25)
SETTINGS = {"noise": "gaussian:0.25", "draws": 1000, "seed": 0, "attack": True}
MODELS = {"gradients": PLANE, "scores": PLANE.forward, "labels": lambda x: PLANE(x).argmax(1)}


def true_radius(norm):
    dual = math.inf if norm == 1 else 1 / (1 - 1 / norm)
    return 0.25 * np.linalg.norm(WEIGHTS) / np.linalg.norm(WEIGHTS, dual)


@pytest.mark.parametrize("norm", [1, 1.5, 2, 4, math.inf])
def test_a_change_is_the_best_one_in_the_ball_and_the_box(norm):
    random = np.random.default_rng(0)
    image, slope = random.random(9, np.float32), random.standard_normal(9, np.float32)
    radius = 0.3 * 9 ** (1 / norm)
    change = furthest_along(slope, image, radius, norm)
    assert length(change, norm) <= radius * 1.00001 and (abs(image + change - 0.5) < 0.50001).all()
    rooms = [(0, min(radius, each)) for each in np.where(slope > 0, 1 - image, image)]
    ball = [{"type": "ineq", "fun": lambda x: radius**norm - (abs(x) ** norm).sum()}]
    how = {"bounds": rooms, "constraints": ball * (norm < math.inf), "method": "SLSQP"}
    best = minimize(lambda sizes: -abs(slope) @ sizes, np.full(9, 0.01), **how)
    assert slope @ change == pytest.approx(-best.fun, rel=1e-3)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("access", MODELS)
def test_the_attack_ends_just_beyond_the_true_radius(access, norm):
    truth = true_radius(norm)
    radii = [0.9 * truth, 1.5 * truth]
    how = SETTINGS | {"norm": norm, "radii": radii, "draws": 20_000}
    result = certmark.certify(MODELS[access], grey(3, 4), **how)
    assert result.attack.method == ("gradients" if access == "gradients" else "queries")
    assert [each.unflipped for each in result.attacked_accuracy] == [1, 0] and result.passed
    assert all(truth < flip.distance < 1.4 * truth for flip in result.attack.flips)


@pytest.mark.parametrize(("side", "at_input"), [(2, 0.6), (8, 0.3)])
def test_distances_are_in_the_pixels_that_were_given(side, at_input, tmp_path):
    Image.fromarray(grey(1, side)[0]).convert("RGB").save(tmp_path / "a.png")
    model = certmark.load_model(half_space(np.ones(16), at_input), input_shape=(1, 4, 4))
    truth = at_input * side / 4 / np.linalg.norm([0.299, 0.587, 0.114])
    (flip,) = certmark.certify(model, tmp_path, **SETTINGS | {"noise": "gaussian:0.5"}).attack.flips
    assert truth < flip.distance < 1.3 * truth and not flip.inside


@pytest.mark.parametrize("inflation", [1, 2.5])
@pytest.mark.parametrize(
    ("noise", "norm"), [("gaussian:0.25", 2), ("laplace:0.5", 1), ("gaussian:0.5", math.inf)]
)
def test_the_attack_breaks_no_certificate_unless_they_are_inflated(
    noise, norm, inflation, owner, monkeypatch
):
    honest = Radius.proved
    monkeypatch.setattr(Radius, "proved", lambda *given: (inflation * honest(*given)[0], "any"))
    model = (
        owner.module if norm == 2 else half_space(np.eye(144)[0] if norm == 1 else [1] * 144, 0.2)
    )
    data = task(6, seed=2, contrast=15)[0] if norm == 2 else grey(4, 12)
    result = certmark.certify(model, data, **SETTINGS | {"noise": noise}, norm=norm, queries=10**6)
    assert bool(result.attack.broken) == (inflation > 1) != result.passed
    for flip in result.attack.broken:
        changed, row = result.attack.counterexamples[flip.index], result.certificates[flip.index]
        assert length(changed - data[flip.index] / 255, norm) < row.radius
        answer = certmark.predict(model.forward, changed[None], noise=noise, draws=9000)
        assert row.prediction not in (*answer.predictions, flip.prediction)
    if inflation == 1:
        pairs = zip(result.certified_accuracy, result.attacked_accuracy, strict=True)
        assert all(proved.certified <= after.unflipped for proved, after in pairs)


def test_a_false_certificate_is_reported_loudly(cli, own_file, data, tmp_path, monkeypatch):
    honest = Radius.proved
    monkeypatch.setattr(Radius, "proved", lambda *given: (9 * honest(*given)[0], "inflated"))
    words = "--noise", "gaussian:0.25", "--limit", 2, "--draws", 300, "--out", tmp_path / "rows"
    ran = cli(
        "certify", own_file, "--data", data, *words, "--attack", "--report", tmp_path / "r.htm"
    )
    assert ran.status == 1 and "FALSE CERTIFICATE" in ran.out and "FALSE CERTIFICATE" in ran.err
    page = (tmp_path / "r.htm").read_text("utf-8")
    assert page.index("broke 2 certificates") < page.index("certified at") and "INSIDE" in page


@pytest.mark.parametrize("shared", [True, False])
def test_a_flip_is_falsely_confirmed_at_most_at_its_rate(shared, monkeypatch):
    """No change moves the votes from 51%, and an unshared α would spend that rate many times."""
    monkeypatch.setattr(adversary, "FALSE_ALARM", 0.05 if shared else 2.4)
    monkeypatch.setattr(adversary, "_STEPS", 1)
    random, fair = np.random.default_rng(0), False

    def votes(images):  # all for class 1 until the attack starts
        lucky = (images.flatten(1).sum(1) * 255).round().long() % 2
        return lucky if fair else torch.ones_like(lucky)

    def turning_fair(*_):
        nonlocal fair
        fair = True
        return random.standard_normal((1, 2, 2), np.float32)

    monkeypatch.setattr("certmark.smoothing.directions.ByQueries.away_from", turning_fair)
    monkeypatch.setattr("certmark.smoothing.smoothed.Smoothed._answers_as_expected", lambda *_: 1)
    model = certmark.load_model(votes, outputs="labels")
    result = certmark.certify(model, grey(150), **SETTINGS, radii=[0.1, 0.2])
    assert within(len(result.attack.flips), 150, 0.05) == shared


def test_under_splitting_noise_the_change_is_in_whole_levels():
    plane = half_space([1, 0, 0, 0], 10.5 / 255)
    how = SETTINGS | {"noise": "splitting:0.1", "norm": 1, "radii": [20 / 255]}
    result = certmark.certify(plane, grey(1), **how)
    (flip,), (row,) = result.attack.flips, result.certificates
    assert row.radius < flip.distance <= row.radius + 3 / 255 and result.passed
    assert flip.distance * 255 == pytest.approx(round(flip.distance * 255))
    with pytest.raises(certmark.InputError, match="in the model's shape"):
        certmark.certify(certmark.load_model(plane, input_shape=(1, 2, 2)), grey(1, 4), **how)


@pytest.mark.parametrize("budget", [1500, 20_000])
def test_the_attack_stays_within_the_budget(budget):
    box = Counting(PLANE)
    how = SETTINGS | {"queries": budget}
    result = certmark.certify(certmark.load_model(box, name="p"), grey(3, 4), **how)
    assert result.queries == box.sent <= budget
    assert bool(result.attack.untried) == (budget == 1500) == ("not flipped" in str(result.notes))
    assert len(result.attack.flips) == 3 or result.attack.untried
    estimate = certmark.certify(box, grey(3, 4), **how, estimate=True)
    assert result.queries <= estimate.queries <= budget


def test_a_module_that_hides_its_gradients_is_attacked_by_queries():
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return PLANE((x * 255).round() / 255)

    result = certmark.certify(Rounding(), grey(1, 4), **SETTINGS, queries=10**6)
    assert result.attack.method == "queries" and result.attack.flips
