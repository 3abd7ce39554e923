"""The choice among candidates that need no proof, as in a refresh."""

from dataclasses import replace

import numpy as np

from promotion.config import direction, shown_as
from promotion.lifecycle.phases import Action, Step, with_verdict
from promotion.lifecycle.state import Round
from promotion.models.screening import PERIODS
from promotion.online.elimination import active_set, among
from promotion.online.gate import proven_worse
from promotion.rounds.judge import Judgement

# Two fits of one recipe differ in AUC by more than its bound allows, which must stop no refresh.
AUC_SLACK = 0.02


def auc_slack(round: Round) -> float | tuple[float, ...]:
    """How much worse in AUC each candidate may be. One that needs proof gets no slack."""
    if round.needs_proof:
        return 0.0
    return tuple(0.0 if candidate.challenger else AUC_SLACK for candidate in round.candidates)


def chosen(round: Round, judgement: Judgement) -> Step:
    """The gate's own verdict, unless our candidates need no proof and no challenger has won."""
    step, rolling = judgement.step(round), round.opened.rolling
    ours = {candidate.version for candidate in round.candidates if not candidate.challenger}
    if not (rolling and ours) or round.needs_proof:
        return step
    if rolling.broken or step.winner is None or step.winner in ours:
        return _unless_worse(judgement, step, bool(rolling.broken))
    return step


def _unless_worse(judgement: Judgement, step: Step, broken: bool) -> Step:
    """Choose among Algorithm 2's survivors, and ship the choice unless the baseline is better.

    A blend that survives is chosen, since a member that is ahead of it is so mostly by luck. Of the
    others, earlier periods count too: judged on the new rows alone, a short memory wins by luck.
    Broken rows say nothing, so then the earlier periods choose, and a person decides.
    """
    config, evidence, candidates = judgement.config, judgement.evidence, step.candidates
    ours = np.array([not candidate.challenger for candidate in candidates])
    offline = direction(config.metric) * np.array([c.offline or 0.0 for c in candidates])
    if broken:
        best = candidates[np.where(ours, offline, -np.inf).argmax()].version
        reason = f"Version {best} did best on the periods before them."
        candidates = tuple(c.but(verdict="untested", objection=None) for c in candidates)
        return replace(
            step, action=Action.PROMOTE, winner=best, reason=reason, candidates=candidates
        )
    allowed = np.array([objection is None for objection in evidence.objections])
    allowed &= ours & ~proven_worse(evidence, judgement.rules)
    if not allowed.any():
        reason = judgement.refusal(ours)
        return replace(step, action=Action.KEEP, winner=None, held=False, reason=reason)
    alike = shown_as(config.metric) == config.reward  # then the two scores can be averaged
    merit = np.nan_to_num(evidence.tally.mean) + alike * PERIODS * offline
    merit[[bool(candidate.blend) for candidate in candidates]] = np.finfo(float).max
    active = active_set(among(judgement.decision.bounds, allowed), -np.inf) & allowed
    arm = int(np.where(active, merit, -np.inf).argmax())
    grounds = "on the new rows and the periods before them together"
    if candidates[arm].blend:
        grounds = "since it averages the best trials and no other is proven better"
    winner, reason = candidates[arm].version, judgement.standing_of(arm, grounds)
    others = (
        c.but(verdict="outranked") if c.verdict in ("promoted", "held") else c for c in candidates
    )
    step = replace(step, candidates=with_verdict(tuple(others), winner))
    return replace(step, action=Action.PROMOTE, winner=winner, held=False, reason=reason)
