"""Finding the rows of a rolling table that were loaded more than once.

Equal rows also occur naturally, so without an id the evidence must be a repeated load.
"""

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints, Mask

# A repeated load has at least this many distinct rows. Fewer could repeat by chance.
MIN_DISTINCT_ROW_COUNT = 20


def find_duplicates(row_hashes: Ints, times: Floats, has_id: Mask) -> Mask:
    """Mark the extra copies of rows.

    Args:
        row_hashes: Each row's hash, which covers its time and id, in the source's order.
        times: Each row's time.
        has_id: The rows with a value in `data.id`, for which an equal hash is evidence enough.
    """
    is_repeat = pd.Index(row_hashes).duplicated()
    is_duplicate = is_repeat & has_id
    if (is_repeat & ~has_id).sum() < MIN_DISTINCT_ROW_COUNT:
        return is_duplicate
    indices = np.flatnonzero(~has_id)
    is_duplicate[indices] = _find_repeated_runs(row_hashes[indices])
    indices = np.flatnonzero(~has_id & ~is_duplicate)
    is_duplicate[indices] = _find_repeated_periods(row_hashes[indices], times[indices])
    return is_duplicate


def _find_repeated_runs(row_hashes: Ints) -> Mask:
    """Mark each contiguous run of rows that repeats an earlier run, in the same order."""
    run_length = MIN_DISTINCT_ROW_COUNT
    is_duplicate = np.zeros(len(row_hashes), dtype=bool)
    # Natural repeats of a row are skipped, so that they cannot make up a run.
    starts = np.flatnonzero(np.append(True, row_hashes[1:] != row_hashes[:-1]))
    if len(starts) < 2 * run_length:
        return is_duplicate
    lengths = np.diff(starts, append=len(row_hashes))
    tokens = row_hashes[starts] + lengths.astype(np.uint64)
    window_count = len(tokens) - run_length + 1
    window_hashes = np.zeros(window_count, dtype=np.uint64)
    for offset in range(run_length):
        window_hashes = pd.util.hash_array(window_hashes) ^ tokens[offset : offset + window_count]
    is_repeated_window = pd.Index(window_hashes).duplicated()
    is_covered = np.convolve(is_repeated_window, np.ones(run_length, dtype=int)) > 0
    # A sequence of a few distinct rows repeats by chance, once the table is long enough.
    run_indices = np.cumsum(np.diff(is_covered, prepend=False))
    distinct_counts = pd.Series(row_hashes[starts]).groupby(run_indices).transform("nunique")
    return np.repeat(is_covered & (distinct_counts.to_numpy() >= run_length), lengths)


def _find_repeated_periods(row_hashes: Ints, times: Floats) -> Mask:
    """Mark the copies in runs of time values whose rows all occur a multiple of k > 1 times."""
    _, first_indices, groups, counts = np.unique(
        row_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(times[first_indices], kind="stable")
    _, time_starts, time_indices = np.unique(
        times[first_indices][order], return_index=True, return_inverse=True
    )
    is_multiplied = np.gcd.reduceat(counts[order], time_starts) > 1
    run_indices = np.cumsum(np.diff(is_multiplied, prepend=not is_multiplied[0]))[time_indices] - 1
    run_starts = np.flatnonzero(np.diff(run_indices, prepend=-1))
    is_long = np.bincount(run_indices) >= MIN_DISTINCT_ROW_COUNT
    load_counts = np.ones(len(counts), dtype=int)
    # Parts of a run may have been loaded more often than others. Then each time value has its own.
    run_factors = np.gcd.reduceat(counts[order], run_starts)[run_indices]
    time_factors = np.gcd.reduceat(counts[order], time_starts)[time_indices]
    factors = np.where(run_factors > 1, run_factors, time_factors)
    load_counts[order] = np.where(is_long[run_indices], factors, 1)
    occurrences = pd.Series(groups).groupby(groups).cumcount().to_numpy()
    return np.asarray(occurrences >= (counts // load_counts)[groups])
