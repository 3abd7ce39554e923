"""The phases of a round, the moves between them, and the step that makes such a move.

To add a phase:
1. Name it here, with its row in `NEXT`. Add it to `WAITING` if it outlasts a run of `promote`, and
   to `OUTCOMES` unless it is reported as waiting.
2. Give it a case in `Machine._next_step`.
3. Have a step lead to it. A live stage is entered by a routing of that name: add the name to
   `records.Stage`, which routers must know first, and build the routing in `routings.py`. In
   `policy.py`, return that routing and give the stage its rule; an earlier stage's proof travels
   in `Routing.shadowed`. Any other phase needs a journal entry, and a case in `State.transitions`.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING

from promotion.lifecycle.anomalies import Alert
from promotion.lifecycle.assessment import Assessment
from promotion.lifecycle.records import Candidate, Outcome, Review, Routing, Staged

if TYPE_CHECKING:
    from promotion.online.gate import Evidence, Rules


class Phase(StrEnum):
    """Where a round stands."""

    SEARCHING = auto()  # its settings are frozen, and its candidates are being found
    STAGED = auto()  # its candidates are registered, and have met no traffic yet
    SHADOW = auto()  # routers score the candidates, and serve production
    CANARY = auto()  # routers serve the candidates to a share of the traffic
    AWAITING_APPROVAL = auto()  # there is a winner, and a person must decide
    WATCH = auto()  # the winner is in production, and is compared with the version it replaced
    PROMOTED = auto()  # the winner is, or was, in production
    KEPT = auto()  # the round is over, and production stayed as it was
    ROLLED_BACK = auto()  # a rollback undid the promotion, or ended the round early

    @property
    def outcome(self) -> Outcome:
        """What commands report of a round in this phase."""
        return OUTCOMES.get(self, Outcome.WAITING)


_STOPS = {Phase.KEPT, Phase.ROLLED_BACK}
_WINS = {Phase.AWAITING_APPROVAL, Phase.WATCH, Phase.PROMOTED}
# The journal refuses an entry that would make any other move. A phase follows itself when its
# routing changes. A promotion turns into KEPT if it is withdrawn before the alias has moved.
NEXT = {
    Phase.SEARCHING: {Phase.STAGED, *_STOPS},
    Phase.STAGED: {Phase.SHADOW, Phase.CANARY, Phase.AWAITING_APPROVAL, Phase.PROMOTED, *_STOPS},
    Phase.SHADOW: {Phase.SHADOW, Phase.CANARY, *_WINS, *_STOPS},
    Phase.CANARY: {Phase.CANARY, *_WINS, *_STOPS},
    Phase.AWAITING_APPROVAL: {*_WINS, *_STOPS},
    Phase.WATCH: {Phase.WATCH, Phase.PROMOTED, *_STOPS},
    Phase.PROMOTED: _STOPS,
    Phase.KEPT: set(),
    Phase.ROLLED_BACK: {Phase.ROLLED_BACK},
}
OUTCOMES = {
    Phase.AWAITING_APPROVAL: Outcome.AWAITING_APPROVAL,
    Phase.WATCH: Outcome.PROMOTED,
    Phase.PROMOTED: Outcome.PROMOTED,
    Phase.KEPT: Outcome.KEPT,
    Phase.ROLLED_BACK: Outcome.ROLLED_BACK,
}
# In these, a round has done its own work, and waits for traffic or for a person.
WAITING = (Phase.SHADOW, Phase.CANARY, Phase.AWAITING_APPROVAL, Phase.WATCH)


class Action(Enum):
    """What a step asks the machine to do."""

    STAGE = auto()  # record the step's `staged` candidates
    CONTINUE = auto()  # go on, under the step's `routing` if it has one
    PROMOTE = auto()  # put the `winner` in production, or have it await approval
    KEEP = auto()  # end the round without a winner
    ROLL_BACK = auto()  # restore the version that production replaced, which is the `winner`
    END_WATCH = auto()


@dataclass(frozen=True)
class Step:
    """What a round should do next, and why. Only the machine carries it out."""

    action: Action
    reason: str = ""
    routing: Routing | None = None
    candidates: tuple[Candidate, ...] = ()
    staged: Staged | None = None
    winner: str | None = None
    held: bool = False  # the winner's proof is in doubt, so it needs approval
    halted: bool = False  # guardrails ended the round
    void: bool = False  # the step rests only on someone else having moved production
    review: Review | None = None
    evidence: tuple[Evidence, Rules] | None = None  # what the gate decided on, if it was asked
    assessment: Assessment | None = None
    news: bool = False  # the evidence has grown enough to be shown to reviewers again
    counts: str = ""  # how much live traffic has come in
    alerts: tuple[Alert, ...] = ()


def with_verdict(
    candidates: tuple[Candidate, ...], winner: str | None, verdict: str = "promoted"
) -> tuple[Candidate, ...]:
    """Give the `winner` that verdict. Any other choice of the gate is only "proven"."""
    proven = (c.but(verdict="proven") if c.verdict == "promoted" else c for c in candidates)
    return tuple(c.but(verdict=verdict) if c.version == winner else c for c in proven)
