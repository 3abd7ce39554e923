import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.data.traffic import ahead


@given(st.lists(st.none() | st.lists(st.integers(), max_size=1)))
def test_working_ahead_changes_no_item(items):
    assert list(ahead(items)) == items


def test_an_error_comes_in_its_turn():
    items = ahead(1 / number for number in (1, 0))
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)
