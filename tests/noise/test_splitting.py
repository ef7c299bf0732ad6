import itertools
import math

import numpy as np
import pytest
import torch
from helpers import Counting, grey, half_space
from hypothesis import given
from hypothesis import strategies as st

import certmark
from certmark import InputError
from certmark.noise import parse_noise
from certmark.stats.counting import lattice_radius


@pytest.mark.parametrize("sigma", [0.003, 0.05, 0.5, 2])
def test_one_level_in_one_pixel_changes_exactly_one_pass(sigma):
    noise = parse_noise(f"splitting:{sigma}")
    levels = torch.arange(256).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    seen = torch.stack([noise.split(each, torch.arange(noise.passes)) for each in levels])
    assert ((seen[1:] != seen[:-1]).sum(1) == 1).all() and 0 <= seen.min() < seen.max() <= 1


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("seed", range(3))
def test_no_image_within_the_radius_gets_another_answer(norm, seed):
    """Exhaustively, on two pixels, for a classifier that is a random table of blocks."""
    table = np.random.default_rng(seed).integers(3, size=(64, 64))

    def blocks(images):
        first, second = (np.rint(images.flatten(1).numpy() * 255).astype(int) // 9 % 64).T
        return table[first, second]

    points = np.array([*itertools.product(range(30), repeat=2)])
    images = points.astype(np.uint8).reshape(-1, 1, 2)
    result = certmark.certify(blocks, images, noise="splitting:0.0125", norm=norm)
    answers, radii = np.array([(row.prediction, row.radius) for row in result.certificates]).T
    distances = np.linalg.norm(points[:, None] - points, norm, axis=2) / 255
    assert not ((distances <= radii[:, None]) & (answers[:, None] != answers)).any()
    assert radii.max() >= 2 / 255 and result.alpha == 0 and result.bounds == ("splitting",)
    assert certmark.predict(blocks, images, noise="splitting:0.0125").predictions == tuple(answers)


def test_a_threshold_is_certified_to_the_last_level_in_a_few_hundred_passes():
    model, levels = half_space([1, 0, 0, 0], 0, at=127.25 / 255), np.arange(256, dtype=np.uint8)
    images = levels[:, None, None] * np.ones((2, 2), np.uint8)
    rows = certmark.certify(model, images, noise="splitting:0.5", norm=1).certificates
    answers = np.array([row.prediction for row in rows])
    for level, row in enumerate(rows):
        nearest_other = abs(np.flatnonzero(answers != row.prediction) - level).min()
        assert (row.radius, row.draws) == ((nearest_other - 1) / 255, 441)


@given(st.integers(0, 12), st.sampled_from([1, 1.5, 2, 7, math.inf]), st.integers(1, 3))
def test_no_change_within_the_lattice_radius_moves_more_levels(levels, norm, dimension):
    changes = np.array([*itertools.product(range(15), repeat=dimension)])
    lengths = np.linalg.norm(changes, norm, axis=1) / 255
    assert changes[lengths <= lattice_radius(levels, norm, dimension)].sum(1).max() <= levels


def test_images_off_the_grid_and_too_few_draws_are_refused():
    box = Counting(half_space([1] * 4, 0.1))
    with pytest.raises(InputError, match="only on 8-bit images"):
        certmark.certify(box, np.full((1, 1, 2, 2), 0.5, np.float32), noise="splitting:0.5")
    with pytest.raises(InputError, match="--draws 441"):
        certmark.certify(box, grey(1), noise="splitting:0.5", draws=400)
    assert box.sent == 0
