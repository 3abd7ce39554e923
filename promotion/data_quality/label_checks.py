"""Checks of the label: its distribution and its relation to the features, also by segment."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import xgboost as xgb

from promotion.arrays import Floats, Mask
from promotion.config import DAY
from promotion.data.parsed_rows import ParsedRows
from promotion.data.windows import Span, Timeline, is_within
from promotion.data_quality.feature_checks import check_distribution
from promotion.data_quality.sampling import WindowedSample, compute_distances

MIN_UNLABELLED_SHARE_INCREASE = 0.15
MIN_ODDS_RATIO = 8.0
# Several threads would only wait for each other, while other processes start.
PROBE_PARAMETERS = {"max_depth": 4, "min_child_weight": 20, "max_bin": 32, "nthread": 1}
PROBE_ROUND_COUNT = 20
MAX_PROBE_ROW_COUNT = 6000
MAX_PROBE_CATEGORY_COUNT = 200
MAX_TARGET_COUNT = 5
# A run of one label is improbable below exp(−this). Holidays are shorter than these durations.
MIN_RUN_SURPRISAL = 14.0
MIN_FINAL_RUN_SECONDS = 3 * DAY
MIN_INNER_RUN_SECONDS = 12 * DAY
MIN_SEGMENT_SHARE = 0.04
MIN_SEGMENT_ROW_COUNT = 40
MAX_SEGMENT_COLUMN_COUNT = 30
MAX_INTEGER_CODE_COUNT = 25
MIN_INTACT_SHARE = 0.25
MIN_CORRELATION_DROP = 0.18
MIN_SEGMENT_CORRELATION_DROP = 0.45
MIN_Z_SCORE = 5.0


@dataclass(frozen=True)
class _Probe:
    """A small model's out-of-time predictions of `targets`, from the window `first_window` on."""

    targets: Floats
    predictions: Floats
    first_window: int

    def compute_correlation(self, is_selected: Mask) -> float:
        targets = self.targets[is_selected] - self.targets[is_selected].mean(axis=0)
        predictions = self.predictions[is_selected] - self.predictions[is_selected].mean(axis=0)
        norm = np.linalg.norm(targets) * np.linalg.norm(predictions)
        return float((targets * predictions).sum() / norm) if norm > 1e-6 else 0.0


def encode_targets(sample: WindowedSample, labels: pd.Series) -> Floats:
    """Return (rows, outputs): a number's rank within its window, or indicators of the classes."""
    if labels.dtype.kind == "f":
        return labels.groupby(sample.windows).rank(pct=True).to_numpy()[:, None]
    counts = labels.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    classes = counts.index[: np.clip(labels.nunique() - 1, 1, MAX_TARGET_COUNT)]
    return np.column_stack([labels == name for name in classes]).astype(float)


def _encode_levels(sample: WindowedSample, labels: pd.Series) -> Floats:
    """As `encode_targets`, but a number becomes the logarithm of its magnitude."""
    if labels.dtype.kind != "f":
        return encode_targets(sample, labels)
    magnitudes = labels.abs().to_numpy()
    floor = 0.01 * (magnitudes[sample.is_reference].mean() or 1.0)
    return np.asarray(np.log(magnitudes + floor)[:, None])


def is_leak_confined(sample: WindowedSample, values: pd.Series, labels: pd.Series) -> bool:
    """Whether a column that seems to leak the label may instead mark a segment with bad labels.

    A leak removes the label's variance within all of the column's values. A fault in one segment
    leaves it as it was within the others.
    """
    if values.nunique() > MAX_INTEGER_CODE_COUNT and values.dtype.kind == "f":
        return False
    levels = pd.DataFrame(_encode_levels(sample, labels))
    is_last = sample.windows == sample.window_count - 1
    before = levels[sample.is_reference].groupby(values[sample.is_reference]).var().sum(axis=1)
    after = levels[is_last].groupby(values[is_last]).var().sum(axis=1)
    intact_values = after.index[after > before.reindex(after.index) / 2]
    return bool(values[is_last].isin(intact_values).mean() >= MIN_INTACT_SHARE)


def check_missing_labels(timeline: Timeline, span: Span) -> str | None:
    """Describe a rise in the share of rows without a label, if there is one."""

    def compute_share(within: Span) -> float:
        is_labelled = is_within(timeline.times, within) & timeline.labelled
        blank_count = int(timeline.blank(within).sum())
        return blank_count / max(blank_count + int(is_labelled.sum()), 1)

    share = compute_share(span)
    usual_share = compute_share((-np.inf, span[0]))
    if share <= usual_share + MIN_UNLABELLED_SHARE_INCREASE:
        return None
    return (
        f"is empty in {share:.0%} of rows, against {usual_share:.0%} before (if labels come late, "
        "set data.label_delay)"
    )


def check_labels(
    parsed: ParsedRows, sample: WindowedSample, features: pd.DataFrame, segments: pd.DataFrame
) -> str | None:
    """Describe the first check that the label fails, if any.

    Args:
        features: The sampled features that the label should follow from.
        segments: The sampled columns within whose values the label is checked too.
    """
    labels = sample.select(parsed.labels)
    if parsed.timeline.config.task == "binary":
        message = _check_odds(sample, labels)
    else:
        detection = check_distribution(sample, labels)
        message = detection.message if detection else None
    message = message or _check_constant_run(sample, labels, parsed.timeline)
    if message:
        return message
    probe = _fit_probe(sample, features, encode_targets(sample, labels))
    return _check_predictability(sample, probe) or _check_segments(sample, segments, labels, probe)


def _check_odds(sample: WindowedSample, labels: pd.Series) -> str | None:
    """Two classes are compared by their odds, so that a rare one cannot vanish unnoticed."""
    rare_class = labels.value_counts(sort=False).idxmin()
    counts = np.bincount(sample.windows, labels == rare_class)
    row_counts = np.bincount(sample.windows)
    log_odds = np.log((counts + 2) / (row_counts - counts + 2))
    change = sample.find_largest_change(compute_distances(log_odds[:, None]))
    if change.size <= max(np.log(MIN_ODDS_RATIO), 2 * change.reference_size):
        return None
    before, after = (counts / row_counts)[[change.earlier_window, change.later_window]]
    return f'is "{rare_class}" in {after:.1%} of rows, against {before:.1%} before'


def _check_constant_run(
    sample: WindowedSample, labels: pd.Series, timeline: Timeline
) -> str | None:
    """Detect consecutive time values with one label, as when outcomes are not yet filled in."""
    codes = pd.factorize(labels, sort=True)[0]
    times, starts, row_counts = np.unique(sample.times, return_index=True, return_counts=True)
    is_constant = np.minimum.reduceat(codes, starts) == np.maximum.reduceat(codes, starts)
    time_codes = np.where(is_constant, codes[starts], -1)
    firsts = np.flatnonzero(np.diff(time_codes, prepend=-2))
    lasts = np.append(firsts[1:], len(times)) - 1
    shares = np.bincount(codes, sample.is_reference) / sample.is_reference.sum()
    surprisals = (
        np.add.reduceat(row_counts, firsts) * -np.log(shares.clip(0.01))[time_codes[firsts]]
    )
    surprisals[time_codes[firsts] < 0] = 0
    is_new = ~sample.is_reference[starts[lasts]]
    is_anomalous = is_new & (
        surprisals > max(MIN_RUN_SURPRISAL, 2 * surprisals[~is_new].max(initial=0))
    )
    if timeline.dated:
        is_final = lasts == len(times) - 1
        durations = times[lasts] - times[np.maximum(firsts - 1, 0)]
        is_anomalous &= durations >= np.where(
            is_final, MIN_FINAL_RUN_SECONDS, MIN_INNER_RUN_SECONDS
        )
    if not is_anomalous.any():
        return None
    run = int(is_anomalous.argmax())
    value = str(labels.iloc[starts[firsts[run]]]).removesuffix(".0")
    return (
        f'is "{value}" in every row from {timeline.show(times[firsts[run]])} '
        f"to {timeline.show(times[lasts[run]])}, against {shares[time_codes[firsts[run]]]:.0%} of "
        "rows before (if labels come late, set data.label_delay)"
    )


def _fit_probe(sample: WindowedSample, features: pd.DataFrame, targets: Floats) -> _Probe:
    """Predict the later reference windows from the earlier, and the new ones from them all."""
    new_window_count = sample.window_count - sample.reference_count
    first_window = sample.reference_count - min(
        sample.reference_count // 2, max(12, new_window_count)
    )
    predictions = np.zeros_like(targets)
    if features.empty:
        return _Probe(targets, predictions, first_window)
    names = features.columns.sort_values()
    matrix = np.array([_encode_feature(sample, features[name]) for name in names]).T.copy()
    types = ["q" if features[name].dtype.kind == "f" else "c" for name in names]
    for window in (first_window, sample.reference_count):
        rows = np.flatnonzero(sample.windows < window)
        rows = rows[:: len(rows) // MAX_PROBE_ROW_COUNT + 1]
        data = xgb.DMatrix(matrix[rows], targets[rows], feature_types=types, nthread=1)
        booster = xgb.train(PROBE_PARAMETERS, data, PROBE_ROUND_COUNT)
        is_later = sample.windows >= window
        predictions[is_later] = booster.inplace_predict(matrix[is_later]).reshape(
            is_later.sum(), -1
        )
    return _Probe(targets, predictions, first_window)


def _encode_feature(sample: WindowedSample, values: pd.Series) -> Floats:
    if values.dtype.kind == "f":
        return values.to_numpy(np.float32)
    counts = values[sample.is_reference].value_counts(sort=False)
    common = counts.sort_values(ascending=False, kind="stable").index[:MAX_PROBE_CATEGORY_COUNT]
    codes = values.cat.set_categories(list(common)).cat.codes.to_numpy()
    return np.where(codes < 0, np.nan, codes).astype(np.float32)


def _check_predictability(sample: WindowedSample, probe: _Probe) -> str | None:
    """Flipped or shuffled labels may keep their distribution, but not their predictability."""
    windows = range(probe.first_window, sample.window_count)
    correlations = [probe.compute_correlation(sample.windows == window) for window in windows]
    reference, new = np.split(correlations, [sample.reference_count - probe.first_window])
    usual = float(np.median(reference))
    row_counts = np.bincount(sample.windows)[sample.reference_count :]
    # One storm can cost a weak model a window's whole correlation, so a lone one must fall further.
    is_lone_fall = new.min() < max(-usual / 2, usual - 0.5) - 2 / np.sqrt(row_counts[new.argmin()])
    correlation = new.min() if is_lone_fall else np.average(new, weights=row_counts)
    error = 1 / np.sqrt(row_counts[new.argmin()] if is_lone_fall else row_counts.sum())
    has_fallen = correlation < min(np.quantile(reference, 0.1), usual / 3) - error
    if not (
        has_fallen
        and usual > 3 * error
        and usual - correlation > max(MIN_Z_SCORE * error, MIN_CORRELATION_DROP)
    ):
        return None
    return (
        "no longer follows from the features: a model of history correlates with it at "
        f"{correlation:.2f}, against {usual:.2f} before"
    )


def _check_segments(
    sample: WindowedSample, segments: pd.DataFrame, labels: pd.Series, probe: _Probe
) -> str | None:
    """Check the label within each common value of the categorical columns, against the rest."""
    levels = _encode_levels(sample, labels)
    is_recent = sample.windows >= (sample.reference_count + sample.window_count) // 2
    for column, value, is_segment in _list_segments(sample, segments):
        for is_new in (~sample.is_reference, is_recent):
            if (
                min((is_new & is_segment).sum(), (is_new & ~is_segment).sum())
                < MIN_SEGMENT_ROW_COUNT
            ):
                continue
            segment = _Segment(sample, is_segment, is_new)
            message = segment.check_correlation(probe) or segment.check_level(
                levels, labels.dtype.kind != "f"
            )
            if message:
                return f'is anomalous where "{column}" is "{value[:60]}": {message}'
    return None


def _list_segments(
    sample: WindowedSample, segments: pd.DataFrame
) -> Iterator[tuple[str, str, Mask]]:
    """Yield the values that are common throughout the reference. A month's name is not."""
    names = (
        name
        for name in segments.columns.sort_values()
        if segments[name].dtype.kind != "f" or segments[name].nunique() <= MAX_INTEGER_CODE_COUNT
    )
    for name in islice(names, MAX_SEGMENT_COLUMN_COUNT):
        codes, values = pd.factorize(segments[name], sort=True)
        shares = sample.count_codes(codes) / np.bincount(sample.windows)[:, None]
        is_common = np.quantile(shares[: sample.reference_count], 0.25, axis=0) >= MIN_SEGMENT_SHARE
        for code in np.flatnonzero(is_common):
            yield name, str(values[int(code)]).removesuffix(".0"), codes == code


@dataclass(frozen=True)
class _Segment:
    """The rows with one value of a column, of which those that are also `is_new` are checked."""

    sample: WindowedSample
    is_member: Mask
    is_new: Mask

    def check_correlation(self, probe: _Probe) -> str | None:
        """Detect inverted or shuffled labels, while the other rows are predicted as before."""
        is_reference = self.sample.is_reference & (self.sample.windows >= probe.first_window)
        is_before = is_reference & self.is_member
        is_after = self.is_new & self.is_member
        if is_before.sum() < MIN_SEGMENT_ROW_COUNT:
            return None
        before = probe.compute_correlation(is_before)
        after = probe.compute_correlation(is_after)
        error = np.sqrt(1 / is_before.sum() + 1 / is_after.sum())
        if before - after < max(MIN_Z_SCORE * error, MIN_CORRELATION_DROP) or after > before / 4:
            return None
        rest_before = probe.compute_correlation(is_reference & ~self.is_member)
        rest_after = probe.compute_correlation(self.is_new & ~self.is_member)
        is_inverted = after < -before / 2
        is_shuffled = (
            before - after > MIN_SEGMENT_CORRELATION_DROP and rest_after > rest_before * 2 / 3
        )
        if not (is_inverted or is_shuffled):
            return None
        return f"a model of history correlates with it at {after:.2f}, against {before:.2f} before"

    def check_level(self, levels: Floats, is_indicator: bool) -> str | None:
        """Detect a change of the odds, or of the logarithm of a number, relative to the rest."""
        sample = self.sample
        new_window_count = len(np.unique(sample.windows[self.is_new]))
        group_size = max(min(new_window_count, sample.reference_count // 3), 1)
        # Group 0 has the checked rows, and the others have the reference, the latest first.
        groups = (sample.reference_count - 1 - sample.windows) // group_size + 1
        is_used = self.is_new | sample.is_reference
        keys = (2 * np.where(self.is_new, 0, groups) + self.is_member)[is_used]
        size = 2 * (groups.max() + 1)
        counts = np.bincount(keys, minlength=size).reshape(-1, 2)
        is_large = counts.min(axis=1) >= MIN_SEGMENT_ROW_COUNT / 2
        if is_large.sum() < 3:
            return None
        for level in levels.T:
            sums = np.bincount(keys, level[is_used], size).reshape(-1, 2)[is_large]
            row_counts = counts[is_large]
            if is_indicator:
                means = np.log((sums + 0.5) / (row_counts - sums + 0.5))
            else:
                means = sums / row_counts
            contrasts = means[:, 1] - means[:, 0]
            usual = np.median(contrasts[1:])
            change = contrasts[0] - usual
            if abs(change) <= max(np.log(MIN_ODDS_RATIO), 2 * np.abs(contrasts[1:] - usual).max()):
                continue
            # The segment itself must have moved, and by more than chance explains.
            before = level[sample.is_reference & self.is_member]
            after = level[self.is_new & self.is_member]
            deviation = max(before.std(), after.std())
            if abs(after.mean() - before.mean()) * np.sqrt(len(after)) > 4 * deviation:
                what = "the odds of a class" if is_indicator else "its typical size"
                return f"against the other rows, {what} changed by a factor of {np.exp(change):.2g}"
        return None
