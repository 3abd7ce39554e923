"""How each live stage splits the traffic: as it begins, as it ramps up, and when traffic stops."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, get_args

import numpy as np

from promotion.config import DAY, Config
from promotion.events.store import EventStore
from promotion.lifecycle.records import Ramp, Routing, Shadowed, Stage, Terms, WatchEnded
from promotion.lifecycle.state import Round, State
from promotion.online.canary import LEAN, allocate, favour
from promotion.online.ledger import Ledger


def first(round: Round, terms: Terms, events: str, config: Config, now: float) -> Routing:
    """The routing of a staged round's first stage, whose events go to the store of that id."""
    routing = Routing(
        round=round.id,
        stage="shadow",
        events=events,
        versions=(str(round.opened.production), *(c.version for c in round.candidates)),
        chances=(1.0,) + (0.0,) * len(round.candidates),
        started=now,
        until=now + config.online.max_days * DAY,
        terms=terms,
    )
    return routing if "shadow" in config.stages else canary(routing, config, now)


def canary(routing: Routing, config: Config, now: float) -> Routing:
    ramp = Ramp(served_before=(0,) * len(routing.versions))
    routing = _begin(routing, "canary", config.online.max_days, now, ramp=ramp)
    return shared_out(routing, config, contenders(routing)[0])


def watch(routing: Routing, config: Config, winner: str, now: float) -> Routing | None:
    """The replaced version stays in shadow, or keeps a holdback if only serving earns rewards."""
    if not config.online.watch_days:
        return None
    model = routing.versions.index(winner)
    holdback = config.online.holdback if config.reward == "feedback" else 0.0
    return _begin(
        routing,
        "watch",
        config.online.watch_days,
        now,
        versions=(routing.versions[0], winner),
        chances=(holdback, 1 - holdback),
        ramp=Ramp(),
        pulled={},
        shadowed=Shadowed(),
        terms=routing.terms.but(gaps=routing.terms.gaps[model - 1 : model], repeating={}),
    )


def awaiting_approval(routing: Routing, config: Config, winner: str, now: float) -> Routing:
    """The stage goes on under its guardrails, with the winner alone, at the ramp's first step."""
    routing = routing.but(until=now + config.online.max_days * DAY, ramp=routing.ramp.but(step=0))
    if routing.stage == "shadow":
        return routing
    model = routing.versions.index(winner)
    others = {other: "was outranked" for other in contenders(routing) if other != model}
    return shared_out(routing.but(pulled=routing.pulled | others), config, model)


def contenders(routing: Routing) -> list[int]:
    """The models still in a canary: the proven ones, best first, if shadow has proven any."""
    return [
        m
        for m in routing.shadowed.proven or range(1, len(routing.versions))
        if m not in routing.pulled
    ]


def shared_out(
    routing: Routing, config: Config, leader: int, ledger: Ledger | None = None
) -> Routing:
    active = np.isin(np.arange(1, len(routing.versions)), contenders(routing))
    # A winner that shadow has proven keeps the lead, and only its health is in question.
    weights = favour(ledger, leader - 1, active, 1.0 if routing.shadowed.proven else LEAN)
    chances = allocate(weights, active, config.online.ramp[routing.ramp.step])
    return routing.but(chances=tuple(chances.tolist()))


def with_silence(routing: Routing, config: Config, since: float | None, now: float) -> Routing:
    """The routing, saying `since` when no request has come, or None if they are coming.

    Silence says nothing about a model, so the stage holds. A watch waits for up to the longer of
    `watch_days` and `max_days`, and starts its `watch_days` anew when traffic returns.
    """
    until, online = routing.until, config.online
    if routing.stage == "watch" and since != routing.silent_since:
        latest = routing.started + max(online.watch_days, online.max_days) * DAY
        until = latest if since else min(latest, now + online.watch_days * DAY)
    return routing.but(silent_since=since, until=until)


def silence(routing: Routing) -> str:
    """A sentence about a stage whose traffic has stopped; for any other, nothing."""
    if routing.silent_since is None:
        return ""
    since = f"{datetime.fromtimestamp(routing.silent_since, UTC):%Y-%m-%d %H:%M} UTC"
    return f"No request has been logged in the {routing.stage} stage since {since}."


def displaced(state: State, routing: Routing) -> Iterator[WatchEnded]:
    """The end of a watch whose holdback would take traffic from this canary."""
    for other in state.routings.values():
        if routing.stage == "canary" and other.stage == "watch" and other.chances[0]:
            reason = "The next round's canary took over from its holdback."
            yield WatchEnded(round=other.round, reason=reason)


def expire(events: EventStore, state: State, config: Config, now: float) -> None:
    """Delete the events that are past their retention, and that no running stage awaits."""
    if events.exists:
        routed = (id for id, round in state.rounds.items() if round.routed)
        tests = [f"{id}/{stage}" for id in routed for stage in get_args(Stage)]
        configs = [config.frozen(state.rounds[id].opened.settings) for id in state.routings]
        retention = max(each.online.retention for each in (config, *configs))
        events.expire(now - retention, tests, [running.test for running in state.routings.values()])


def _begin(routing: Routing, stage: Stage, days: float, now: float, **changes: Any) -> Routing:
    until = now + days * DAY
    return routing.but(stage=stage, started=now, until=until, silent_since=None, **changes)
