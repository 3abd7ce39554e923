import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.config import Choice, Range
from promotion.search.space import Space


def values(dimension, positions):
    return [Space({"x": dimension}).decode(np.array([position]))["x"] for position in positions]


@given(st.integers(0, 50), st.integers(1, 1000), st.booleans(), st.booleans())
def test_a_range_rises_from_low_to_high(low, width, log, integer):
    found = values(
        Range(low=low, high=low + width, log=log, integer=integer), np.linspace(0, 1, 30)
    )
    assert found == sorted(found)
    assert (found[0], found[-1]) == pytest.approx((low, low + width))
    assert all(isinstance(value, int) for value in found) == integer


def test_a_log_range_from_zero_spends_its_length_on_small_values():
    assert values(Range(low=0, high=10, log=True), [0.5])[0] == pytest.approx(0.31, abs=0.01)


@pytest.mark.parametrize(
    "dimension", [Range(low=2, high=4, integer=True), Choice(choices=(2, 3, 4))]
)
def test_discrete_values_are_equally_likely(dimension):
    assert values(dimension, np.linspace(0.01, 0.99, 30)) == [2] * 10 + [3] * 10 + [4] * 10


def test_a_fixed_value_takes_no_axis():
    space = Space({"depth": 3, "eta": Range(low=0, high=1)})
    assert space.decode(np.array([0.25])) == {"depth": 3, "eta": 0.25}
