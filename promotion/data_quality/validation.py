"""Validating a rolling round's rows, and responding to each anomaly in proportion.

| Anomaly                                          | Response                                   |
|--------------------------------------------------|--------------------------------------------|
| A few invalid values, future dates, duplicates   | Exclude those rows                         |
| A feature is empty, changed, or leaks the label  | Mask it in the affected rows               |
| The label is anomalous, overall or in a segment  | Hold the period until a person approves it |
| A column is added                                | Ignore it until it has history             |
"""

import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from promotion.config import DAY
from promotion.data.parsed_rows import ParsedRows, parse_rows
from promotion.data.windows import ColumnMask, Span, Timeline, Window, is_within
from promotion.data_quality.detection import compute_digest, detect_anomalies, select_reference
from promotion.data_quality.sampling import WindowedSample
from promotion.data_quality.schema_changes import SchemaChanges, find_schema_changes
from promotion.lifecycle.anomalies import Alert, AlertKind, Anomaly, Check, Finding

# A feature's change has persisted after this many consecutive periods, and this long.
MIN_PERSISTENT_PERIOD_COUNT = 3
MIN_PERSISTENT_SECONDS = 60 * DAY
# JSON has no infinity.
EARLIEST_TIME = -sys.float_info.max


@dataclass(frozen=True)
class DataQualityReport:
    """The result of validation.

    Attributes:
        window: The round's rows, with the periods that are held and the columns that are masked.
        anomalies: The status of every anomalous period, the new rows included.
        findings: One for each response.
        notes: What became of the anomalies of earlier periods.
        learnable_columns: The added columns that have history, each with its number of rows.
    """

    window: Window
    anomalies: tuple[Anomaly, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    learnable_columns: dict[str, int]

    @property
    def label_anomaly(self) -> str | None:
        """What is wrong with the new rows' labels, if they are held."""
        new = (anomaly for anomaly in self.anomalies if anomaly.until == self.window.until)
        return next((a.description for a in new if a.check is Check.LABEL), None)


def validate_rows(
    timeline: Timeline,
    window: Window,
    now: float,
    stored: Sequence[Anomaly] = (),
    model_columns: Collection[str] | None = None,
) -> tuple[DataQualityReport, ParsedRows]:
    """Parse and validate the rows up to `window.until`.

    Args:
        stored: The anomalies that earlier rounds found before `window.after`.
        model_columns: The columns that production takes, if this round may refresh it.

    Raises:
        InputError: History has no labelled row, or a file has too many invalid values.
    """
    schema = find_schema_changes(timeline, window, model_columns)
    window = replace(window, ignored_columns=schema.ignored)
    parsed = parse_rows(timeline, window)
    span = (window.after, window.until)
    earlier = _revalidate_periods(parsed, stored)
    new = detect_anomalies(parsed, span, earlier)
    findings = [*_report_rows(parsed, now), *_report_schema(schema, window)]
    findings += [_report_anomaly(a, timeline) for a in new if a.column not in schema.dropped]
    anomalies = [*earlier, *new]
    for anomaly in new:
        if streak := _find_persistent_streak(anomalies, anomaly, timeline.dated):
            anomalies = [other for other in anomalies if other not in streak]
            anomalies += _supersede(parsed, streak)
            findings = [f for f in findings if f.key != _report_anomaly(anomaly, timeline).key]
            findings.append(_report_persistence(streak, timeline))
    masks = tuple(
        ColumnMask(anomaly.column, anomaly.onset, anomaly.until)
        for anomaly in anomalies
        if _masks_column(anomaly)
    )
    retired = [
        a.column for a in anomalies if a.check is Check.SUPERSEDED and a.column in schema.dropped
    ]
    window = replace(
        window,
        left_out=tuple(a.span for a in earlier if a.check is Check.LABEL),
        masks=masks,
        ignored_columns=tuple(dict.fromkeys([*schema.ignored, *retired])),
    )
    notes = _describe_earlier_periods(parsed, stored, earlier)
    report = DataQualityReport(window, tuple(anomalies), tuple(findings), notes, schema.learnable)
    return report, parsed


def _masks_column(anomaly: Anomaly) -> bool:
    """The values that remain in a partly empty column are valid, so they stay."""
    return anomaly.check not in (Check.LABEL, Check.EMPTY)


def _revalidate_periods(parsed: ParsedRows, stored: Sequence[Anomaly]) -> list[Anomaly]:
    """Check again each period whose rows have changed, since they may have been corrected.

    A period keeps its status unless at least as many earlier rows remain to compare it with.
    """
    anomalies = [anomaly for anomaly in stored if anomaly.check is Check.SUPERSEDED]
    for span in sorted({anomaly.span for anomaly in stored if anomaly not in anomalies}):
        known = [a for a in stored if a.span == span and a.check is not Check.SUPERSEDED]
        if known[0].digest != compute_digest(parsed, span) and _can_validate(
            parsed, span, anomalies
        ):
            known = detect_anomalies(parsed, span, anomalies)
        anomalies += known
    return anomalies


def _can_validate(parsed: ParsedRows, span: Span, known: Sequence[Anomaly]) -> bool:
    is_reference = select_reference(parsed, span, known)
    is_checked = is_within(parsed.times, span)
    has_reference = is_reference.sum() >= is_checked.sum()
    return bool(has_reference and WindowedSample.from_rows(parsed, is_reference, is_checked))


def _find_persistent_streak(
    anomalies: Sequence[Anomaly], latest: Anomaly, dated: bool
) -> list[Anomaly]:
    """Return the consecutive anomalies of a feature up to `latest`, if they are the new normal.

    A label anomaly or a leak never is.
    """
    changes = (Check.EMPTY, Check.RESCALED, Check.SHIFTED, Check.RECODED)
    by_end = {a.until: a for a in anomalies if a.column == latest.column and a.check in changes}
    streak: list[Anomaly] = []
    end = latest.until
    while end in by_end:
        streak.insert(0, by_end[end])
        end = streak[0].after
    is_long = not dated or latest.until - end >= MIN_PERSISTENT_SECONDS
    return streak if is_long and len(streak) >= MIN_PERSISTENT_PERIOD_COUNT else []


def _supersede(parsed: ParsedRows, streak: Sequence[Anomaly]) -> list[Anomaly]:
    """Mask the rows before the change, and those of its first period, which may have both forms."""
    first, last = streak[0], streak[-1]
    is_filled = parsed.features[last.column][is_within(parsed.times, last.span)].notna().any()
    if is_filled and all(anomaly.check is Check.EMPTY for anomaly in streak):
        return []
    return [first.but(check=Check.SUPERSEDED, after=EARLIEST_TIME, onset=EARLIEST_TIME)]


def _create_finding(key: str, kind: AlertKind, column: str | None, message: str) -> Finding:
    return Finding(key=key, alert=Alert(kind=kind, column=column, message=message))


def _report_rows(parsed: ParsedRows, now: float) -> Iterator[Finding]:
    timeline = parsed.timeline
    if future_count := timeline.count_future_rows(now):
        name = timeline.table.column(str(timeline.config.data.time)).name
        latest = timeline.show(timeline.times[timeline.labelled].max())
        message = (
            f'{future_count:,} labelled rows have a future date in "{name}", up to {latest}. They '
            "are not used until their date."
        )
        yield _create_finding(f"future {latest}", AlertKind.DATA_QUALITY, name, message)
    for invalid in parsed.invalid_values:
        count = f"{invalid.row_count:,} rows with invalid values are"
        if invalid.row_count == 1:
            count = "1 row with an invalid value is"
        message = f"{count} excluded. The last is in {invalid.example}."
        key = f"invalid {invalid.column} {invalid.row_count}"
        yield _create_finding(key, AlertKind.DATA_QUALITY, invalid.column, message)
    if len(times := parsed.duplicate_times):
        first, last = map(parsed.timeline.show, (times.min(), times.max()))
        message = f"{len(times):,} rows from {first} to {last} were loaded twice, and count once."
        yield _create_finding(
            f"duplicates {len(times)} {last}", AlertKind.DATA_QUALITY, None, message
        )


def _report_schema(schema: SchemaChanges, window: Window) -> Iterator[Finding]:
    for name in schema.added:
        message = (
            f'The column "{name}" is not an input of the model. It is ignored until it varies and '
            "has history, and is then proposed for approval."
        )
        yield _create_finding(f"added {name}", AlertKind.SCHEMA_CHANGE, name, message)
    for name in schema.dropped:
        message = f'The column "{name}" has disappeared from the table, and counts as empty.'
        key = f"dropped {name} {window.until}"
        yield _create_finding(key, AlertKind.SCHEMA_CHANGE, name, message).but(affects_feature=True)


def _report_anomaly(anomaly: Anomaly, timeline: Timeline) -> Finding:
    rows = f"the rows after {timeline.show(anomaly.onset)}, up to {timeline.show(anomaly.until)}"
    response = f"It is masked in {rows}."
    if anomaly.check is Check.LABEL:
        response = f"No model learns from {rows}, unless they are approved or corrected."
    elif anomaly.check is Check.EMPTY:
        response = f"That concerns {rows}, which are used as they are."
    key = f"{anomaly.check} {anomaly.column} {anomaly.until}"
    message = f"{anomaly.description}. {response}"
    finding = _create_finding(key, AlertKind.DATA_QUALITY, anomaly.column, message)
    return finding.but(affects_feature=anomaly.check is not Check.LABEL)


def _report_persistence(streak: Sequence[Anomaly], timeline: Timeline) -> Finding:
    last = streak[-1]
    message = (
        f"{last.description}. That has lasted for {len(streak)} periods, so models now learn the "
        f"column as it is after {timeline.show(streak[0].until)}."
    )
    key = f"persistent {last.column} {last.until}"
    return _create_finding(key, AlertKind.DATA_QUALITY, last.column, message).but(
        affects_feature=True
    )


def _describe_earlier_periods(
    parsed: ParsedRows, stored: Sequence[Anomaly], current: Sequence[Anomaly]
) -> tuple[str, ...]:
    """Say which earlier periods are still held or masked, and which no longer are."""
    notes = []
    remaining = {(anomaly.span, anomaly.column): anomaly for anomaly in current}
    for before in stored:
        is_label = before.check is Check.LABEL
        if before.check is Check.EMPTY or not is_within(parsed.times, before.span).any():
            continue
        rows = f"rows up to {parsed.timeline.show(before.until)}"
        if before.check is not Check.SUPERSEDED:
            first, last = map(parsed.timeline.show, (before.onset, before.until))
            rows = f"rows after {first}, up to {last}"
        anomaly = remaining.get((before.span, before.column))
        if is_label and anomaly:
            notes.append(f"The {rows}, stay out of training: {anomaly.description}.")
        elif is_label:
            notes.append(f"The {rows}, are in training again.")
        else:
            status = "stays" if anomaly else "is no longer"
            notes.append(f'"{before.column}" {status} masked in the {rows}.')
    return tuple(notes)
