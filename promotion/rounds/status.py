"""What commands report: a round's result, the present status, and the history. It only reads."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime

from promotion.config import Config
from promotion.data.sources import find_sources, is_remote
from promotion.errors import EventStoreError, InputError
from promotion.events.store import EventStore
from promotion.lifecycle.anomalies import Alert
from promotion.lifecycle.frozen_model import Record
from promotion.lifecycle.phases import Action, Phase, Step, with_verdict
from promotion.lifecycle.records import Candidate, Outcome, Review, RolledBack
from promotion.lifecycle.state import Round, State
from promotion.registry.journal import Journal
from promotion.registry.store import Store
from promotion.registry.versions import Versions
from promotion.report.advice import next_step
from promotion.report.alerts import list_alerts
from promotion.report.answers import answer_in
from promotion.report.publishing import remarks_on_tags
from promotion.report.story import Story
from promotion.rounds import identity
from promotion.rounds.release import vanished


class Result(Record):
    """How a round stands.

    `production` is the version that serves now, and `previous` the one this outcome replaced.
    """

    outcome: Outcome | None
    reason: str
    round: str | None = None
    production: str | None = None
    previous: str | None = None
    candidates: tuple[Candidate, ...] = ()
    metric: str | None = None
    stage: str | None = None
    review: Review | None = None
    notes: tuple[str, ...] = ()
    next_step: str | None = None
    alerts: tuple[Alert, ...] = ()

    def noting(self, note: str) -> Result:
        return self.but(notes=(*self.notes, note))


class PastRound(Record):
    """One line of the history."""

    round: str
    outcome: Outcome
    reason: str
    opened: datetime
    ended: datetime | None
    baseline: str | None
    winner: str | None
    refresh: bool
    alpha: float
    review: Review | None


class History(Record):
    """Every round and rollback so far.

    `alpha_spent` is the most false promotions to expect of all these rounds together.
    `alpha_against_production` is the part spent against the version that serves now. It bounds
    the chance that a worse model would have replaced that version by now.
    """

    rounds: tuple[PastRound, ...]
    rollbacks: tuple[RolledBack, ...]
    alpha_spent: float
    alpha_against_production: float
    production: str | None


def status(config: Config) -> Result:
    """The latest outcome, with any live evidence. Reading it changes nothing."""
    journal = Journal(Store.of(config))
    state = journal.read()
    result = latest(journal, config).but(alerts=list_alerts(journal, config, time.time()))
    if not state.settled:
        result = result.noting(
            "The registry may not show this yet; `promotion promote` finishes it."
        )
    elif state.routings:
        try:
            result = with_live(result, state, _steps_due(state, config))
        except EventStoreError as error:
            result = result.noting(f"The live evidence is not shown: {error}.")
    if state.settled and state.rounds:
        for remark, _ in remarks_on_tags(
            journal, story := Story(state, result.production)
        ).values():
            result = result.noting(remark)
        waiting = story.awaited and Versions(journal.store).get(story.awaited)
        if waiting and answer_in(waiting.tags):
            result = result.noting("A tag has answered. It takes effect at the next `promote`.")
    return with_edits_noted(result, state, config)


def history(config: Config) -> History:
    journal = Journal(Store.of(config))
    state = journal.read()
    rounds = tuple(
        PastRound(
            round=round.id,
            outcome=round.outcome,
            reason=round.decided.reason if round.decided else round.reason,
            opened=round.opened.at,
            ended=round.ended,
            baseline=round.opened.baseline,
            winner=round.winner,
            refresh=round.refreshes,
            alpha=round.alpha_spent,
            review=round.review,
        )
        for round in state.rounds.values()
    )
    production = Versions(journal.store).production(config.alias).version
    against = (r.alpha_spent for r in state.rounds.values() if r.opened.production == production)
    return History(
        rounds=rounds,
        rollbacks=tuple(state.rollbacks),
        alpha_spent=round(sum(past.alpha for past in rounds), 12),
        alpha_against_production=round(sum(against), 12),
        production=production,
    )


def latest(journal: Journal, config: Config) -> Result:
    """The result of the last round or rollback."""
    state = journal.state
    event, round = state.last_event, state.latest
    if isinstance(event, RolledBack):
        round = next((r for r in reversed(state.rounds.values()) if r.rolled_back is event), None)
    if round:
        return describe(round, journal, config)
    production = Versions(journal.store).production(config.alias).version
    if isinstance(event, RolledBack):
        return Result(
            outcome=Outcome.ROLLED_BACK,
            reason=event.reason,
            production=production,
            previous=event.source,
        )
    return Result(outcome=None, reason="No round has run yet.", production=production)


def describe(round: Round, journal: Journal, config: Config) -> Result:
    production = Versions(journal.store).production(config.alias)
    previous = round.opened.production if round.winner else None
    notes = round.opened.notes + (round.staged.notes if round.staged else ())
    problem = production.conflict or vanished(journal, config.alias, production.version)
    notes += (round.watched.reason,) if round.watched and round.watched.failed else ()
    return Result(
        outcome=round.outcome,
        reason=round.reason,
        round=round.id,
        production=production.version,
        previous=round.rolled_back.source if round.rolled_back else previous,
        candidates=round.candidates,
        metric=round.staged.metric if round.staged else None,
        stage=round.routing.stage if round.routing else None,
        review=round.review,
        next_step=next_step(round, Story(journal.state, production.version)),
        notes=notes + ((f"{problem}.",) if problem else ()),
    )


def waiting(reason: str, journal: Journal, config: Config) -> Result:
    production, round = Versions(journal.store).production(config.alias), journal.read().open
    return Result(
        outcome=Outcome.WAITING,
        reason=reason,
        round=round.id if round else None,
        production=production.version,
    )


def with_edits_noted(result: Result, state: State, config: Config) -> Result:
    if (round := state.latest) and not config.rolling:  # whose data is always changing
        opened = round.opened
        changed = opened.key != identity.round_key(config, opened.digests, opened.challengers)
        changed |= not {c.name for c in config.challengers} <= {e.name for e in opened.challengers}
        with suppress(InputError):  # this must work where the data is not, and fetch none
            if not changed and not is_remote(config):
                changed = opened.digests != identity.digests(find_sources(config))
        if changed:
            return result.noting(
                "The settings or data have changed; that applies to the next round."
            )
    return result


def with_live(result: Result, state: State, steps: dict[str, Step]) -> Result:
    """Add what live traffic shows, which the journal learns only when it changes something."""
    for id, step in steps.items():
        round = state.rounds[id]
        if not step.routing:
            continue
        if round.routing and round.phase is not Phase.WATCH and id == result.round:
            if step.action is not Action.PROMOTE or not round.proven:
                candidates = with_verdict(step.candidates, None)
                result = result.but(reason=step.reason, candidates=candidates)
            result = result.noting(step.counts)
        elif step.routing.stage == "watch" and step.reason != result.reason:
            note = round.watched.reason if round.watched else step.reason
            result = result if note in result.notes else result.noting(note)
    return result


def _steps_due(state: State, config: Config) -> dict[str, Step]:
    from promotion.rounds.policy import look_and_steer  # slow to import

    steps = {}
    with closing(EventStore(config)) as events:
        for round in map(state.rounds.__getitem__, state.routings):
            own, versions = config.frozen(round.opened.settings), Versions(Store.of(config))
            step = look_and_steer(events, round, own, time.time(), versions=versions)
            if step.action is not Action.CONTINUE or step.routing != round.routing:
                reason = f"Due at the next `promote`, and not yet done: {step.reason}"
                step = replace(step, reason=reason)
            steps[round.id] = step
    return steps
