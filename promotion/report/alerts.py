"""The alerts that are open: the last rolling round's, and those on stale data and a stale model.

They follow from the journal and the clock, so listing them reads no data.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from promotion.config import DAY, Config
from promotion.lifecycle.anomalies import Alert, AlertKind, Check, Finding
from promotion.lifecycle.state import Round
from promotion.registry.journal import Journal
from promotion.registry.versions import Versions
from promotion.report.story import when

# Data or a model is stale after this many times the usual time between refreshes.
STALE_INTERVAL_COUNT = 3
# That time, until two refreshes have shown it.
DEFAULT_REFRESH_INTERVAL = 30 * DAY
RECENT_ROUND_COUNT = 6


def list_alerts(journal: Journal, config: Config, now: float) -> tuple[Alert, ...]:
    """Return the alerts that are open at `now`, as of the journal's last read."""
    return tuple(finding.alert for finding in list_open_findings(journal, config, now))


def list_open_findings(journal: Journal, config: Config, now: float) -> list[Finding]:
    """As `list_alerts`, each with a key that stays the same for as long as it is open."""
    rounds = [past for past in journal.state.rounds.values() if past.is_rolling_for(config)]
    findings: list[Finding] = []
    max_age = config.monitor.max_model_age
    if config.rolling and rounds:
        interval = _estimate_refresh_interval(rounds)
        findings += _list_round_findings(rounds[-1])
        findings += _check_data_age(rounds, config, interval, now)
        if config.refreshes and any(past.winner for past in rounds):
            max_age = max_age or STALE_INTERVAL_COUNT * interval
    if max_age:
        findings += _check_model_age(journal, config, max_age, now)
    return findings


def _list_round_findings(last: Round) -> Iterator[Finding]:
    record = last.opened.rolling
    assert record
    for finding in record.findings:
        is_approved = finding.key.startswith(Check.LABEL) and not last.broken
        if finding.is_new and not is_approved:
            yield finding.but(key=f"{finding.key} {record.until}")
    entry = last.proven or last.decided
    for alert in entry.alerts if entry else ():
        yield Finding(key=f"{alert.kind} {last.id}", alert=alert)


def _estimate_refresh_interval(rounds: Sequence[Round]) -> float:
    """Return the median seconds between recent refreshes, by the clock or their rows' dates."""
    records = [(past.opened.at, past.opened.rolling) for past in rounds if past.winner]
    intervals = []
    for (earlier_time, earlier), (later_time, later) in pairwise(records[-RECENT_ROUND_COUNT:]):
        assert earlier
        assert later
        if later.until > earlier.until:
            period = later.until - earlier.until if later.dated else 0.0
            intervals.append(max(period, (later_time - earlier_time).total_seconds()))
    last = rounds[-1].opened.rolling
    assert last
    return max(median(intervals or [DEFAULT_REFRESH_INTERVAL]), last.time_step, DAY)


def _check_data_age(
    rounds: Sequence[Round], config: Config, interval: float, now: float
) -> Iterator[Finding]:
    """Rows that always arrive late are not stale, so the usual lag of a schedule is allowed for."""

    def get_cutoff(past: Round) -> float:
        assert past.opened.rolling
        opened_at = past.opened.at.timestamp()
        return min(past.opened.rolling.until, opened_at) if past.opened.rolling.dated else opened_at

    lags = [
        later.opened.at.timestamp() - get_cutoff(later)
        for earlier, later in pairwise(rounds[-RECENT_ROUND_COUNT:])
        if (later.opened.at - earlier.opened.at).total_seconds() > DAY / 2
    ]
    lag = max(median(lags or [0.0]), config.data.label_delay or 0.0)
    cutoff = get_cutoff(rounds[-1])
    if now - cutoff > lag + STALE_INTERVAL_COUNT * interval:
        message = (
            f"No round has had labelled rows from after {when(cutoff)}, which is over "
            f"{_format_duration(lag + STALE_INTERVAL_COUNT * interval)} ago. Check that rows reach "
            "data.train, and that rounds run."
        )
        alert = Alert(kind=AlertKind.STALE_DATA, column=None, message=message)
        yield Finding(key=f"{alert.kind} {cutoff}", alert=alert)


def _check_model_age(
    journal: Journal, config: Config, max_age: float, now: float
) -> Iterator[Finding]:
    versions = Versions(journal.store)
    production = versions.production(config.alias).version
    version = production and versions.get(production)
    if version and now - version.creation_timestamp / 1000 > max_age:
        message = (
            f"Version {production} is in production, and was registered on "
            f"{when(version.creation_timestamp / 1000)}, over {_format_duration(max_age)} ago "
            "(monitor.max_model_age)."
        )
        alert = Alert(kind=AlertKind.STALE_MODEL, column=None, message=message)
        yield Finding(key=f"{alert.kind} {production}", alert=alert)


def _format_duration(seconds: float) -> str:
    if seconds >= 2 * DAY:
        return f"{seconds // DAY:.0f} days"
    return f"{seconds // 3600:.0f} hours" if seconds >= 7200 else f"{seconds:g} seconds"
