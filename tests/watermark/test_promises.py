"""For a fixed suspect, over thousands of keys, p-values are no smaller than uniform."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import task, within

import certmark
from certmark.data.images import to_batch
from certmark.models.answers import Answers
from certmark.randomness import digest
from certmark.watermark import evidence
from certmark.watermark.key import Key, toss
from certmark.watermark.probes import Probes, select, survey

KEYS = 3000
LEVELS = 0.001, 0.01, 0.05, 0.2, 0.5
SUSPECTS = "constant", "random", "always wrong", "unmarked original"


@pytest.fixture(scope="module")
def key(owner):
    """On faint images, so that the unmarked model is right on some probes and wrong on others."""
    images = certmark.load_data(task(1000, contrast=10))
    found = survey(certmark.load_model(owner.module), images)
    return Key("unlearning", select(images, found, 128).arrays(), "model", bytes(32))


def answers_of(suspect, probes, owner):
    random, count = np.random.default_rng(0), len(probes.own)
    if suspect == "unmarked original":
        return certmark.load_model(owner.module).query(to_batch(probes.images))
    rivals = np.eye(4)[probes.rival]
    logits = {
        "constant": np.tile([0.0, 3, 1, 2], (count, 1)),
        "random": random.normal(size=(count, 4)),
        "always wrong": random.normal(size=(count, 4)) - 99 * np.eye(4)[probes.own] + rivals,
    }[suspect]
    return Answers(logits.argmax(1), logits.astype(np.float32))


def no_smaller_than_uniform(answers, key, labels_only):
    answers = replace(answers, logits=None) if labels_only else answers
    statistics = evidence.weigh(answers, Probes.among(key.arrays))
    coins = (
        toss(digest(number), key.commitment, len(Probes.among(key.arrays).own))
        for number in range(KEYS)
    )
    p_values = 10 ** np.array([evidence.log10_p(statistics, heads) for heads in coins])
    return all(within((p_values <= level).sum(), KEYS, level) for level in LEVELS)


@pytest.mark.parametrize("labels_only", [True, False])
@pytest.mark.parametrize("suspect", SUSPECTS)
def test_innocent_suspects(suspect, labels_only, key, owner):
    assert no_smaller_than_uniform(
        answers_of(suspect, Probes.among(key.arrays), owner), key, labels_only
    )


@pytest.mark.parametrize("suspect", SUSPECTS)
def test_the_check_notices_a_loosened_tail(suspect, key, owner, monkeypatch):
    honest = evidence.log10_tail
    monkeypatch.setattr(evidence, "log10_tail", lambda *given: honest(*given) - np.log10(3))
    assert not no_smaller_than_uniform(
        answers_of(suspect, Probes.among(key.arrays), owner), key, True
    )


def test_two_statistics_pay_for_being_two(key, owner, monkeypatch):
    answers = answers_of("random", Probes.among(key.arrays), owner)
    answers = Answers(answers.labels, np.roll(answers.logits, 1, 0))  # unrelated to the labels
    assert no_smaller_than_uniform(answers, key, False)
    monkeypatch.setattr(
        evidence, "log10_p", lambda each, heads: min(evidence.log10_tail(w, heads) for w in each)
    )
    assert not no_smaller_than_uniform(answers, key, False)


@pytest.mark.parametrize("copies", [False, True], ids=["distinct probes", "one probe repeated"])
def test_through_verify_the_original_is_rarely_accused(key, owner, copies):
    probes, rows = (
        Probes.among(key.arrays),
        np.arange(len(Probes.among(key.arrays).own)) * (not copies),
    )
    probes = replace(
        probes, images=probes.images[rows], own=probes.own[rows], rival=probes.rival[rows]
    )
    keys = (
        Key(key.scheme, probes.arrays(), key.model_sha256, digest(number)) for number in range(300)
    )
    assert within(
        sum(certmark.verify(owner.module, each, alpha=0.1).match for each in keys), 300, 0.1
    )


@pytest.mark.parametrize("scale", [1e-3, 1e12, np.int64(10**15)])
def test_a_users_weights_may_be_any_numbers(scale):
    random = np.random.default_rng(0)
    weights = random.integers(-99, 99, 100) * scale
    p_values = [evidence.log10_p([weights], random.random(100) < 0.5) for _ in range(200)]
    assert within((np.array(p_values) <= -1).sum(), 200, 0.1)
    assert evidence.log10_p([weights], weights > 0) < -25
