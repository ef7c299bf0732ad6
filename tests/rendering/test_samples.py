import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from certmark.rendering.samples import changed_by


@given(st.sampled_from([1, 1.5, 2, 3, 50, math.inf]), st.floats(0, 20), st.integers(0, 9))
def test_a_sample_is_changed_by_about_its_radius_and_never_more(norm, radius, seed):
    image = np.random.default_rng(seed).choice([0, 127, 128, 255], (3, 8, 8)).astype(np.uint8)
    change = (changed_by(image, radius, norm).astype(float) - image).ravel() / 255
    size, largest = np.linalg.norm(change, norm), 0.5 * image.size ** (1 / norm)
    assert min(radius, largest) / 2 - 1 / 255 <= size <= radius * (1 + 1e-12)
