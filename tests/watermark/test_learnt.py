"""Reading the class components' coins from a copy, on made-up features."""

import numpy as np
import pytest
from helpers import within
from scipy.linalg import helmert
from scipy.special import softmax

from certmark.models.answers import Answers
from certmark.models.last_layer import LastLayer
from certmark.watermark.evidence import log10_p
from certmark.watermark.learnt import Learnt

CLASSES, WIDTH = 10, 40
RANDOM = np.random.default_rng(0)
MEANS = RANDOM.normal(size=(CLASSES, WIDTH))
CODES = helmert(CLASSES).T
LEARNT = Learnt(
    LastLayer(b"", None, (MEANS + RANDOM.normal(size=MEANS.shape)) / 6, np.zeros(CLASSES)),
    MEANS,
    np.c_[np.linalg.pinv(MEANS) @ CODES, RANDOM.normal(size=(WIDTH, 8)) / 100],
    CODES,
    None,
    None,
    of_classes=CLASSES - 1,
)
HEADS = RANDOM.random(LEARNT.coins) < 0.5


def images(count, seed):
    """The owner's features of them, and another network's, which share only the class."""
    random = np.random.default_rng(seed)
    means = MEANS[random.integers(CLASSES, size=count)]
    owners, seen = (means + spread * random.normal(size=means.shape) for spread in (0.7, 1.5))
    return owners, softmax((seen @ MEANS.T - (MEANS**2).sum(1) / 2) / 1.5**2, 1)


def read_copy(weight, change=lambda scores: scores):
    (owners, thiefs), (asked, seen) = images(5000, 1), images(2000, 2)
    copy = np.linalg.lstsq(thiefs, owners @ weight.T)[0]
    scores = change(seen @ copy).astype(np.float32)
    return LEARNT.weigh(Answers(scores.argmax(1), scores), asked, tuple(range(CLASSES)))


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e,
        lambda e: e / 7,
        lambda e: 3 * e + np.arange(CLASSES) / 5,
        lambda e: e[:, ::-1],
        lambda e: np.r_[2000 * e[:1], e[1:]],
    ],
    ids=["as trained", "hotter", "colder and biased", "reordered", "wild on one image"],
)
def test_a_copy_that_shares_only_the_classes_shows_their_coins(change):
    marked = LEARNT.layer.weight + 0.2 * LEARNT.change(HEADS)
    assert log10_p(read_copy(marked, change), HEADS) < -15


def test_the_few_answers_that_are_not_flat_are_not_taken_for_wild():
    marked = LEARNT.layer.weight + 0.2 * LEARNT.change(HEADS)
    found = read_copy(marked, lambda e: e * (np.arange(len(e)) % 20 > 10)[:, None])
    assert log10_p(found, HEADS) < -9


def test_a_copy_of_the_unmarked_model_has_valid_p_values():
    heads = np.random.default_rng(3).random((5000, LEARNT.coins)) < 0.5
    p_values = 10 ** log10_p(read_copy(LEARNT.layer.weight), heads)
    assert all(within((p_values <= level).sum(), 5000, level) for level in (0.001, 0.01, 0.1))
    assert p_values.min() < 0.01
