"""Category dropout, which trains a model to predict an unseen category as a typical one."""

from collections.abc import Mapping

import numpy as np

from promotion.arrays import Floats

# Columns with at least this many categories are treated as ids: new values are routine there.
MIN_ID_CARDINALITY = 20
ID_DROPOUT_RATE = 0.05
CATEGORY_DROPOUT_RATE = 0.02
# Below this share, rows whose value is too rare for a code do not represent unseen values.
MIN_REPRESENTATIVE_SHARE = 0.1


def mask_categories(matrix: Floats, unseen_codes: Mapping[int, int]) -> None:
    """Give a random share of each categorical column its code for unseen values, in place.

    Args:
        matrix: Encoded training rows, of shape (rows, columns).
        unseen_codes: The code of an unseen value, by column index.
    """
    for column_index, unseen_code in unseen_codes.items():
        codes = matrix[:, column_index]
        is_rare = codes == unseen_code
        if is_rare.mean() < MIN_REPRESENTATIVE_SHARE:
            codes[is_rare] = unseen_code + 1  # the encoder never gives this code to a request
        rate = ID_DROPOUT_RATE if unseen_code >= MIN_ID_CARDINALITY else CATEGORY_DROPOUT_RATE
        is_dropped = np.random.default_rng(column_index).random(len(codes)) < rate
        codes[is_dropped & ~np.isnan(codes)] = unseen_code
