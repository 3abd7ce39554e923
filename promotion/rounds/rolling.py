"""Which rows of a growing table are new to a rolling round, given the rounds before it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from promotion.config import Config
from promotion.data.columns import show_time
from promotion.data.parsed_rows import ParsedRows, parse_rows
from promotion.data.sources import Source
from promotion.data.windows import ColumnMask, Timeline, Window, get_time_step
from promotion.lifecycle.anomalies import Anomaly, Check
from promotion.lifecycle.records import Rolling
from promotion.lifecycle.state import Round, State
from promotion.rounds.proposals import find_columns_to_propose


@dataclass(frozen=True)
class Cut:
    """A table with enough new rows for a round, as of the journal's last event, `since`.

    `own` tells whether production came from this config's rolling rounds. `previous` is the last
    round's record, and `stored_anomalies` are those in force. A round that is resumed, or proposes
    columns, has been validated already, and has its `record`.
    """

    timeline: Timeline
    window: Window
    own: bool
    since: object
    now: float
    previous: Rolling | None = None
    stored_anomalies: tuple[Anomaly, ...] = ()
    record: Rolling | None = None

    def validate(
        self, model_columns: Collection[str] | None
    ) -> tuple[Rolling, ParsedRows, tuple[str, ...]]:
        """Return the journal's record of this cut, the parsed rows, and notes for the reviewer.

        `model_columns` are those that production takes, if the round may refresh it.
        """
        timeline = self.timeline
        if self.record:
            return self.record, parse_rows(timeline, self.window), ()
        from promotion.data_quality.validation import validate_rows  # slow to import

        report, parsed = validate_rows(
            timeline, self.window, self.now, self.stored_anomalies, model_columns
        )
        known_keys = {finding.key for finding in self.previous.findings} if self.previous else ()
        is_repeat = self.previous is not None and self.previous.until == self.window.until
        findings = [f.but(is_new=is_repeat or f.key not in known_keys) for f in report.findings]
        record = Rolling(
            **vars(report.window),
            dated=timeline.dated,
            broken=report.label_anomaly,
            refresh=self.own and timeline.config.refreshes,
            future=timeline.dated and bool((timeline.times > self.now).any()),
            time_step=get_time_step(parsed.times) if timeline.dated else 0.0,
            anomalies=report.anomalies,
            findings=tuple(findings),
            learnable_columns=report.learnable_columns,
        )
        ongoing = tuple(finding.alert.message for finding in findings if not finding.is_new)
        return record, parsed, report.notes + ongoing


def restore_window(record: Rolling) -> Window:
    masks = tuple(ColumnMask(*mask) for mask in record.masks)
    return Window(record.after, record.until, record.left_out, masks, record.ignored_columns)


def unchanged(state: State, key: str, production: str | None) -> str | None:
    """A sentence saying that the last round had this very table, which then need not be read."""
    last = state.latest
    rolling = last.opened.rolling if last and last.opened.key == key else None
    if not (last and rolling and _has_used_its_rows(last)) or rolling.future:
        return None
    if find_columns_to_propose(state, last, production):
        return None
    until = show_time(rolling.until, rolling.dated)
    return f"0 labelled rows have come since {until}, as the table has not changed."


def next_cut(
    config: Config,
    state: State,
    source: Source,
    production: str | None,
    resumed: Round | None,
    again: bool,
    now: float,
) -> Cut | str:
    """The cut for the round that is due, or a sentence saying that there are too few new rows.

    Rows that have been evidence are never so `again`, unless that is asked for. Even then, no
    version is judged on rows that it was trained on.
    """
    timeline, maker = Timeline.of(source.table(), config), state.that_promoted(production)
    own = maker is not None and maker.is_rolling_for(config) and not maker.challenged

    def reuse_record(record: Rolling) -> Cut:
        return Cut(timeline, restore_window(record), own, state.last_event, now, record=record)

    if resumed and resumed.opened.rolling:
        return reuse_record(resumed.opened.rolling)
    rounds = [
        r for r in state.rounds.values() if r.is_rolling_for(config) and _has_used_its_rows(r)
    ]
    cutoffs = _list_cutoffs(rounds, timeline, now)
    trained_until = _trained_until(production, maker, config)
    if maker and maker.id in cutoffs:
        trained_until = min(trained_until, cutoffs[maker.id])
    last = rounds[-1] if rounds else None
    previous = last.opened.rolling if last else None
    seen = cutoffs[last.id] if last and not again else None
    window = timeline.next_window(seen, trained_until, now)
    if not isinstance(window, str):
        stored = _list_stored_anomalies(last, config, window.after) if last else ()
        return Cut(timeline, window, own, state.last_event, now, previous, stored)
    if not (last and previous and (columns := find_columns_to_propose(state, last, production))):
        return window
    ignored = tuple(name for name in previous.ignored_columns if name not in columns)
    return reuse_record(previous.but(ignored_columns=ignored, proposed_columns=columns))


def _has_used_its_rows(round: Round) -> bool:
    finished = round.ended and not (round.decided and round.decided.abandoned)
    return bool(round.staged and (finished or round.proven))


def _list_cutoffs(rounds: list[Round], timeline: Timeline, now: float) -> dict[str, float]:
    """Return the time up to which each round has used the rows, by round id.

    An earlier release could store a cutoff in the future. Such a round counts as having used the
    earliest rows after the cutoff before it, as many as it tested on, up to the day it opened.
    """
    cutoffs: dict[str, float] = {}
    cutoff = -np.inf
    for past in rounds:
        record = past.opened.rolling
        assert record
        if record.dated and record.until > now:
            start = record.after if record.after <= now else cutoff
            is_used = (timeline.times > start) & (
                timeline.times <= min(past.opened.at.timestamp(), now)
            )
            row_count = max(candidate.observations for candidate in past.candidates)
            times = np.sort(timeline.times[is_used & timeline.labelled])
            cutoff = float(times[:row_count].max(initial=start))
        else:
            cutoff = record.until
        cutoffs[past.id] = cutoff
    return cutoffs


def _list_stored_anomalies(last: Round, config: Config, cutoff: float) -> tuple[Anomaly, ...]:
    """Return the anomalies that are in force after the round `last`, in the rows up to `cutoff`."""
    record = last.opened.rolling
    assert record
    held_spans = [*record.left_out, *[(record.after, record.until)] * last.broken]
    holds = {anomaly.span: anomaly for anomaly in record.anomalies if anomaly.check is Check.LABEL}
    anomalies = [anomaly for anomaly in record.anomalies if anomaly.check is not Check.LABEL]
    for after, until in held_spans:
        # An earlier release stored only the span.
        without_cause = Anomaly(
            column=str(config.label),
            check=Check.LABEL,
            message="or another column looked broken",
            after=after,
            until=until,
            onset=after,
        )
        anomalies.append(holds.get((after, until), without_cause))
    return tuple(a.but(until=min(a.until, cutoff)) for a in anomalies if a.onset < cutoff)


def _trained_until(production: str | None, maker: Round | None, config: Config) -> float:
    """The time of the last row that production may have been trained on, if that is known."""
    if maker and (rolling := maker.opened.rolling) and maker.is_rolling_for(config):
        return rolling.until if maker.parent else rolling.after
    if maker and maker.opened.span:
        return maker.opened.span[0]
    stated = config.online.production_trained_until
    return stated if production and stated is not None else float("-inf")
