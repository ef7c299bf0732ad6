"""The broad coins, on a task that is large and hard enough to have a boundary."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import task, within
from servers import Server

import certmark
from certmark.data.images import Images
from certmark.randomness import digest
from certmark.watermark import evidence
from certmark.watermark.key import toss
from certmark.watermark.key_file import open_key
from certmark.watermark.parts import Parts
from certmark.watermark.scheme import Plan
from certmark.watermark.schemes.unlearning import Unlearning
from certmark.watermark.suspect import Suspect
from certmark.watermark.tracing import trace_looks

DATA = {"train": task(12_000, contrast=7), "test": task(4000, seed=1, contrast=7)}


@pytest.fixture(scope="module")
def original():
    return certmark.train("mlp", DATA, epochs=2, seed=0).model


@pytest.fixture(scope="module")
def marked(original, tmp_path_factory):
    key = tmp_path_factory.mktemp("offsets") / "key"
    return certmark.mark(original, DATA, key=key, coins=64, max_loss=0.1, seed=1)


def test_a_copy_taught_bare_labels_on_new_images_matches_and_one_of_the_original_does_not(
    original, marked
):
    run = {"images": task(20_000, seed=2, contrast=7)[0], "epochs": 6, "arch": "lenet", "seed": 0}
    stolen, innocent = (
        certmark.attack(model, marked.key, DATA, attacks=["extract-hard-across"], **run).attacks[0]
        for model in (marked.model, original)
    )
    assert stolen.match and innocent.log10_p > -2
    assert stolen.score < 0.7  # the single coins are gone


def test_fresh_images_show_the_broad_coins_to_a_url_with_no_private_image(original, marked):
    fresh = task(2000, seed=3, contrast=7)[0]
    with Server(marked.model.module) as stolen, Server(original.module) as innocent:
        found, unmarked = (
            certmark.verify(each.url(), marked.key, images=fresh) for each in (stolen, innocent)
        )
    assert [each.kind for each in found.evidence] == ["learnt"]
    assert found.log10_p < -20 and not unmarked.match


@pytest.mark.parametrize("loosened", [False, True])
def test_p_values_of_the_original_are_no_smaller_than_uniform(
    original, marked, loosened, monkeypatch
):
    key = open_key(marked.key)
    statistics = Unlearning().examine(key.arrays, Suspect(original, labels_only=False)).statistics
    assert len(statistics) == 6
    if loosened:
        honest = evidence.log10_tail
        monkeypatch.setattr(evidence, "log10_tail", lambda *given: honest(*given) - np.log10(6))
    coins = (toss(digest(number), key.commitment, marked.coins) for number in range(300))
    p_values = 10 ** np.array([evidence.log10_p(statistics, heads) for heads in coins])
    valid = all(within((p_values <= level).sum(), 300, level) for level in (0.01, 0.05, 0.2))
    assert valid != loosened


def test_a_constant_suspect_gives_the_broad_coins_no_weight(marked):
    offsets = Parts.of(open_key(marked.key).arrays).broad
    assert not offsets.weights(np.ones(len(offsets.images))).any()


def test_a_suspect_that_favours_one_side_of_each_boundary_gives_them_no_weight(marked):
    offsets = Parts.of(open_key(marked.key).arrays).broad
    assert not offsets.weights(
        np.sign(offsets.pairs[:, 0] - offsets.pairs[:, 1]).astype(float)
    ).any()


def test_the_key_predicts_some_of_what_an_innocent_model_does(marked):
    offsets = Parts.of(open_key(marked.key).arrays).broad
    innocent = certmark.train("lenet", DATA, epochs=2, seed=5).model
    margins = evidence.label_margins(
        innocent.query(Images.of(offsets.images).batch()).labels, *offsets.pairs.T
    )
    from_margins, from_all = (
        np.var(margins - columns @ np.linalg.lstsq(columns, margins)[0])
        for columns in (offsets.expected[:, :4], offsets.expected)
    )
    assert from_all < 0.9 * from_margins


def test_a_retry_is_the_same_key_and_more_loss_allows_a_stronger_tilt(
    original, marked, monkeypatch
):
    amplitudes, saved = [], marked.key.read_bytes()

    def stop(*given):
        amplitudes.append(given[-1].amplitude)
        raise KeyboardInterrupt

    monkeypatch.setattr("certmark.watermark.private_coins.embed", stop)
    for loss in 0.002, 0.02:
        with pytest.raises(KeyboardInterrupt):
            certmark.mark(original, DATA, key=marked.key, max_loss=loss)
    assert 0 < 2 * amplitudes[0] < amplitudes[1] and marked.key.read_bytes() == saved
    with pytest.raises(KeyboardInterrupt):
        certmark.mark(original, DATA, key=marked.key, max_loss=0.02, tilt=0.5)
    assert amplitudes[2] == amplitudes[1] / 2


def test_a_mark_that_costs_too_much_keeps_to_the_limit_by_itself(original, marked, monkeypatch):
    monkeypatch.setattr(Unlearning, "embed", lambda *_: marked.model)
    cost = marked.accuracy_before - marked.accuracy_after
    fainter = certmark.mark(original, DATA, key=marked.key, max_loss=0.7 * cost)
    assert fainter.accuracy_before - fainter.accuracy_after <= 0.7 * cost
    assert "as strong" in fainter.notes[0] and fainter.log10_p < -12
    for tilt in -0.1, 1.1, float("nan"):
        with pytest.raises(certmark.InputError, match="--tilt must be"):
            certmark.mark(original, DATA, key=marked.key, tilt=tilt)


def test_the_reserve_follows_the_broad_coins_and_early_looks_reach_them(original, marked):
    assert certmark.verify(marked.model, marked.key, reserve=True).match
    key, plan = open_key(marked.key), Plan(stop_early=True)
    looks = list(Unlearning().looks(key.arrays, Suspect(original, labels_only=False), plan))
    assert [len(each.statistics) for each in looks] == [2, 2, 6, 6, 6]
    keys = (replace(key, secret=digest(number)) for number in range(150))
    found = sum(bool(trace_looks(each, plan, looks, [0], 0.2, 1).matches(0.2)) for each in keys)
    assert within(found, 150, 0.2)
