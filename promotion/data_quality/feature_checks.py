"""Checks of one column against its own history: nulls, scale, shift, codes and label leakage."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints, Mask, ratio
from promotion.data_quality.sampling import MAX_LAG, WindowedSample, compute_distances
from promotion.lifecycle.anomalies import Check

MIN_VALUE_COUNT = 20
MIN_NONZERO_COUNT = 8
MIN_NULL_SHARE_INCREASE = 0.3
MIN_MODE_SHARE_INCREASE = 0.5
MIN_SCALE_FACTOR = 10.0
# A few values, such as a monthly growth rate near 0, show less of the range.
MIN_DISCRETE_SCALE_FACTOR = 30.0
# A shift moves this share of the distribution.
MIN_SHIFTED_SHARE = 0.3
# It is also a discontinuity: a jump of the mean, in standard deviations and as a multiple of the
# reference's largest jump. Either pair suffices.
JUMP_THRESHOLDS = ((1.5, 2.0), (2.5, 1.4))
NARROW_JUMP_ROW_COUNT = 5
STEPWISE_SHARE = 0.9
# The share of rows that known categories lose, and its ratio to the reference's largest. A business
# often changes its mix of known categories, so that needs more than their replacement by new ones.
RECODE_THRESHOLDS = (0.15, 2.5)
REMIX_THRESHOLDS = (0.45, 4.0)
MAX_TRACKED_CATEGORIES = 30
BIN_COUNT = 10


@dataclass(frozen=True)
class Detection:
    """A failed check. `message` follows the column's name, and `window` is the first affected."""

    column: str
    check: Check
    message: str
    window: int


def check_distribution(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Return the first check that a column of sampled, canonical values fails."""
    checks = [check_nulls, _check_codes]
    if values.dtype.kind == "f":
        values = values.where(np.isfinite(values))
        checks = [check_nulls, _check_scale, _check_shift, _check_constant]
    if values[sample.is_reference].nunique() < 2:  # no model has learned anything from it
        checks = [check_nulls]
    return next(filter(None, (check(sample, values) for check in checks)), None)


def check_nulls(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Detect a share of nulls far above any since the column was first filled."""
    counts = np.bincount(sample.windows)
    shares = np.bincount(sample.windows, values.isna()) / counts
    filled_windows = np.flatnonzero(shares[: sample.reference_count] < 1)
    if not len(filled_windows):
        return None
    # The first filled window may be so only in part.
    first_window = min(filled_windows[0] + bool(filled_windows[0]), sample.reference_count - 1)
    highest = shares[first_window : sample.reference_count].max()
    new_shares = shares[sample.reference_count :]
    has_vanished = (new_shares == 1) & ((1 - highest) * counts[sample.reference_count :] > 20)
    is_anomalous = has_vanished | (new_shares > highest + MIN_NULL_SHARE_INCREASE)
    if not is_anomalous.any():
        return None
    message = f"is empty in {new_shares.max():.0%} of rows, against at most {highest:.0%} before"
    window = sample.reference_count + int(is_anomalous.argmax())
    return Detection(str(values.name), Check.EMPTY, message, window)


def check_leakage(sample: WindowedSample, values: pd.Series, targets: Floats) -> Detection | None:
    """Detect a feature that explains far more of `targets` (rows, outputs) than it ever has."""
    explained = _compute_explained_variance(sample, values, targets)
    highest = max(float(explained[: sample.reference_count].max()), 0.0)
    threshold = min(0.35 + 0.65 * highest, 0.15 + 3 * highest)
    new = explained[sample.reference_count :]
    is_anomalous = new > threshold
    # One window of a weak relation may be an event, such as a storm. A leak lasts.
    if not (is_anomalous[-2:].all() or new.max() > 0.7 + highest):
        return None
    message = (
        f"has started to leak the label: it explains {new.max():.0%} of its variance, against at "
        f"most {highest:.0%} before"
    )
    window = sample.reference_count + int(is_anomalous.argmax())
    return Detection(str(values.name), Check.LEAK, message, window)


def _compute_explained_variance(
    sample: WindowedSample, values: pd.Series, targets: Floats
) -> Floats:
    """Return each window's adjusted R² of `targets` on the binned `values`. Null is a bin."""
    if values.dtype.kind == "f":
        ranks = values.groupby(sample.windows).rank(method="min", pct=True)
        codes = np.ceil(ranks.fillna(0).to_numpy() * BIN_COUNT).astype(int)
    else:
        # By frequency in the new rows too, since a leak may bring values of its own.
        codes = _rank_categories(values.cat.codes.to_numpy() + 1, ~sample.is_reference, BIN_COUNT)
    counts = sample.count_codes(codes)
    keys = sample.windows * counts.shape[1] + codes
    row_counts = counts.sum(axis=1)
    between = np.zeros(sample.window_count)
    total = np.zeros(sample.window_count)
    for target in targets.T:
        centred = target - (np.bincount(sample.windows, target) / row_counts)[sample.windows]
        sums = np.bincount(keys, centred, counts.size).reshape(counts.shape)
        between += ratio(sums**2, counts).sum(axis=1)
        total += np.bincount(sample.windows, centred**2)
    degrees_of_freedom = row_counts - (counts > 0).sum(axis=1)
    adjusted = 1 - (1 - ratio(between, total)) * ratio(row_counts - 1.0, degrees_of_freedom)
    # A window with a handful of positives can be explained by chance.
    return np.where((degrees_of_freedom >= MIN_VALUE_COUNT) & (total > 3), adjusted, 0.0)


def _check_scale(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Detect a change of units: the median nonzero magnitude leaves its range by a factor."""
    magnitudes = np.abs(values.where(values != 0).to_numpy())
    medians = sample.compute_quantiles(magnitudes, [0.5], MIN_NONZERO_COUNT)[:, 0]
    reference = medians[: sample.reference_count]
    new = medians[sample.reference_count :]
    if np.isfinite(reference).sum() < sample.reference_count / 2:
        # The column is too sparse for windows, so all reference rows meet all new rows.
        parts = [magnitudes[is_part] for is_part in (sample.is_reference, ~sample.is_reference)]
        parts = [part[~np.isnan(part)] for part in parts]
        if min(map(len, parts)) < MIN_NONZERO_COUNT:
            return None
        reference = np.append(reference, np.quantile(parts[0], [0.4, 0.6]))
        new = np.median(parts[1], keepdims=True)
    low, typical, high = np.nanquantile(reference, [0, 0.5, 1])
    is_continuous = values[sample.is_reference].nunique() >= MIN_VALUE_COUNT
    factor = max(MIN_SCALE_FACTOR if is_continuous else MIN_DISCRETE_SCALE_FACTOR, high / low)
    excess = np.nan_to_num(np.maximum(new / high, low / new)) / factor
    is_anomalous = excess > 1
    # A lone window may be a seasonal peak.
    if is_anomalous.sum() < min(2, len(new)) and excess.max() < 3:
        return None
    index = int(is_anomalous.argmax())
    message = f"is typically {new[index]:.4g}, against {typical:.4g} before"
    return Detection(str(values.name), Check.RESCALED, message, sample.reference_count + index)


def _check_shift(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Detect a distribution that moves far and at once. A trend or a season moves gradually."""
    numbers = values.to_numpy()
    quartiles = sample.compute_quantiles(numbers, [0.25, 0.5, 0.75], MIN_VALUE_COUNT)
    distances = compute_distances(quartiles)
    change = sample.find_largest_change(distances)
    has_reverted = distances[-1, change.earlier_window] < change.size / 2
    if change.size <= change.reference_size or has_reverted:
        return None
    edges = np.unique(np.nanquantile(numbers, np.linspace(0, 1, 4 * BIN_COUNT + 1)))
    counts = sample.count_codes(np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers)))
    from_below = _compute_lost_shares(sample, counts, cumulative=True)
    from_above = _compute_lost_shares(sample, counts[:, ::-1], cumulative=True)
    lost_shares = np.maximum(from_below, from_above).max(axis=-1)
    # The end of a spike is a large change too, but it leads back to the usual distribution.
    usual_loss = np.median(np.nan_to_num(lost_shares[-1, : sample.reference_count]))
    if min(sample.find_largest_change(lost_shares).size, usual_loss) <= MIN_SHIFTED_SHARE:
        return None
    if _is_stepwise(sample, values, lost_shares) or not any(
        _has_jump(sample, scaled) for scaled in _list_scales(numbers)
    ):
        return None
    before, after = quartiles[[change.earlier_window, change.later_window]]
    message = (
        f"has its middle half at {after[0]:.4g} to {after[2]:.4g}, against {before[0]:.4g} to "
        f"{before[2]:.4g} just before"
    )
    return Detection(str(values.name), Check.SHIFTED, message, change.earlier_window + 1)


def _check_constant(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Detect one value, such as a default of 0, that takes over the column."""
    counts = values.groupby(sample.windows).value_counts()
    mode_counts = counts.groupby(level=0).max().reindex(range(sample.window_count), fill_value=0)
    shares = mode_counts.to_numpy() / np.bincount(sample.windows).clip(MIN_VALUE_COUNT)
    highest = shares[: sample.reference_count].max()
    is_anomalous = shares[sample.reference_count :] > max(highest + MIN_MODE_SHARE_INCREASE, 0.9)
    if not is_anomalous.any():
        return None
    window = sample.reference_count + int(is_anomalous.argmax())
    mode = values[sample.windows == window].mode().iloc[0]
    message = (
        f"is {mode:.4g} in {shares[window]:.0%} of rows, and no value had over {highest:.0%} before"
    )
    return Detection(str(values.name), Check.SHIFTED, message, window)


def _check_codes(sample: WindowedSample, values: pd.Series) -> Detection | None:
    """Detect known categories that vanish. New ones beside them, as of new stores, are normal."""
    codes = values.cat.codes.to_numpy().astype(int)
    first_windows = pd.Series(sample.windows).groupby(codes).transform("min").to_numpy()
    is_unseen = (first_windows == sample.windows) & (sample.windows > 0) & (codes >= 0)
    # The columns: the common values, then all other known values, then the unseen ones.
    ranks = _rank_categories(codes + 1, sample.is_reference, MAX_TRACKED_CATEGORIES)
    ranks[is_unseen & (ranks == MAX_TRACKED_CATEGORIES)] += 1
    counts = sample.count_codes(np.where(codes < 0, -1, ranks))
    lost_shares = _compute_lost_shares(sample, counts)[..., : MAX_TRACKED_CATEGORIES + 1]
    lost_shares[:, 0] = 0  # in the first window, known and unseen values cannot be told apart
    # Sampling noise makes every share vary, so only those that at least halve count.
    shares = ratio(counts * 1.0, counts.sum(axis=1, keepdims=True))[:, : lost_shares.shape[-1]]
    is_halved = lost_shares > shares / 2
    change = sample.find_largest_change((lost_shares * is_halved).sum(axis=-1))
    is_after = sample.windows == change.later_window
    is_new_value = (first_windows >= sample.reference_count) & (codes >= 0)
    unseen_share = is_new_value[is_after].mean()
    is_replaced = unseen_share > change.size / 2
    min_share, min_ratio = RECODE_THRESHOLDS if is_replaced else REMIX_THRESHOLDS
    if change.size <= max(min_share, min_ratio * change.reference_size):
        return None
    message = f"has values never seen before in {unseen_share:.0%} of rows"
    if not is_replaced:
        before = values[sample.windows == change.earlier_window].value_counts(normalize=True)
        after = values[is_after].value_counts(normalize=True)
        value = str((after - before).abs().idxmax())
        message = (
            f'is "{value[:60]}" in {after[value]:.0%} of rows, against {before[value]:.0%} before'
        )
    return Detection(str(values.name), Check.RECODED, message, change.earlier_window + 1)


def _rank_categories(codes: Ints, is_counted: Mask, limit: int) -> Ints:
    """Renumber `codes` by frequency among the rows `is_counted`. Rare ones all get `limit`."""
    counts = np.bincount(codes[is_counted], minlength=codes.max() + 1)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.asarray(np.where(counts > 0, ranks.clip(max=limit), limit)[codes])


def _compute_lost_shares(sample: WindowedSample, counts: Ints, cumulative: bool = False) -> Floats:
    """Return the share of rows that each bin loses, as (later window, earlier window, bins).

    A bin must shrink both in its share and in its rows per unit of time. So neither more rows in
    other bins nor a lower volume counts as a loss.
    """
    totals = counts.sum(axis=1, keepdims=True)
    shares = np.where(totals >= MIN_VALUE_COUNT, ratio(counts * 1.0, totals), np.nan)
    if cumulative:
        shares = shares.cumsum(axis=1)
    growth = np.maximum(sample.volumes[:, None] / sample.volumes[None], 1)
    return np.asarray((shares[None] - shares[:, None] * growth[..., None]).clip(0))


def _is_stepwise(sample: WindowedSample, values: pd.Series, lost_shares: Floats) -> bool:
    """Whether the column moves on to new values with the time, as a month or a price index does.

    A counter or a week number may wrap around or jump, although history has not shown it.
    """
    losses = np.nan_to_num(np.diagonal(lost_shares, -MAX_LAG)[: sample.reference_count - MAX_LAG])
    has_few_values = values.groupby(sample.windows).nunique().median() < BIN_COUNT
    return bool((losses.max() if has_few_values else np.median(losses)) >= STEPWISE_SHARE)


def _list_scales(numbers: Floats) -> list[Floats]:
    """Return the numbers, and on a logarithmic scale too if they are not negative."""
    positive = numbers[numbers > 0]
    if np.nanmin(numbers) < 0 or not len(positive):
        return [numbers]
    return [numbers, np.log(numbers + np.quantile(positive, 0.02))]


def _has_jump(sample: WindowedSample, numbers: Floats) -> bool:
    """Whether the mean jumps between two consecutive time values, by more than it ever has.

    The jump must make up at least half of the whole shift since the reference.
    """
    is_known = ~np.isnan(numbers)
    is_reference = sample.is_reference[is_known]
    numbers = numbers[is_known]
    for is_part in (is_reference, ~is_reference):
        numbers[is_part] = numbers[is_part].clip(*np.quantile(numbers[is_part], [0.02, 0.98]))
    cuts = np.append(np.unique(sample.times[is_known], return_index=True)[1], len(numbers))
    sums = np.append(0, numbers.cumsum())
    reference_row_count = is_reference.sum()
    deviation = numbers[is_reference].std()
    windows = sample.windows[is_known]
    last_mean = numbers[windows == windows[-1]].mean()
    total_shift = abs(last_mean - numbers[windows == windows[reference_row_count - 1]].mean())
    # Means are taken over whole time values. Few rows suit a smooth series, and many a noisy one.
    wide_row_count = max(2 * MIN_VALUE_COUNT, len(numbers) // sample.window_count // 6)
    for width in (NARROW_JUMP_ROW_COUNT, wide_row_count):
        inner = cuts[(cuts >= width) & (cuts <= len(numbers) - width)]
        starts = cuts[np.searchsorted(cuts, inner - width, "right") - 1]
        ends = cuts[np.searchsorted(cuts, inner + width)]
        before = (sums[inner] - sums[starts]) / (inner - starts)
        after = (sums[ends] - sums[inner]) / (ends - inner)
        jumps = np.abs(after - before)
        highest = jumps[ends <= reference_row_count].max(initial=0)
        threshold = min(max(a * deviation, b * highest) for a, b in JUMP_THRESHOLDS)
        if jumps[inner >= reference_row_count].max(initial=0) > max(threshold, total_shift / 2):
            return True
    return False
