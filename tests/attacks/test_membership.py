import numpy as np
import pytest
import torch
from helpers import floats, task, within
from scipy.stats import norm

import certmark
from certmark import InputError
from certmark.attacks.membership import attack


def test_rates_match_the_theory_for_shifted_normal_scores():
    random = np.random.default_rng(0)
    result = attack("score", random.normal(1, 1, 40_000), random.normal(0, 1, 40_000))
    assert result.success.value == pytest.approx(norm.cdf(0.5), abs=0.01)
    assert result.true_positives.value == pytest.approx(norm.sf(norm.isf(0.01) - 1), abs=0.01)
    assert result.false_positives.value == pytest.approx(0.01, abs=0.003)


def test_choosing_the_threshold_finds_no_leak_where_there_is_none():
    random = np.random.default_rng(0)
    results = [attack("score", *random.normal(size=(2, 200))).success for _ in range(400)]
    assert within(
        sum(not low <= 0.5 <= high for low, high in (r.interval for r in results)), 400, 0.05
    )


def test_tied_scores_are_not_counted_as_members():
    assert attack("score", np.ones(400), np.ones(400)).true_positives.value == 0


@pytest.mark.parametrize("labels_only", [False, True])
def test_a_model_that_memorises_is_exposed_and_its_substitute_is_not(labels_only):
    data = {"train": task(400, contrast=3), "test": task(400, seed=1, contrast=3)}
    known, labels = floats(data["train"][0]).flatten(1), torch.from_numpy(data["train"][1])

    def nearest(images):
        distance, row = torch.cdist(images.flatten(1), known).min(1)
        scores = torch.eye(4)[labels[row]] * (9 / (1 + distance.round()))[:, None] - 1
        return scores.argmax(1) if labels_only else scores

    copy = certmark.distil(nearest, images=task(200, seed=2)[0], queries=200, epochs=1, seed=0)
    result = certmark.audit_privacy(nearest, data, substitute=copy.model, seed=0)
    original, substitute = result.models
    assert all(each.success.interval[0] > 0.75 for each in original.attacks)
    assert all(each.success.interval[0] < 0.5 for each in substitute.attacks)
    assert len(original.attacks) == (1 if labels_only else 2) and original.member_accuracy == 1


def test_the_command_audits_all_four_models(cli, own_file, data, tmp_path):
    files = [tmp_path / f"{name}.safetensors" for name in ("clean", "noisy", "weights")]
    run = {"data": data, "epochs": 3, "seed": 0}
    certmark.distil(own_file, queries=1000, out=files[0], **run)
    certmark.harden(own_file, "gaussian:0.25", queries=1000, out=files[1], **run)
    certmark.harden(own_file, "gaussian:0.25", via="weights", out=files[2], **run)
    words = "audit-privacy", own_file, "--data", data, "--limit", 200, "--draws", 10
    words += "--substitute", files[0], "--hardened", files[1], "--hardened", files[2]
    models = cli(*words, "--json").json["models"]
    names = ["original", "substitute", "hardened substitute", "hardened original"]
    assert [each["name"] for each in models] == names
    assert all(each["accuracy"] > 0.8 for each in models)
    assert "smoothed substitute" in cli(*words[:10], "--noise", "gaussian:0.1").out
    assert "made by `harden`" in cli(*words, "--hardened", own_file).err
    with pytest.raises(InputError, match="a test split"):
        certmark.audit_privacy(own_file, task(500))
