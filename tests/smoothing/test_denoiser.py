"""Certificates about the user's own model, behind a denoiser and within a budget."""

import re

import numpy as np
import pytest
import torch
from helpers import Counting, grey, half_space, task

import certmark
from certmark import InputError, RunError

NOISE, TEST = "gaussian:0.5", task(30, seed=1)


@pytest.fixture(scope="module")
def brittle(owner):
    """Lost as soon as an image is rougher than those that it knows."""
    return lambda x: owner.module(x) + 99 * torch.eye(4)[0] * (x.flatten(1).std(1) > 0.33)[:, None]


@pytest.fixture(scope="module")
def denoiser(brittle, data, folder):
    out = folder / "denoiser.safetensors"
    run = {"via": "denoiser", "images": data, "queries": 1000, "epochs": 10, "seed": 0}
    return certmark.harden(brittle, NOISE, out=out, **run).out


def test_a_denoiser_certifies_the_black_box_that_could_not_be(brittle, denoiser, caplog):
    def strict(images):
        assert 0 <= images.min() <= images.max() <= 1
        return brittle(images)

    run, box = {"radii": [0.25], "draws": 300, "seed": 0}, Counting(strict)
    result = certmark.certify(denoiser, TEST, base=box, **run)
    alone = certmark.certify(brittle, TEST, noise=NOISE, **run)
    assert result.certified_accuracy[0].accuracy > 0.8 > 0.4 > alone.certified_accuracy[0].accuracy
    assert result.classifier.substitute_for is None and "denoiser" in result.classifier.runtime
    most = re.search(r"At most ([\d,]+) queries", caplog.text)[1]
    assert box.sent <= int(most.replace(",", "")) < 30 * 300 + 2500


def test_the_command_line_describes_the_base_and_names_both(cli, denoiser, owner, data, tmp_path):
    words = "certify", denoiser, "--data", data, "--limit", 5, "--out", tmp_path / "rows.jsonl"
    assert "--base MODEL" in cli(*words).err
    base = "--base", owner.code, "--weights", owner.weights
    run = cli(*words, *base, "--queries", 2000, "--json")
    assert re.search(r"At most (1,99.|2,000) queries", run.err) and 0 < run.json["queries"] <= 2000
    about = run.json["classifier"]
    assert about["base"]["sha256"] not in (None, about["sha256"])
    assert "another model" in cli(*words, *base, "--queries", 9000, "--mean", 0.01).err
    assert "goes with a denoiser" in cli("inspect", owner.code, *base).err


@pytest.mark.parametrize("job", [certmark.certify, certmark.predict])
def test_a_budget_is_kept_even_if_every_image_takes_all_its_draws(job):
    plane, calls = half_space([1, 0, 0, 0], 0.5 / 255), []
    plane.register_forward_pre_hook(lambda _, x: calls.append((len(x[0]), torch.jit.is_tracing())))
    result = job(plane, grey(10), noise=NOISE, queries=3206, seed=0)
    assert 1000 < result.queries == sum(count for count, _ in calls) <= 3206
    assert not any(traced for _, traced in calls)
    assert job is certmark.certify or result.queries > 3100
    calls.clear()
    with pytest.raises(InputError, match=r"too few for 10 images: give [45]\d\d or more"):
        job(plane, grey(10), noise=NOISE, queries=250)
    assert calls == []


def test_a_budget_covers_every_attempt_at_one_file(tmp_path):
    plane, boxes = half_space([1, 0, 0, 0], 0.5), []

    def attempt(breaks_after, queries=20_000):
        boxes.append(Counting(plane, breaks_after))
        model = certmark.load_model(boxes[-1], name="plane")
        run = {"noise": NOISE, "queries": queries, "out": tmp_path / "rows.jsonl"}
        return certmark.certify(model, grey(10), **run)

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            attempt(6000)
    with pytest.raises(RunError, match="budget of 13,000 queries is spent"):
        attempt(None, 13_000)
    assert 12_900 < sum(box.sent for box in boxes) <= 13_000
    assert attempt(None, 60_000).images == 10


@pytest.mark.parametrize("job", [certmark.certify, certmark.predict])
def test_the_papers_thresholds_only_add_abstentions(job):
    images = np.uint8([150, 200, 255])[:, None, None] * np.ones((2, 2), np.uint8)

    def answers(**thresholds):
        result = job(
            half_space([1, 0, 0, 0], 0), images, noise="gaussian:0.2", seed=0, **thresholds
        )
        return getattr(result, "predictions", None) or tuple(
            row.prediction for row in result.certificates
        )

    # The three get about 67%, 92% and 99% of the votes.
    assert answers() == (1, 1, 1)
    assert answers(zeta=0.3) == answers(iota=0.8) == (None, 1, 1)


def test_canaries_that_time_out_count_against_the_budget(tmp_path):
    boxes = [Counting(half_space([1, 0, 0, 0], 0.5), 100, TimeoutError) for _ in range(10)]
    for box in boxes:
        with pytest.raises(RunError):
            certmark.certify(box, grey(1), noise=NOISE, queries=600, out=tmp_path / "rows.jsonl")
    assert sum(box.sent for box in boxes) <= 600
