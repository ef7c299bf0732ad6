import math
import unicodedata
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from certmark.rendering.numbers import odds_text, p_value_text, radius_text


@given(st.floats(0, 100))
def test_a_printed_radius_is_never_larger(radius):
    assert radius * 0.999 <= float(radius_text(radius)) <= radius


@given(st.floats(-1200, 0))
def test_a_printed_p_value_is_never_smaller(log10_p):
    assert log10_p <= float(Decimal(p_value_text(log10_p)).log10()) <= log10_p + 0.05


@given(st.floats(-1200, 0))
def test_odds_in_words_are_never_longer(log10_p):
    number, *word = odds_text(log10_p).removeprefix("1 in ").replace(",", "").split()
    if number.isascii():
        zeros = {"million": 6, "billion": 9, "trillion": 12}[word[0]] if word else 0
        assert -log10_p - 0.05 <= math.log10(float(number)) + zeros <= -log10_p + 1e-14
    else:
        assert int(unicodedata.normalize("NFKC", number[2:])) == math.floor(-log10_p)


def test_the_usual_error_rates_read_as_round_odds():
    assert [odds_text(math.log10(each)) for each in (0.05, 1e-3, 1e-6, 1e-9)] == [
        "1 in 20",
        "1 in 1,000",
        "1 in 1 million",
        "1 in 1 billion",
    ]
