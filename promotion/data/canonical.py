"""Canonical values of parsed rows, so that 11 and 11.0, or Oslo and OSLO, compare as equal."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from promotion.arrays import Ints
from promotion.data.cells import fold_text, value_of
from promotion.data.labels import class_key

FLOAT32_LIMIT = 1e38


def canonicalize_feature(values: pd.Series) -> pd.Series:
    """Return numbers in single precision, and text as categories that are sorted by their key."""
    if values.dtype.kind == "f":
        return values.clip(-FLOAT32_LIMIT, FLOAT32_LIMIT).astype(np.float32).astype(float) + 0.0
    return _merge_categories(values, _get_category_key)


def canonicalize_labels(labels: pd.Series) -> pd.Series:
    """As `canonicalize_feature`, with the equivalence of class names."""
    labels = labels.reset_index(drop=True)
    if labels.dtype.kind == "f":
        return canonicalize_feature(labels)
    return _merge_categories(labels, class_key)


def hash_rows(columns: Iterable[pd.Series]) -> Ints:
    """Hash each row of columns of equal length. The order of the columns does not matter."""
    column_hashes = (
        pd.util.hash_array(
            pd.util.hash_pandas_object(column, index=False).to_numpy()
            ^ pd.util.hash_array(np.array([str(column.name).casefold()], dtype=object))
        )
        for column in columns
    )
    return np.asarray(sum(column_hashes))


def _get_category_key(text: str) -> str:
    value = value_of(text)
    return fold_text(value) if isinstance(value, str) else str(value).removesuffix(".0")


def _merge_categories(values: pd.Series, get_key: Callable[[str], str]) -> pd.Series:
    codes, distinct = pd.factorize(values)
    keys = pd.Index([get_key(str(text)) for text in distinct], dtype="str")
    key_codes, categories = pd.factorize(keys, sort=True)
    merged = pd.Categorical.from_codes(np.append(key_codes, -1)[codes], categories)
    return pd.Series(merged, name=values.name)
