from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from certmark.rendering.curves import Curve
from certmark.smoothing.accuracies import Scoring
from certmark.smoothing.certificates import Certificate
from certmark.smoothing.noise_search import robust_score
from certmark.stats.intervals import Intervals

RADII = st.sampled_from([0, 0.25, 0.5]) | st.floats(0, 3)
ROW = st.builds(
    Certificate.model_construct,
    label=st.just(0),
    prediction=st.sampled_from([0, 1, None]),
    radius=RADII,
)
ROWS = st.lists(ROW, min_size=6, max_size=6)


def curve(rows):
    return Curve.of(SimpleNamespace(rows=rows))


@given(ROWS, RADII)
def test_a_curve_agrees_with_certify(rows, radius):
    assert curve(rows).at([radius]) == [Scoring(0, Intervals()).at_radius(rows, radius).accuracy]


@given(st.lists(ROWS, min_size=1, max_size=3))
def test_the_area_under_the_best_curve_is_tune_noises_robust_score(runs):
    expected = robust_score([[row.radius * (row.prediction == 0) for row in rows] for rows in runs])
    assert Curve.best_of([*map(curve, runs)]).area == pytest.approx(expected)


@pytest.mark.parametrize("count", [0, 1, 7, 5000])
def test_the_drawn_line_never_lies_above_the_curve(count):
    radii = np.sort(np.random.default_rng(0).random(count))
    whole = Curve(radii, np.arange(count, 0, -1) / max(count, 1))
    x, y = whole.corners
    assert (y <= whole.at(x)).all() and len(x) <= 2001
    assert np.trapezoid(y, x) == pytest.approx(whole.area, abs=0.002)
