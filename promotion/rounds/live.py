"""One look at a live stage: the events that are new since the last, added to its evidence."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field

from promotion.config import DAY, Config
from promotion.data.labels import Classes
from promotion.events.reading import Closed, Reader
from promotion.events.store import EventStore
from promotion.lifecycle.frozen_model import Record
from promotion.lifecycle.records import Routing, stored_fields
from promotion.models.tasks import online_reward
from promotion.online.blocks import Blocks
from promotion.online.bounds import Tally
from promotion.online.clicks import Lists
from promotion.online.estimators import Responses, paired
from promotion.online.gate import Snapshot
from promotion.online.guardrails import RESTART_GROWTH, Health
from promotion.online.ledger import Batch, Ledger
from promotion.online.missing import Missing
from promotion.online.rewards import Gaps, Reward

# The bounds are recorded for review each time the evidence has grown by this factor.
TRACE_GROWTH = 1.1
KEPT_RESTARTS = 8
FORMAT = 2


class Checkpoint(Record, ser_json_inf_nan="constants", extra="forbid"):
    """A stage's evidence so far, as the event store keeps it between looks.

    Health counts what was logged up to `seen_until`, and the ledger up to `closed_until`.
    """

    health: Health
    ledger: Ledger
    seen_until: float = 0.0
    closed_until: float = 0.0
    trace: tuple[Snapshot, ...] = ()
    restarts: tuple[Tally, ...] = ()
    missing: Missing = Field(default_factory=Missing)
    shared: int = 0  # requests left out because another had their id
    format: int = FORMAT


@dataclass(frozen=True)
class Look:
    """What a stage's traffic shows at `now`, under the round's own config.

    `alarms` has the models that routers have pulled. `traced` tells whether the trace has grown.
    """

    routing: Routing
    config: Config
    now: float
    reward: Reward
    reader: Reader
    checkpoint: Checkpoint
    alarms: dict[int, str]
    traced: bool = False

    @property
    def final(self) -> bool:
        """Whether enrolment is over, and every label window has closed."""
        return self.checkpoint.closed_until > self.routing.until + _grace(self.config)

    @property
    def whole_days(self) -> int:
        """The number of the first day that may still gain evidence."""
        return (
            max(0, int(self.checkpoint.closed_until // DAY - self.routing.started // DAY))
            + self.final
        )

    @property
    def last_request(self) -> float:
        return self.checkpoint.health.last_request or self.routing.started

    @property
    def silent(self) -> bool:
        """Whether enrolment has gone on for longer than `max_silence` since the last request."""
        return (
            min(self.now, self.routing.until) - self.last_request > self.config.online.max_silence
        )

    @property
    def counts(self) -> str:
        """What has come in, so that a stage that is stuck shows why."""
        health, ledger = self.checkpoint.health, self.checkpoint.ledger
        closed = "units" if self.config.data.unit else "requests"
        said = f"Requests logged in {self.routing.stage}: {health.served.sum():,}"
        said += f"; {closed} past their label window: {ledger.closed:,}"
        if self.config.reward != "feedback":
            said += f", of which {ledger.labelled:,} got a usable label within it"
        if shared := self.checkpoint.shared:
            said += (
                f". {shared:,} requests are left out because another request had their id; give "
                "each its own, and name a customer's number in data.unit"
            )
        return f"{said}."


def take_look(
    events: EventStore, routing: Routing, config: Config, now: float, save: bool = False
) -> Look:
    """Read a stage's new events. Nothing is written, unless the checkpoint is to be saved."""
    events.require(routing)
    terms, test = routing.terms, routing.test
    reward = online_reward(
        config, terms.label_range, Classes(terms.classes) if terms.classes else None
    )
    reward = reward.knowing(Gaps(terms.gaps, terms.vetted) if terms.gaps else None)
    reader, empty = Reader(events, routing, config), _empty(routing, config, reward)
    look = Look(routing, config, now, reward, reader, empty, events.alarms(test))
    last = _restore(look, stored) if (stored := events.checkpoint(test)) else empty
    seen_until = max(last.seen_until, now - _grace(config))
    if save:  # no later look reads this span again, so it is sealed before it is read
        events.seal(test, seen_until)
    checkpoint = _advance(look, last, seen_until)
    if save:
        events.save_checkpoint(test, checkpoint.model_dump_json())
    return replace(look, checkpoint=checkpoint, traced=len(checkpoint.trace) > len(last.trace))


def _empty(routing: Routing, config: Config, reward: Reward) -> Checkpoint:
    models, watched = len(routing.versions), routing.stage == "watch"
    paired = config.proving_stage == "shadow" or (watched and config.reward != "feedback")
    policy = config.online.policy if routing.stage == "canary" else "elimination"
    ledger = Ledger.empty(models - 1, reward, paired, policy).inferring(routing.terms.repeating)
    return Checkpoint(health=Health.empty(models), ledger=ledger)


def _restore(look: Look, stored: str) -> Checkpoint:
    fields = stored_fields(stored, "the event store's checkpoint", FORMAT)
    if fields["format"] == FORMAT:
        return Checkpoint.model_validate(fields)
    # Format 1 did not sum up the requests that have no label, but the events still tell.
    ledger, missing = fields["ledger"], Missing()
    ledger["alexp"] = ledger.pop("opinions")
    sums, weights = np.array([ledger.pop("block_sums"), ledger.pop("block_weights")])
    ledger["blocks"] = {"totals": Blocks.of(sums, weights).totals}
    for closed in look.reader.closed(0.0, fields["closed_until"]):
        missing = _with_labels(look, missing, closed, _batch(look, closed))
    return Checkpoint.model_validate(fields).but(missing=missing, format=FORMAT)


def _batch(look: Look, closed: Closed) -> Batch:
    responses = Responses.of(look.reward, closed.predictions, closed.truth)
    days = np.maximum(closed.times // DAY - look.routing.started // DAY, 0).astype(np.int64)
    rest = closed.units, closed.draws, closed.segments, closed.inferred
    batch, online = Batch(responses, days, closed.labelled, *rest), look.config.online
    if online.clicks and online.decision and online.decision.top_k:
        shown = closed.draws.served, online.decision.top_k
        return replace(batch, lists=Lists.of(closed.predictions, closed.truth, *shown))
    return batch


def _with_labels(look: Look, missing: Missing, closed: Closed, batch: Batch) -> Missing:
    if look.config.reward == "feedback" or look.routing.stage != look.config.proving_stage:
        return missing
    gains = paired(batch.responses).values
    return missing.plus(
        look.reward, closed.predictions, closed.truth, gains, closed.labelled, batch.blocks
    )


def _advance(look: Look, old: Checkpoint, seen_until: float) -> Checkpoint:
    config, reader = look.config, look.reader
    closed_until = max(old.closed_until, seen_until - config.online.label_window - config.horizon)

    served, errors, last = reader.counts(old.seen_until, seen_until)
    health = replace(
        old.health,
        served=old.health.served + served,
        errors=old.health.errors + errors,
        last_request=last or old.health.last_request,
    )
    for draws in reader.draws(old.seen_until, seen_until) if look.routing.stage != "shadow" else ():
        health = health.plus_draws(draws)

    ledger, missing, shared = old.ledger, old.missing, old.shared
    for closed in reader.closed(old.closed_until, closed_until):
        ledger = ledger.plus(batch := _batch(look, closed), look.reward)
        missing, shared = _with_labels(look, missing, closed, batch), shared + closed.shared
    trace, count = old.trace, int(ledger.tally.count.max())
    if count > TRACE_GROWTH * (trace[-1].observations if trace else 0):
        trace += (Snapshot.of(ledger.tally, config.online.alpha / len(ledger.tally.count)),)
    restarts, last_restart = old.restarts, old.restarts[-1].count.max() if old.restarts else 0
    if look.routing.stage != "shadow" and count > RESTART_GROWTH * last_restart:
        restarts = (*restarts[-KEPT_RESTARTS:], ledger.tally)
    return Checkpoint(
        health=health,
        ledger=ledger,
        seen_until=seen_until,
        closed_until=closed_until,
        trace=trace,
        restarts=restarts,
        missing=missing,
        shared=shared,
    )


def _grace(config: Config) -> float:
    """Seconds to stay behind the present, for feedback under way and clocks that differ."""
    return min(max(config.online.label_window / 10, 0.2), 2.0)
