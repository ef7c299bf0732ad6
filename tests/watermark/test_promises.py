"""For a fixed suspect, over thousands of keys, p-values are no smaller than uniform."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import task, within

import certmark
from certmark.data.images import to_batch
from certmark.models.answers import Answers
from certmark.randomness import digest
from certmark.settings.watermark import Querying
from certmark.watermark import evidence, looks, tracing
from certmark.watermark.key import Key, toss
from certmark.watermark.parts import Parts
from certmark.watermark.probes import Probes, by_closeness, select, survey
from certmark.watermark.scheme import Plan
from certmark.watermark.verify import open_suspect

KEYS = 3000
LEVELS = 0.001, 0.01, 0.05, 0.2, 0.5
SUSPECTS = "constant", "random", "always wrong", "unmarked original"


@pytest.fixture(scope="module")
def key(owner):
    """On faint images, so that the unmarked model is right on some probes and wrong on others."""
    images = certmark.load_data(task(1000, contrast=10))
    found = survey(certmark.load_model(owner.module), images)
    main, reserve = select(images, found, by_closeness(images, found), 128, 32)
    return Key("unlearning", Parts(main, reserve=reserve).arrays(), "model", bytes(32))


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
    statistics = evidence.weigh(answers, Parts.of(key.arrays).single)
    coins = (
        toss(digest(number), key.commitment, len(Parts.of(key.arrays).single.own))
        for number in range(KEYS)
    )
    p_values = 10 ** np.array([evidence.log10_p(statistics, heads) for heads in coins])
    return all(within((p_values <= level).sum(), KEYS, level) for level in LEVELS)


@pytest.mark.parametrize("labels_only", [True, False])
@pytest.mark.parametrize("suspect", SUSPECTS)
def test_innocent_suspects(suspect, labels_only, key, owner):
    assert no_smaller_than_uniform(
        answers_of(suspect, Parts.of(key.arrays).single, owner), key, labels_only
    )


@pytest.mark.parametrize("suspect", SUSPECTS)
def test_the_check_notices_a_loosened_tail(suspect, key, owner, monkeypatch):
    honest = evidence.log10_tail
    monkeypatch.setattr(evidence, "log10_tail", lambda *given: honest(*given) - np.log10(3))
    assert not no_smaller_than_uniform(
        answers_of(suspect, Parts.of(key.arrays).single, owner), key, True
    )


def test_two_statistics_pay_for_being_two(key, owner, monkeypatch):
    answers = answers_of("random", Parts.of(key.arrays).single, owner)
    answers = Answers(answers.labels, np.roll(answers.logits, 1, 0))  # unrelated to the labels
    assert no_smaller_than_uniform(answers, key, False)
    monkeypatch.setattr(
        evidence, "log10_p", lambda each, heads: min(evidence.log10_tail(w, heads) for w in each)
    )
    assert not no_smaller_than_uniform(answers, key, False)


@pytest.mark.parametrize("copies", [False, True], ids=["distinct probes", "one probe repeated"])
def test_through_verify_the_original_is_rarely_accused(key, owner, copies):
    probes, rows = (
        Parts.of(key.arrays).single,
        np.arange(len(Parts.of(key.arrays).single.own)) * (not copies),
    )
    probes = replace(
        probes, images=probes.images[rows], own=probes.own[rows], rival=probes.rival[rows]
    )
    keys = (
        Key(key.scheme, Parts(probes).arrays(), key.model_sha256, digest(number))
        for number in range(300)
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


class Replay:
    """A suspect's findings do not depend on the coins, so they can be held against many keys."""

    def __init__(self, key, model, plan):
        self.found = list(
            looks.take_looks(
                Parts.of(key.arrays), open_suspect(Querying(model, device="cpu"), True), plan
            )
        )


def false_matches(key, scheme, plan, keys, alpha, slots=(0,)):
    others = (replace(key, secret=digest(number)) for number in range(keys))
    return sum(
        bool(tracing.trace_looks(each, plan, scheme.found, slots, alpha, 1).matches(alpha))
        for each in others
    )


@pytest.mark.parametrize("plan", [Plan(stop_early=True), Plan(reserve=True)], ids=str)
def test_early_looks_and_the_reserve_keep_alpha(key, owner, plan):
    scheme = Replay(key, owner.module, plan)
    assert (found := false_matches(key, scheme, plan, 1000, 0.1)) > 20 and within(found, 1000, 0.1)


def test_looks_that_did_not_share_alpha_would_be_noticed(key, owner, monkeypatch):
    plan = Plan(stop_early=True)
    scheme = Replay(key, owner.module, plan)
    assert len(scheme.found) == 3 and sum(each.share for each in scheme.found) == 1
    monkeypatch.setattr(tracing.math, "log10", lambda x: 0 if x in (0.25, 0.5) else np.log10(x))
    assert not within(false_matches(key, scheme, plan, 1000, 0.1), 1000, 0.1)


@pytest.mark.parametrize("shared", [True, False])
def test_among_1000_recipients_a_third_is_rarely_named(key, shared):
    """Two recipients average their copies: where their coins differ, either may win."""
    probes, random, wrongly = Parts.of(key.arrays).single, np.random.default_rng(0), 0
    trials, alpha = 200, 0.1
    for number in range(trials):
        held = replace(key, secret=digest(number))
        pair = random.choice(np.arange(1, 1001), 2, replace=False)
        first, second = (replace(held, slot=slot).heads(128) for slot in pair)
        labels = np.where(
            np.where(random.random(128) < 0.5, first, second), probes.rival, probes.own
        )
        finding = certmark.Finding(statistics=evidence.weigh(Answers(labels, None), probes))
        level = alpha if shared else 30 * alpha
        named = tracing.trace_looks(held, Plan(), [finding], range(1001), level, 1).matches(level)
        assert set(named) & set(pair)
        wrongly += bool(set(named) - set(pair))
    assert within(wrongly, trials, alpha) == shared


def test_aligning_many_classes_frames_nobody():
    """Chosen to suit the coins, a mapping of 100 classes would match nearly every time."""
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(300, 1, 4, 4), dtype=np.uint8)
    own = random.integers(100, size=200)
    rival = (own + random.integers(1, 100, 200)) % 100
    probes = Probes(pixels[:200], own, rival, pixels[200:], np.arange(100), np.array([100]))
    key, matrix = (
        Key("unlearning", Parts(probes).arrays(), "", bytes(32)),
        random.normal(size=(16, 100)),
    )
    scheme = Replay(key, lambda images: (images.flatten(1).numpy() - 0.5) @ matrix, Plan())
    assert scheme.found[0].mapping is not None and scheme.found[0].statistics[0].any()
    assert within(false_matches(key, scheme, Plan(), 500, 0.1), 500, 0.1)
