import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from certmark import InputError
from certmark.data.framing import Framing

SIDES = st.integers(1, 90)


@settings(max_examples=50)
@given(width=SIDES, height=SIDES)
def test_framing_is_scaling_the_whole_picture_and_cutting_out_the_middle(width, height):
    pixels = np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)
    picture, shorter = Image.fromarray(pixels), min(width, height)
    scaled = picture.resize((32 * width // shorter, 32 * height // shorter), Image.BILINEAR)
    left, top = (scaled.width - 28) // 2, (scaled.height - 28) // 2
    expected = np.asarray(scaled.crop((left, top, left + 28, top + 28)), int)
    framed = Framing(crop=28 / 32, keep_aspect=True).apply(picture, 28, 28)
    assert np.abs(np.asarray(framed) - expected).max() <= 2


@pytest.mark.parametrize(("size", "corner"), [((256, 343), (16, 60)), ((341, 256), (58, 16))])
def test_a_crop_is_cut_where_torchvision_cuts_it(size, corner):
    """The corners are those of Resize(256) and CenterCrop(224), which round halves to even."""
    left, top, right, bottom = Framing.centre_crop(0.875).box(size, 224, 224)
    assert (top, left) == corner and right - left == bottom - top == 224


def test_a_crop_keeps_a_models_filter_and_is_a_share():
    own = Framing(crop=0.9, resampling="bicubic")
    assert Framing.centre_crop(1, own) == Framing(keep_aspect=True, resampling="bicubic")
    for share in 0, 224, float("nan"):
        with pytest.raises(InputError, match="--crop"):
            Framing.centre_crop(share)
