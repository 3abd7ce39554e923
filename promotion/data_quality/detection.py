"""Running every check on one period's rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Mask
from promotion.data.parsed_rows import ParsedRows
from promotion.data.windows import Span, is_within
from promotion.data_quality.feature_checks import (
    check_distribution,
    check_leakage,
    check_nulls,
)
from promotion.data_quality.label_checks import (
    check_labels,
    check_missing_labels,
    encode_targets,
    is_leak_confined,
)
from promotion.data_quality.sampling import WindowedSample
from promotion.lifecycle.anomalies import Anomaly, Check


def compute_digest(parsed: ParsedRows, span: Span) -> str:
    """Hash the rows of a period, whatever their order and format."""
    return f"{parsed.row_hashes[is_within(parsed.times, span)].sum():016x}"


def select_reference(parsed: ParsedRows, span: Span, known: Sequence[Anomaly]) -> Mask:
    """Mark the rows before `span` that are not held."""
    is_reference = parsed.times <= span[0]
    for anomaly in known:
        if anomaly.check is Check.LABEL:
            is_reference &= ~is_within(parsed.times, anomaly.span)
    return is_reference


def detect_anomalies(parsed: ParsedRows, span: Span, known: Sequence[Anomaly]) -> list[Anomaly]:
    """Compare the rows of `span` with the earlier ones, apart from the `known` anomalies.

    A label anomaly comes first.
    """
    is_new = is_within(parsed.times, span)
    is_reference = select_reference(parsed, span, known)
    digest = compute_digest(parsed, span)
    masks = _group_masked_spans(known)

    def create_anomaly(column: str, check: Check, message: str, onset: float = span[0]) -> Anomaly:
        return Anomaly(
            column=column,
            check=check,
            message=message,
            after=span[0],
            until=span[1],
            onset=max(onset, span[0]),
            digest=digest,
        )

    @cache
    def draw_sample(masked_spans: tuple[Span, ...]) -> tuple[WindowedSample, Floats] | None:
        """Sample the rows outside `masked_spans`, with their encoded labels."""
        is_unmasked = is_reference.copy()
        for masked_span in masked_spans:
            is_unmasked &= ~is_within(parsed.times, masked_span)
        sample = WindowedSample.from_rows(parsed, is_unmasked, is_new)
        return (sample, encode_targets(sample, sample.select(parsed.labels))) if sample else None

    anomalies = []
    segment_names = []
    for name in parsed.features.columns.sort_values():
        drawn = draw_sample(tuple(masks.get(name, ())))
        if drawn is None:
            # With nothing valid to compare with, the column keeps the status that it had.
            previous = (a for a in known if a.column == name and a.until == span[0])
            ongoing = (a for a in previous if a.check is not Check.SUPERSEDED)
            anomalies += [create_anomaly(name, a.check, a.message) for a in ongoing]
            continue
        sample, targets = drawn
        values = sample.select(parsed.features[name])
        # Dates move with the time, so their distribution is not compared.
        is_date = parsed.rows.kinds[name].name == "date"
        check_values = check_nulls if is_date else check_distribution
        detection = check_leakage(sample, values, targets) or check_values(sample, values)
        if detection:
            # The window before the first that fails may be affected in part.
            onset = float(sample.starts[max(detection.window - 1, 0)])
            anomalies.append(create_anomaly(name, detection.check, detection.message, onset))
        is_segment_fault = (
            detection
            and detection.check is Check.LEAK
            and is_leak_confined(sample, values, sample.select(parsed.labels))
        )
        if not is_date and (is_segment_fault or not detection):
            segment_names.append(name)

    drawn = draw_sample(())
    message = check_missing_labels(parsed.timeline, span)
    if drawn and not message:
        features = _select_features(parsed, drawn[0], masks)
        sound_features = features.drop(columns=[anomaly.column for anomaly in anomalies])
        message = check_labels(parsed, drawn[0], sound_features, features[segment_names])
    if message:
        return [create_anomaly(str(parsed.labels.name), Check.LABEL, message), *anomalies]
    return anomalies


def _group_masked_spans(anomalies: Sequence[Anomaly]) -> dict[str, list[Span]]:
    masks = defaultdict(list)
    for anomaly in anomalies:
        if anomaly.check is not Check.LABEL:
            masks[anomaly.column].append((anomaly.onset, anomaly.until))
    return dict(masks)


def _select_features(
    parsed: ParsedRows, sample: WindowedSample, masks: Mapping[str, Sequence[Span]]
) -> pd.DataFrame:
    features = parsed.features.iloc[sample.row_indices].reset_index(drop=True)
    for name in features.columns.intersection(list(masks)):
        is_masked = np.any([is_within(sample.times, span) for span in masks[name]], axis=0)
        features[name] = features[name].mask(is_masked)
    return features
