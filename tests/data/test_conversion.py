"""Radii in the given pixels, against dense matrices that are read off Pillow and the real code."""

import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import certmark
from certmark import InputError
from certmark.data.conversion import Conversion
from certmark.data.framing import Framing
from certmark.data.images import Images
from certmark.data.loading import open_data
from certmark.data.pictures import Pictures, Uploads, conversions, unrounded
from certmark.data.request import Request

FILTERS = "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"
NORMS = 1, 1.5, 2, 4, math.inf
SHAPES = st.tuples(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9))
FRAMINGS = st.builds(
    Framing,
    crop=st.sampled_from([1, 0.875, 0.5]),
    keep_aspect=st.booleans(),
    resampling=st.sampled_from(FILTERS),
)
QUICK = settings(max_examples=60, deadline=None, derandomize=True)


def png(pixels):
    picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures(arrays, shape, framing=None):
    return Images.of(Pictures(Uploads([*map(png, arrays)]), shape, framing))


def noise(shape, low=0, high=256, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, dtype=np.uint8)


def distances(batch, norm):
    """From the first image to each of the others."""
    changes = (batch[1:].astype(float) - batch[0]).reshape(len(batch) - 1, -1)
    return np.linalg.norm(changes, norm, axis=1)


def worst_direction(matrix, norm):
    """Exact in L1 and L∞; in other norms, by Boyd's power method."""
    if norm == 1:
        return np.eye(matrix.shape[1])[np.abs(matrix).sum(0).argmax()]
    if norm == math.inf:
        return np.sign(matrix[np.abs(matrix).sum(1).argmax()])
    direction = np.linalg.svd(matrix)[2][0]
    for _ in range(30):
        out = matrix @ direction
        back = matrix.T @ (np.sign(out) * np.abs(out) ** (norm - 1))
        direction = np.sign(back) * np.abs(back / np.abs(back).max()) ** (1 / (norm - 1))
    return direction


@QUICK
@given(SHAPES, SHAPES, FRAMINGS)
def test_the_worst_change_grows_by_what_the_radius_loses(source, shape, framing):
    size = math.prod(source)
    conversion = Conversion(source, shape, framing, 255, rounds=False)
    grey = np.full(source, 128.0)

    def moved(change):  # too little to be clipped
        after, before = conversion.apply(grey + 32 * change.reshape(source)), conversion.apply(grey)
        return (after.astype(float) - before).ravel() * 255 / 32

    matrix = np.stack([moved(pixel) for pixel in np.eye(size)], axis=1)
    for norm in NORMS:
        worst = worst_direction(matrix, norm)
        growth = max(1, np.linalg.norm(moved(worst), norm) / np.linalg.norm(worst, norm))
        radius = conversion.radius(1, norm)
        assert radius * growth <= 1 + 1e-4
        assert radius * growth >= (0.999 if norm in (1, 2, math.inf) else 0.5)
        assert conversion.radius(conversion.needed(0.3, norm), norm) >= 0.3
        assert conversion.needed(0.3, norm) == pytest.approx(0.3 / radius, rel=0.01)


@QUICK
@given(SHAPES, SHAPES, FRAMINGS)
def test_the_rounded_conversion_keeps_its_own_bound(source, shape, framing):
    first, size = noise(source, 2, 254), math.prod(source)
    steps = [*np.eye(size), np.ones(size), *np.random.default_rng(1).integers(-2, 3, (8, size))]
    arrays = np.array([first, *(first + step.reshape(source) for step in steps)]).astype(np.uint8)
    images = pictures(arrays, shape, framing)
    levels, conversion = images.pixels[images.rows], conversions(images)[0]
    for norm in NORMS:
        growth = 1 / conversion.radius(1, norm)
        assert np.all(distances(levels, norm) <= growth * distances(arrays, norm) + 1e-9)


def test_rounding_outgrows_the_bound_of_the_unrounded_conversion():
    """Each pixel of the half-size picture is on the point of rounding up."""
    before = np.zeros((1, 2, 16), np.uint8)
    before[0, 0, ::2] = 1
    after = before.copy()
    after[0, 0, ::2] = 0
    images = pictures([before, after], (1, 1, 8), Framing(resampling="box"))
    assert distances(images.batch(), 1)[0] > 3.9 * distances(unrounded(images).batch(), 1)[0] > 0


@pytest.mark.parametrize("resampling", FILTERS)
@pytest.mark.parametrize("source", [(3, 61, 47), (1, 9, 14), (3, 32, 40), (1, 1100, 1000)])
def test_unrounded_pixels_are_pillows_but_for_rounding(resampling, source):
    for shape, crop in ((3, 16, 20), 1), ((1, 24, 24), 0.875):
        framing = Framing(crop=crop, keep_aspect=crop < 1, resampling=resampling)
        images = pictures([noise(source)], shape, framing)
        assert np.abs(unrounded(images).batch() - images.batch()).max() * 255 < 2.5


@pytest.mark.parametrize("norm", NORMS)
def test_only_a_picture_that_grows_loses_radius(norm):
    sources = (3, 28, 28), (3, 90, 61), (3, 14, 14), (1, 28, 28)
    images = unrounded(pictures(map(noise, sources), (3, 28, 28)))
    same, shrunk, enlarged, grey = (each.radius(0.5, norm) for each in conversions(images))
    assert same == 0.5 and 0.49999 < shrunk <= 0.5
    assert enlarged == pytest.approx(0.5 / 4 ** (1 / norm), rel=1e-3)
    assert grey == pytest.approx(0.5 / 3 ** (1 / norm), rel=1e-3)
    assert images.digests[0] == Images.of(noise((1, 3, 28, 28))).digests[0]
    assert conversions(images.subset(np.array([3, 2]))) == conversions(images)[:1:-1]
    assert np.array_equal(images.cached().batch(), images.batch())


def test_arrays_and_opened_data_lose_what_their_files_would(tmp_path):
    grey, colour = noise((1, 7, 7)), noise((3, 7, 7))
    (tmp_path / "a.png").write_bytes(png(grey))
    (tmp_path / "b.png").write_bytes(png(colour))
    opened = certmark.load_data(tmp_path)

    def radii(data, change=unrounded):
        images = change(open_data(data, Request((3, 14, 14), resize=True)).load(None, ["all"]))
        return [each.radius(1, 2) for each in conversions(images)], images.batch()

    (direct, pixels), (reopened, again) = radii(tmp_path), radii(opened)
    assert direct == pytest.approx([12**-0.5, 0.5], rel=1e-4) == reopened
    assert np.abs(pixels - again).max() < 1e-6
    floats = colour[None] / np.float32(300)
    assert radii(colour[None])[0] == pytest.approx([0.5], rel=1e-4) == radii(floats)[0]
    assert np.abs(radii(floats)[1] * 300 / 255 - pixels[1]).max() < 1e-6
    assert radii(floats, lambda images: images)[0] == [0]  # rounding can undo any radius
    assert 1 / 8 <= radii(colour[None], lambda images: images)[0][0] < 1 / 7  # 4×4 outputs from 2×2
    assert radii(noise((1, 3, 14, 14)))[0] == [1]


def test_a_16_bit_picture_keeps_its_radius_unless_it_is_rounded():
    before = np.full((1, 4, 4), 257 * 100 + 128, np.uint16)
    images = pictures([before, before + 1], (1, 4, 4))
    for each in images, unrounded(images):
        growth = 1 / conversions(each)[0].radius(1, 2)
        assert distances(each.batch(), 2)[0] == pytest.approx(growth * 4 / 65535, rel=0.01)


def test_a_side_too_long_for_its_weights_is_refused():
    with pytest.raises(InputError, match="65,535"):
        unrounded(pictures([np.zeros((1, 1, 70_000), np.uint8)], (1, 4, 4))).batch()
