"""What a person's answer means for a round, whether it came as a command or as a tag in MLflow."""

from promotion.errors import InputError
from promotion.lifecycle.phases import Action, Step
from promotion.lifecycle.records import Review
from promotion.lifecycle.state import Round, State
from promotion.registry.versions import Versions
from promotion.report.answers import answer_in


def due(versions: Versions, round: Round, now: float) -> Step | None:
    """The step that a tag on the waiting winner, or the end of the wait, calls for."""
    assert round.proven
    version = versions.get(round.proven.winner)
    if version and (review := answer_in(version.tags)):
        return answered(round, review, now)
    return _lapsed(round) if now > round.proven.deadline else None


def addressed(state: State, answer: Review) -> Round | None:
    """The round that a command's answer is about, or None if it was answered so already."""
    round, verb = state.open, "approve" if answer.approved else "reject"
    if round is None:
        given = state.latest.review if state.latest else None
        if given and given.approved == answer.approved and answer.version in (None, given.version):
            return None
        raise InputError(f"there is nothing to {verb}: no round is open")
    winner = round.proven.winner if round.proven else None
    if answer.approved and winner is None:
        raise InputError("there is nothing to approve: no candidate is proven yet")
    if answer.version not in (None, winner):
        waiting = f"version {winner}" if winner else "no version"
        raise InputError(f"cannot {verb} version {answer.version}: {waiting} awaits approval")
    return round


def answered(round: Round, review: Review, now: float) -> Step:
    """Promote the winner that was approved in time, or end the round that was rejected."""
    proven = round.proven
    review = review.but(version=proven and proven.winner)
    if not (review.approved and proven):
        what = f"Version {review.version}" if review.version else "The round"
        reason = f"{what} was rejected{signed(review.by, review.why)}."
        return Step(Action.KEEP, reason, candidates=round.candidates, review=review)
    if now > proven.deadline:
        return _lapsed(round)
    reason = f"{proven.reason} It was approved{signed(review.by, review.why)}."
    return Step(Action.PROMOTE, reason, None, round.candidates, winner=proven.winner, review=review)


def signed(by: str, why: str) -> str:
    """The end of a sentence about what a person did."""
    return f" by {by}" * bool(by) + f": {why.rstrip('.')}" * bool(why)


def _lapsed(round: Round) -> Step:
    reason = "Nobody approved the winner within max_days."
    return Step(Action.KEEP, reason, candidates=round.candidates)
