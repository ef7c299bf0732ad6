from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from certmark.rendering.numbers import p_value_text, radius_text


@given(st.floats(0, 100))
def test_a_printed_radius_is_never_larger(radius):
    assert radius * 0.999 <= float(radius_text(radius)) <= radius


@given(st.floats(-1200, 0))
def test_a_printed_p_value_is_never_smaller(log10_p):
    assert log10_p <= float(Decimal(p_value_text(log10_p)).log10()) <= log10_p + 0.05
