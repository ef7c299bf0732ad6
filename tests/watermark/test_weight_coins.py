"""Coins in the weights, held against thefts that are made with plain NumPy."""

import numpy as np
import pytest
from helpers import within

from certmark.watermark.evidence import log10_p
from certmark.watermark.weight_coins import COINS, WeightCoins

SHAPES = [(24, 3, 3, 3), (48, 24, 3, 3), (48, 48, 3, 3), (192, 48, 1, 1), (96, 192), (10, 96)]
HEADS = np.random.default_rng(0).random((12, COINS)) < 0.5
SIGNS = np.where(HEADS, 1.0, -1.0)


def network(seed):
    random = np.random.default_rng(seed)
    return [random.normal(0, 0.1, shape).astype(np.float32) for shape in SHAPES]


def named(layers):
    return {f"layer{number}": each for number, each in enumerate(layers)}


ORIGINAL = network(1)
KEY = WeightCoins.choose(named(ORIGINAL), b"chance")


def copy_for(recipient, start=ORIGINAL):
    return list((named(start) | KEY.written(named(start), SIGNS[recipient])).values())


def evidence(layers, heads=HEADS):
    return log10_p([KEY.read(named(layers)).weights], heads)


def along(values, axis, like):
    return np.expand_dims(values, [each for each in range(like.ndim) if each != axis])


def rearranged(layers, random, kept=1.0, spread=0.0):
    """The same function, or nearly, with each layer's channels in a new order and scale."""
    layers = list(layers)
    for at in range(len(layers) - 1):
        order = random.permutation(len(layers[at]))[: round(kept * len(layers[at]))]
        scales = random.lognormal(0, spread, len(order))
        layers[at] = layers[at][order] * along(scales, 0, layers[at])
        layers[at + 1] = layers[at + 1][:, order] / along(scales, 1, layers[at + 1])
    return layers


def quantised(layer):
    step = np.ptp(layer) / 255
    return np.round((layer - layer.min()) / step).astype(np.uint8)


def in_tensorflows_order(layer):
    return np.ascontiguousarray(layer.transpose(2, 3, 1, 0) if layer.ndim == 4 else layer.T)


THEFTS = {
    "none": lambda layers, random: layers,
    "reordered in the file": lambda layers, random: layers[::-1],
    "folded": lambda layers, random: [e * along(random.normal(size=len(e)), 0, e) for e in layers],
    "quantised": lambda layers, random: map(quantised, layers),
    "pruned": lambda layers, random: [e * (abs(e) > np.quantile(abs(e), 0.9)) for e in layers],
    "tuned": lambda layers, random: [e + random.normal(0, 0.01, e.shape) for e in layers],
    "re-headed": lambda layers, random: [*layers[:-1], random.normal(size=(37, 96))],
    "converted": lambda layers, random: map(in_tensorflows_order, layers),
    "permuted": rearranged,
    "permuted and rescaled": lambda layers, random: rearranged(layers, random, spread=1),
    "fewer channels": lambda layers, random: rearranged(layers, random, kept=0.6),
    "blue first, permuted and quantised": lambda layers, random: map(
        quantised, rearranged([layers[0][:, ::-1], *layers[1:]], random)
    ),
}


@pytest.mark.parametrize("theft", THEFTS)
def test_a_theft_that_keeps_the_weights_is_laid_to_the_right_copy(theft):
    own, *others = evidence(THEFTS[theft](copy_for(0), np.random.default_rng(2)))
    assert own < -20 and min(others) > -4


def test_a_copy_moves_its_weights_by_about_a_hundredth_and_keeps_its_zeros():
    pruned = [each * (abs(each) > 0.05) for each in ORIGINAL]
    usual = np.mean([each.size for each in pruned])
    for before, after in zip(pruned, copy_for(0, pruned), strict=True):
        strength = min(1, before.size / usual) ** 0.5  # a small layer moves less
        assert 0.003 < np.linalg.norm(after - before) / np.linalg.norm(before) / strength < 0.012
        assert np.array_equal(before == 0, after == 0)


def minority(*values):
    """With coins of ±1 on each weight, this would follow none of three copies."""
    low, middle, high = np.sort(values, 0)
    return np.where(middle - low < high - middle, high, low)


@pytest.mark.parametrize(
    ("count", "join"), [(8, lambda *each: np.mean(each, 0)), (3, minority), (2, np.maximum)]
)
def test_all_who_collude_are_named_and_no_one_else(count, join):
    found = evidence(map(join, *map(copy_for, range(count))))
    assert found[:count].max() < -12 and found[count:].min() > -4


def test_coins_can_be_taken_out_of_a_copy_for_anothers():
    owners = named(copy_for(0))
    found = evidence((owners | KEY.written(owners, SIGNS[1] - SIGNS[0])).values())
    assert found[1] < -200 and found[0] > -4


@pytest.mark.parametrize("suspect", ["original", "sibling", "another's copy"])
def test_an_innocent_models_p_values_are_valid(suspect):
    random = np.random.default_rng(3)
    layers = {
        "original": ORIGINAL,
        "sibling": [each + random.standard_t(2, each.shape) / 200 for each in ORIGINAL],
        "another's copy": copy_for(0),
    }[suspect]
    found = evidence(layers, random.random((10_000, COINS)) < 0.5)
    for level in 0.3, 0.01, 0.001:
        assert within((found <= np.log10(level)).sum(), len(found), level)
    assert (found <= np.log10(0.3)).mean() > 0.25  # and they are not merely cautious


def test_a_stranger_and_a_broken_file_show_nothing():
    broken = [np.full(shape, np.nan) for shape in SHAPES] + [np.zeros((0, 5)), np.zeros((48, 48))]
    for layers in network(4), broken, []:
        assert KEY.read(named(layers)).share < 0.01 and evidence(layers).min() > -4


def test_the_key_holds_a_bounded_part_of_a_large_model():
    random = np.random.default_rng(5)
    shapes = [(64, 3, 7, 7), (3000, 64), (2000, 3000)]
    layers = [random.standard_normal(shape, np.float32) for shape in shapes]
    key = WeightCoins.of(WeightCoins.choose(named(layers), b"").arrays())
    assert 10**6 < key.count < 2**22
    stolen = rearranged(key.written(named(layers), SIGNS[0]).values(), random)
    reading = key.read(named(stolen))
    assert reading.share > 0.99 and log10_p([reading.weights], HEADS[0]) < -200
