"""Results at any time: the order of the draws, an end on time, and going on from there."""

import itertools
import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Counting, grey, half_space
from scipy.special import ndtr

import certmark
from certmark.errors import InputError
from certmark.smoothing import certify, engine, rounds
from certmark.smoothing.certificates import read_certificates
from certmark.smoothing.engine import Job, sample_all
from certmark.stats.stopping import CertifyRule, Votes, likely_draws

TARGETS = ndtr([1.0, 2.0, 3.0]).tolist()
PLANE = half_space([1, 1, 1, 1], 0.3)
RUN = {"noise": "gaussian:0.25", "draws": 3000, "radii": [0, 0.1, 0.25], "seed": 0}


def simulate(chances, rule, workers=1, earlier=None):
    """Each standing, and the draws made by then, for images whose class 0 has these chances."""
    drawn = 0

    def count(chunks):
        nonlocal drawn
        drawn += sum(each.draws for each in chunks)
        tops = [np.random.default_rng(c.seed).binomial(c.draws, c.image[0]) for c in chunks]
        return [Votes({0: int(n), 1: c.draws - int(n)}) for n, c in zip(tops, chunks, strict=True)]

    counter = SimpleNamespace(capacity=256, room=256, workers=workers, count=count)
    jobs = (
        Job(at, np.array([p, 0.123]), rule.sample(0), b"secret", (earlier or {}).get(at, ()))
        for at, p in enumerate(chances)
    )
    return ((each, drawn) for each in sample_all(jobs, counter))


def last(history):
    return {each.place: each for each, _ in history}


@pytest.mark.parametrize("targets", [TARGETS, ()])
def test_a_sixth_of_the_draws_gives_nearly_the_whole_curve(targets):
    chances = ndtr(np.random.default_rng(0).normal(1.5, 1.5, 200))
    history = list(simulate(chances, CertifyRule(100_000, 0.001, 0.5, targets)))

    def curve(share):
        early = last(each for each in history if each[1] <= share * history[-1][1])
        assert len(early) == 200
        bounds = np.array([each.verdict.probability for each in early.values()])
        return (bounds[:, None] >= TARGETS).mean(0)

    assert curve(1)[0] > 0.5 and curve(1)[0] - curve(1 / 6)[0] < 0.05
    assert np.all(curve(1) - curve(1 / 2) < 0.05)
    best = {}
    for each, _ in history:
        assert each.verdict.probability >= best.get(each.place, 0)
        best[each.place] = each.verdict.probability


def test_verdicts_depend_neither_on_threads_nor_on_where_a_run_was_cut():
    chances, rule = np.linspace(0.3, 1, 15), CertifyRule(20_000, 0.001, 0.5, TARGETS)
    history = list(simulate(chances, rule))
    assert last(simulate(chances, rule, workers=3)) == last(history)
    for cut in range(1, len(history), 37):
        left = {at: each for at, each in last(history[:cut]).items() if each.votes}
        resumed = list(simulate(chances, rule, earlier={at: s.votes for at, s in left.items()}))
        assert last(resumed) == last(history)
        assert resumed[-1][1] == history[-1][1] - sum(each.draws for each in left.values())


def test_the_best_bound_ever_shown_is_too_high_with_chance_at_most_alpha():
    alpha, trials, rule = 0.2, 600, CertifyRule(1000, 0.2, 0.5, [0.8])
    too_high = {
        each.place
        for each, _ in simulate([0.8] * trials, rule)
        if each.verdict.probability > 0.7999
    }
    assert 0 < len(too_high) < alpha * trials


def test_the_forecast_of_draws_is_near_the_mean():
    rule = CertifyRule(100_000, 0.001, 0.5, TARGETS)
    for chance in 0.95, 0.995, 1:
        mean = np.mean([each.draws for each in last(simulate([chance] * 40, rule)).values()])
        assert mean / 2 < likely_draws(rule.sample(0), chance) < 2 * mean


@pytest.fixture
def clock(monkeypatch):
    """A second passes whenever the engine looks."""
    ticks = itertools.count()
    for module in certify, engine:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: next(ticks)))


def run(out, model=None, **options):
    model = certmark.load_model(model or Counting(PLANE), name="p")
    return certmark.certify(model, grey(30), out=out, **RUN | options)


@pytest.mark.parametrize("options", [{}, {"queries": 200_000}, {"radii": None}])
def test_short_runs_add_up_to_the_whole_run(tmp_path, clock, options):
    whole, results = run(tmp_path / "whole", **options), []
    while not results or results[-1].unfinished:
        results.append(run(tmp_path / "parts", minutes=4 / 60, **options))
        assert results[-1].certificates == tuple(read_certificates(tmp_path / "parts")[1])
    assert len(results) > 2 and results[-1].certificates == whole.certificates
    assert any("before 30 of 30 images were settled" in note for note in results[0].notes)
    assert results[-1].notes == whole.notes
    radii = np.array([[row.radius for row in each.certificates] for each in results])
    assert np.all(np.diff(radii, axis=0) >= 0) and radii[1].any()
    assert not read_certificates(tmp_path / "parts")[0].unfinished


def test_an_unfinished_run_of_a_model_that_needs_its_noise_is_not_called_guessing(clock):
    def needs_noise(images):
        flat = images.flatten(1)
        return (flat.mean(1) > 0.5).long() * (flat.std(1) > 0.01)

    labels = np.arange(30) % 2
    images = np.repeat(255 * labels, 64).astype("u1").reshape(30, 8, 8)
    options = RUN | {"radii": [0.1, 0.7], "minutes": 8 / 60}
    result = certmark.certify(needs_noise, (images, labels), **options)
    assert result.unfinished > 25 and result.certified_accuracy[0].accuracy > 0.9
    assert result.clean_accuracy == 0.5 and "near chance" not in str(result.notes)


def test_an_unfinished_run_has_a_report_with_no_secret_in_it(tmp_path, clock):
    result = run(tmp_path / "rows", minutes=8 / 60)
    secrets = read_certificates(tmp_path / "rows")[0].unfinished.values()
    assert result.unfinished and secrets
    for source in result, tmp_path / "rows":
        page = certmark.report([source], out=tmp_path / "page.html", overwrite=True).out
        text = page.read_text("utf-8")
        assert "were settled" in text and not any(each in text for each in secrets)


def test_an_image_that_time_did_not_reach_counts_against_the_model(tmp_path, clock):
    result = run(tmp_path / "rows", minutes=0.5 / 60)
    assert (result.images, result.abstained, result.draws) == (30, 30, 0)
    assert result.certified_accuracy[0].certified == 0
    assert any("30 that had no draw" in note for note in result.notes)


def test_more_stored_votes_than_a_look_has_are_refused(tmp_path, clock):
    run(out := tmp_path / "rows", minutes=3 / 60)
    header, first, *rest = out.read_text().splitlines()
    row = json.loads(first) | {"votes": [{"0": 10**6}]}
    out.write_text("\n".join([header, json.dumps(row), *rest, ""]))
    with pytest.raises(InputError, match="votes of image 0 are damaged"):
        run(out)


def test_a_long_run_says_so_unless_it_has_an_end(tmp_path, monkeypatch, caplog):
    ticks = itertools.count(step=500)
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(rounds, "_WORK_PER_SAVE", 0)
    with caplog.at_level(logging.WARNING, "certmark"):
        certmark.certify(PLANE, grey(9), minutes=60, **RUN)
        assert "hours" not in caplog.text
        certmark.certify(PLANE, grey(9), out=tmp_path / "rows", **RUN)
    assert caplog.text.count("Ctrl-C keeps what is proved") == 1
