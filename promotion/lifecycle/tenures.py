"""Which version was in production when, as the journal tells it."""

from dataclasses import dataclass

from promotion.lifecycle.records import Decided, Opened, RolledBack
from promotion.lifecycle.state import State

Move = Decided | RolledBack


@dataclass(frozen=True)
class Tenure:
    """A stretch in which a version served, or nothing did.

    `start` is the move that began it. There is none if someone set the alias by hand.
    """

    version: str | None
    start: Move | None


def tenures(state: State, serving: str | None) -> list[Tenure]:
    """All so far, in order. The last is that of `serving`, which is what the alias names now."""
    found = [Tenure(None, None)]

    def notice(version: str | None) -> None:
        if version != found[-1].version:
            found.append(Tenure(version, None))

    for event in state.events:
        match event:
            case Opened():
                notice(event.production)
            case Decided(winner=str()) if state.rounds[event.round].decided is event:
                found.append(Tenure(event.winner, event))
            case RolledBack() if not event.is_repair:
                notice(event.source)
                found.append(Tenure(event.target, event))
    notice(serving)
    return found
