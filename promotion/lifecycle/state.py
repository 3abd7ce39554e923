"""What the journal's entries add up to."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from promotion.config import DEFAULT_ALIAS, REWARDS, Config
from promotion.errors import InputError, PromotionError, did_you_mean
from promotion.lifecycle.phases import NEXT, WAITING, Phase
from promotion.lifecycle.records import (
    AnyEntry,
    Candidate,
    Decided,
    Leased,
    Opened,
    Outcome,
    Proven,
    Released,
    Review,
    RolledBack,
    Routed,
    Routing,
    Settled,
    Staged,
    WatchEnded,
)

REMEMBERED_SEARCHES = 5


@dataclass(frozen=True)
class Round:
    """One attempt to replace production: its phase, and the entries that brought it there.

    `routing` is the one in force, if any. `routed` lists all that it has had.
    """

    opened: Opened
    phase: Phase = Phase.SEARCHING
    routing: Routing | None = None
    staged: Staged | None = None
    routed: tuple[Routed, ...] = ()
    proven: Proven | None = None
    decided: Decided | None = None
    watched: WatchEnded | None = None
    rolled_back: RolledBack | None = None

    @property
    def id(self) -> str:
        return self.opened.round

    @property
    def outcome(self) -> Outcome:
        done = self.refreshes and self.phase is Phase.PROMOTED
        return Outcome.REFRESHED if done else self.phase.outcome

    @property
    def refreshes(self) -> bool:
        """Whether its winner needs no proof."""
        return bool(self.opened.rolling and self.opened.rolling.refresh and not self.challenged)

    @property
    def needs_proof(self) -> bool:
        """Whether a candidate of its search must be proven. A first model need not be."""
        rolling, online = self.opened.rolling, self.opened.settings.get("online", {})
        first = self.opened.production is None and online.get("refresh") is not False
        return not (rolling and (rolling.refresh or first))

    @property
    def challenged(self) -> bool:
        """Whether the version that it chose is a challenger."""
        return any(c.challenger and c.version == self.chosen for c in self.candidates)

    @property
    def parent(self) -> str | None:
        """The candidate whose recipe was refitted on all rows to make the winner, if one was."""
        return next((c.version for c in self.candidates if c.verdict == "refitted"), None)

    @property
    def broken(self) -> bool:
        """Whether it is a rolling round whose new rows look broken, and nobody has approved."""
        return bool(self.opened.rolling and self.opened.rolling.broken and not self.winner)

    @property
    def blocking(self) -> bool:
        """Whether, if it is open, it must end before another can begin.

        A held one gives way, and so does one that proposes columns.
        """
        return self.phase in WAITING and not (self.broken or self.proposed_columns)

    @property
    def proposed_columns(self) -> list[str]:
        return list(self.opened.rolling.proposed_columns) if self.opened.rolling else []

    def is_rolling_for(self, config: Config) -> bool:
        """Whether this is a rolling round for the label and the time column of `config`."""
        settings = self.opened.settings
        roles = settings.get("label"), settings.get("data", {}).get("time")
        return self.opened.rolling is not None and roles == (config.label, config.data.time)

    @property
    def winner(self) -> str | None:
        return self.decided.winner if self.decided else None

    @property
    def chosen(self) -> str | None:
        """The version that was promoted, or else the one that was put up for approval."""
        return self.winner or (self.proven.winner if self.proven else None)

    @cached_property
    def candidates(self) -> tuple[Candidate, ...]:
        tested = next((e.candidates for e in (self.decided, self.proven) if e and e.candidates), ())
        tested = tested or (self.routed[-1].routing.shadowed.proof if self.routed else ())
        review = self.review
        overruled = {review.version: "rejected"} if review and not review.approved else {}
        overruled |= {self.winner: "rolled_back"} if self.rolled_back else {}
        tested = tuple(c.but(verdict=overruled.get(c.version, c.verdict)) for c in tested)
        return tested or (self.staged.candidates if self.staged else ())

    @property
    def judged(self) -> bool:
        """Whether its candidates have met any traffic."""
        return bool(self.routed) or any(candidate.verdict for candidate in self.candidates)

    @property
    def alpha_spent(self) -> float:
        return self.opened.alpha if self.judged and not self.opened.premature else 0.0

    @property
    def reason(self) -> str:
        if last := self.rolled_back or self.decided or self.proven:
            return last.reason
        if self.staged:
            return "The candidates are staged, and await evidence."
        return "The search or staging is unfinished; if nothing is running, `promote` resumes it."

    @property
    def finding(self) -> str:
        """What its test came to, whatever happened later. Empty if it came to nothing."""
        last = self.decided or self.proven
        return last.reason if last else ""

    @property
    def review(self) -> Review | None:
        return self.decided.review if self.decided else None

    @property
    def reward(self) -> str:
        settings = self.opened.settings
        return str(settings.get("online", {}).get("reward") or REWARDS[settings["task"]][0])

    @property
    def ended(self) -> datetime | None:
        last = self.rolled_back or self.decided
        return last.at if last else None


class Destination(NamedTuple):
    """An alias, and the version that it should name."""

    alias: str
    version: str


@dataclass
class State:
    """A model's rounds and rollbacks so far.

    `unsettled` names the rounds whose outcome the registry may not show yet.
    """

    rounds: dict[str, Round] = field(default_factory=dict)
    holder: Leased | None = None
    events: list[Opened | Decided | RolledBack] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    # Every intent to move an alias, and whether the last is still to be carried out.
    moves: list[Decided | RolledBack] = field(default_factory=list)
    moving: bool = False

    @property
    def last_event(self) -> Opened | Decided | RolledBack | None:
        return self.events[-1] if self.events else None

    @property
    def alias(self) -> str:
        """The one that production was last kept under."""
        events = (e for e in reversed(self.events) if not isinstance(e, Decided))
        return next((event.alias for event in events), DEFAULT_ALIAS)

    @property
    def rollbacks(self) -> list[RolledBack]:
        return [move for move in self.moves if isinstance(move, RolledBack)]

    @property
    def refused(self) -> set[str | None]:
        """The versions that were rejected, or rolled back from."""
        reviews = (round.review for round in self.rounds.values())
        rejected = {review.version for review in reviews if review and not review.approved}
        return rejected | {back.source for back in self.rollbacks if not back.is_repair}

    @property
    def latest(self) -> Round | None:
        return next(reversed(self.rounds.values()), None)

    @property
    def recent_searches(self) -> dict[str, Staged]:
        """What the last few rolling rounds staged, the latest first, by round."""
        rounds = (r for r in reversed(self.rounds.values()) if r.opened.rolling)
        return dict(islice(((r.id, r.staged) for r in rounds if r.staged), REMEMBERED_SEARCHES))

    @property
    def open(self) -> Round | None:
        return self.latest if self.latest and not self.latest.ended else None

    @property
    def routings(self) -> dict[str, Routing]:
        """The routings in force, by round: the watch over production, and the open round's."""
        return {id: round.routing for id, round in self.rounds.items() if round.routing}

    @property
    def promoting(self) -> Round | None:
        """The round whose promotion is decided, and may not have been carried out."""
        move = self.moves[-1] if self.moving else None
        return self.rounds[move.round] if isinstance(move, Decided) else None

    @property
    def settled(self) -> bool:
        return not (self.unsettled or self.moving)

    @property
    def destination(self) -> Destination | None:
        """Where the last move puts production."""
        if not self.moves:
            return None
        if isinstance(move := self.moves[-1], RolledBack):
            return Destination(move.alias, move.target)
        return Destination(self.rounds[move.round].opened.alias, str(move.winner))

    def tested(self, id: str | None) -> Round:
        """The round with that id or run, or else the latest, of those that have met traffic."""
        judged = (round for round in reversed(self.rounds.values()) if round.judged)
        if found := next((r for r in judged if id in (None, r.id, r.opened.run_id)), None):
            return found
        if id is None or id in self.rounds:
            raise InputError(
                f"{f'round {id} has not' if id else 'no round has'} tested a candidate"
            )
        hint = did_you_mean(id, self.rounds)
        raise InputError(f'there is no round "{id[:80]}"{hint}; `promotion history` lists them')

    def with_key(self, key: str) -> list[Round]:
        return [round for round in self.rounds.values() if round.opened.key == key]

    def that_promoted(self, version: str | None) -> Round | None:
        winners = (r for r in reversed(self.rounds.values()) if version and r.winner == version)
        return next(winners, None)

    def transitions(self, entry: AnyEntry) -> dict[str, Phase]:
        """The phase in which an entry leaves each round that it touches."""
        match entry:
            case Staged():
                return {entry.round: Phase.STAGED}
            case Routed(routing=routing):
                waits = self.rounds[routing.round].phase is Phase.AWAITING_APPROVAL
                return {routing.round: Phase.AWAITING_APPROVAL if waits else Phase(routing.stage)}
            case Proven():
                return {entry.round: Phase.AWAITING_APPROVAL}
            case Decided(winner=None):
                return {entry.round: Phase.KEPT}
            case Decided():
                return self._watches | {entry.round: Phase.WATCH if entry.watch else Phase.PROMOTED}
            case WatchEnded():
                return {entry.round: Phase.PROMOTED}
            case RolledBack():
                undone = None if entry.is_repair else self.that_promoted(entry.source)
                return self._watches | {r.id: Phase.ROLLED_BACK for r in (undone, self.open) if r}
        return {}

    def require_allowed(self, entry: AnyEntry) -> None:
        for id, phase in self.transitions(entry).items():
            if phase not in NEXT[present := self.rounds[id].phase]:
                raise PromotionError(f"round {id} cannot go from {present} to {phase}")

    def apply(self, entry: AnyEntry) -> None:
        if isinstance(entry, Decided) and self.rounds[entry.round].winner:  # a withdrawal
            self.moves.pop()
            self.moving = False
        for id, phase in self.transitions(entry).items():
            self.rounds[id] = _after(self.rounds[id], entry, phase)
            if not isinstance(entry, Staged):  # its versions were marked before it was written
                self.unsettled.append(id)
        if isinstance(entry, Opened | Decided | RolledBack):
            self.events.append(entry)
        match entry:
            case Leased() | Released():
                self.holder = entry if isinstance(entry, Leased) else None
            case Opened():
                self.rounds[entry.round] = Round(entry)
            case Decided(winner=str()) | RolledBack():
                self.moves.append(entry)
                self.moving = True
            case Settled():
                self.unsettled, self.moving = [], False

    @property
    def _watches(self) -> dict[str, Phase]:
        """Any move of production ends the watch over the version that it replaces."""
        return {id: Phase.PROMOTED for id, r in self.rounds.items() if r.phase is Phase.WATCH}


def _after(round: Round, entry: AnyEntry, phase: Phase) -> Round:
    """The round in its new phase, with the entry that took it there."""
    round = replace(round, phase=phase, routing=round.routing if phase in WAITING else None)
    match entry:
        case Staged():
            return replace(round, staged=entry)
        case Routed():
            return replace(round, routing=entry.routing, routed=(*round.routed, entry))
        case Proven():
            return replace(round, proven=entry)
        case Decided() if entry.round == round.id:
            return replace(round, decided=entry, routing=entry.watch)
        case WatchEnded():
            return replace(round, watched=entry)
        case RolledBack() if phase is Phase.ROLLED_BACK:
            return replace(round, rolled_back=entry)
    return round
