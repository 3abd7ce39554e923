"""What a team should hear about. It is read from the journal, so a crash loses no news."""

import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby

from mlflow.exceptions import MlflowException

from promotion.config import Config
from promotion.registry.journal import Journal
from promotion.report.advice import next_step
from promotion.report.alerts import list_open_findings
from promotion.report.story import Story
from promotion.rounds.identity import fingerprint
from promotion.rounds.routings import silence

# Older news is dropped, so that turning notifications on does not replay history.
FRESH = timedelta(days=1)


@dataclass(frozen=True)
class Notice:
    """One message. Its `key` in the journal's run shows that it has been sent."""

    key: str
    subject: str
    body: str


def unsent(journal: Journal, config: Config) -> list[Notice]:
    """List the open alerts, and then the recent events, that nobody has sent."""
    state = journal.read()
    alerts = [
        Notice(
            f"notified.alert.{fingerprint(finding.key)}",
            f"{journal.store.name}: {finding.alert.kind} alert",
            finding.alert.message,
        )
        for finding in list_open_findings(journal, config, time.time())
    ]
    news: list[tuple[datetime, str, str]] = [
        (
            back.at,
            f"{'moved' if back.goes_forward else 'rolled back'} to version {back.target}",
            back.reason,
        )
        for back in state.rollbacks
    ]
    for round in state.rounds.values():
        if (proven := round.proven) and not round.ended:
            body = f"{proven.reason} {next_step(round, Story(state, round.opened.production))}"
            news.append((proven.at, f"version {proven.winner} needs approval", body))
        if (decided := round.decided) and round.winner and round.id not in state.unsettled:
            how = "put in production as a refresh" if round.refreshes else "promoted"
            news.append((decided.at, f"version {round.winner} was {how}", decided.reason))
        if decided and decided.halted:
            news.append((decided.at, "a guardrail halted the round", decided.reason))
        if (watched := round.watched) and watched.failed:
            news.append((watched.at, "a rollback is needed", watched.reason))
        for since, entries in groupby(round.routed, lambda entry: entry.routing.silent_since):
            if since is not None:
                first = next(entries)
                body = f"{silence(first.routing)} Production stays as it is, and the stage waits."
                news.append((first.at, "traffic has stopped", body))
    notices = (
        Notice(f"notified.{at:%Y%m%d%H%M%S%f}", f"{journal.store.name}: {what}", reason)
        for at, what, reason in sorted(news)
        if datetime.now(UTC) - at < FRESH
    )
    return [notice for notice in (*alerts, *notices) if notice.key not in journal.keys]


def claim(journal: Journal, notice: Notice) -> bool:
    """Whether it falls to this process to send it. Of any that race, one wins."""
    try:
        journal.store.client.log_param(
            str(journal.run_id), notice.key, uuid.uuid4().hex, synchronous=True
        )
    except MlflowException:
        return False
    return True
