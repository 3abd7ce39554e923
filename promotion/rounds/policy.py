"""What a live round does next, given a look at its traffic. Nothing here writes to the journal.

First the guardrails pull any candidate that errs or does harm. Routers stop serving a pulled one,
and the round goes on with the rest; when none is left it halts, and production stays. In the watch,
pulling the new version rolls it back. Then each stage has its own rule.
"""

from dataclasses import replace
from math import ceil

import numpy as np

from promotion.arrays import Mask
from promotion.config import Config
from promotion.data.schema import Segments
from promotion.events.store import EventStore
from promotion.lifecycle.phases import Action, Step, with_verdict
from promotion.lifecycle.records import Candidate, Routing, Shadowed
from promotion.lifecycle.state import Round
from promotion.models.tasks import plain_reward
from promotion.online.elimination import leader
from promotion.online.gate import Rules, Verdict
from promotion.online.guardrails import check_guardrails, excludes_zero
from promotion.online.judge import AUC_SAMPLE, Objections, evidence_of
from promotion.online.misreading import Sample, best_constant, misreading
from promotion.registry.versions import Versions
from promotion.rounds import routings
from promotion.rounds.judge import Judgement
from promotion.rounds.live import Look, take_look
from promotion.rounds.routings import silence

# A hint of unequal label coverage stops no arm, but it holds a promotion back.
COVERAGE_DOUBT = 0.25
# Traffic is shared out anew once the evidence has grown by this factor.
REALLOCATE = 1.2


def look_and_steer(
    events: EventStore,
    round: Round,
    config: Config,
    now: float,
    save: bool = False,
    versions: Versions | None = None,
) -> Step:
    """The step for a round that has a routing. `save` spares the next look this one's events."""
    assert round.routing
    look = take_look(events, round.routing, config, now, save)
    arms = [*enumerate(round.routing.versions)][round.routing.production + 1 :]
    look.alarms.update({n: "was deleted" for n, v in arms if versions and versions.get(v) is None})
    step = replace(_steer(look, round), counts=look.counts, news=look.traced)
    if save and step.evidence and (step.news or step.action is not Action.CONTINUE):
        from promotion.rounds.assessing import on_live_traffic  # slow to import

        return on_live_traffic(step, round, look)
    return step


def _steer(look: Look, round: Round) -> Step:
    since = look.last_request if look.silent else None
    heard = routings.with_silence(look.routing, look.config, since, look.now)
    objections = _guardrails(look)
    routing = _pulling(heard, objections)

    if routing.stage == "watch":
        return _watch(look, routing)
    if round.proven:  # only the winner's guardrails still matter
        winner = round.proven.winner
        if breach := routing.pulled.get(routing.versions.index(winner)):
            reason = f"Version {winner} {breach}, while it awaited approval."
            candidates = _marked(round.candidates, routing, look)
            return Step(Action.KEEP, reason, routing, candidates, halted=True)
        return Step(Action.CONTINUE, round.reason, heard, round.candidates)
    if routing.stage == look.config.proving_stage:
        return _prove(look, round, routing, objections)
    candidates = _marked(routing.shadowed.proof or round.candidates, routing, look)
    if not routings.contenders(routing):
        model = (routing.shadowed.proven or (1,))[0]
        reason = f"No candidate is left: version {routing.versions[model]} {routing.pulled[model]}."
        return Step(Action.KEEP, reason, routing, candidates, halted=True)
    check_health = {"shadow": _check_shadow, "canary": _check_canary}[routing.stage]
    return replace(check_health(look, routing), candidates=candidates)


def _guardrails(look: Look) -> Objections:
    """The arms that are out: already, by a router's alarm, or by what this look shows."""
    routing, seen, rules = look.routing, look.checkpoint, _rules(look)
    objections = Objections(len(routing.versions) - 1, rules)
    for model, reason in (look.alarms | routing.pulled).items():
        objections.add(np.arange(1, len(routing.versions)) == model, reason)
    limits = rules.harm, look.config.online.max_error_rate
    holdback = routing.stage == "watch" and routing.chances[0] > 0
    check_guardrails(objections, seen.health, seen.ledger, seen.restarts, *limits, holdback)
    return objections


def _prove(look: Look, round: Round, routing: Routing, objections: Objections) -> Step:
    """The stage whose evidence the gate decides on."""
    config, judgement = look.config, _judge(look, round, objections)
    if judgement.decision.best is not None:
        judgement = _judge(look, round, objections, _check_winner(look, objections))
    decision, best = judgement.decision, judgement.decision.best
    if routing.stage == "canary":
        objections.add(~decision.active, "was eliminated in the canary")
    routing = _pulling(routing, objections)
    # The step to take if this were the last look.
    last = replace(judgement.step(round), routing=routing)
    if not decision.active.any():
        lost = all(each is Verdict.WORSE for each in decision.verdicts)
        return replace(last, halted=routing.stage == "canary" or not lost)

    ready, hold, reason = True, _hold(look, routing, best), last.reason
    if routing.stage == "canary":
        routing, ready = _ramp(look, routing, routings.contenders(routing))
        routing = _reallocated(look, routing, leader(decision.bounds, decision.active) + 1)
        reason += f" {_exposure(routing)}."
    step = replace(last, action=Action.CONTINUE, routing=routing, winner=None, held=False)
    if best is not None and ready and not hold:
        if routing.stage == config.stages[-1]:
            return replace(last, routing=routing)
        routing = routing.but(shadowed=_shadowed(judgement, last.candidates))
        routing = routings.canary(routing, config, look.now)
        reason += f" {_exposure(routing)}, to check its health."
        return replace(step, routing=routing, reason=reason)
    if look.final:
        why = last.reason if best is None else hold or "The canary did not finish its ramp."
        return replace(step, action=Action.KEEP, reason=f"The round reached max_days. {why}")
    return replace(step, reason=f"{reason} {hold}".strip())


def _check_shadow(look: Look, routing: Routing) -> Step:
    """A shadow stage that only checks health, since the canary will supply the proof."""
    scored, needed = int(look.checkpoint.health.served.sum()), look.config.online.ramp_after
    if look.now > routing.until:
        reason = f"Shadow saw {scored:,} of {needed:,} requests within max_days."
        return Step(Action.KEEP, reason, routing)
    if scored < needed or look.silent:
        reason = f"Shadow has checked {scored:,} of {needed:,} requests. {silence(routing)}"
    else:
        routing = routings.canary(routing, look.config, look.now)
        reason = f"The candidates are healthy in shadow. {_exposure(routing)}."
    return Step(Action.CONTINUE, reason.strip(), routing)


def _check_canary(look: Look, routing: Routing) -> Step:
    """A canary that only checks the health of what shadow has proven."""
    best, shadowed = routings.contenders(routing)[0], routing.shadowed
    routing, ramped = _ramp(look, routing, [best])
    version, proof = routing.versions[best], shadowed.reasons[shadowed.proven.index(best)]
    if ramped and not _failing(look)[best - 1]:
        return Step(Action.PROMOTE, proof, routing, winner=version, held=best in shadowed.doubted)
    if look.now > routing.until:
        reason = f"Version {version} did not finish a healthy canary within max_days."
        return Step(Action.KEEP, f"{reason} {silence(routing)}".strip(), routing)
    routing = routings.shared_out(routing, look.config, best)
    reason = f"{proof} {_exposure(routing)}, to check its health. {silence(routing)}"
    return Step(Action.CONTINUE, reason.strip(), routing)


def _watch(look: Look, routing: Routing) -> Step:
    (previous, version), tally = routing.versions, look.checkpoint.ledger.tally
    count = tally.count[0]
    found = f" (advantage {tally.mean[0]:.3g} over {count:,} observations)" if count else ""
    if breach := routing.pulled.get(1):
        reason = f"Back to version {previous}: version {version} {breach}{found}."
        return Step(Action.ROLL_BACK, reason, routing, winner=previous)
    if look.final and routing.until == look.routing.until:
        ended = "passed its watch" if count else "ended its watch without any evidence"
        return Step(Action.END_WATCH, f"Version {version} {ended}{found}.", routing)
    reason = f"Version {version} is watched against version {previous}{found}. {silence(routing)}"
    return Step(Action.CONTINUE, reason.strip(), routing)


def _judge(
    look: Look, round: Round, objections: Objections, suspicion: str | None = None
) -> Judgement:
    seen, routing = look.checkpoint, look.routing
    evidence = replace(
        evidence_of(seen.ledger, objections, seen.missing, seen.trace),
        blocks=seen.ledger.blocks.first(look.whole_days),
        served=seen.health.served[1:] if routing.stage == "canary" else None,
        segment_names=Segments(routing.terms.segments).names,
    ).doubting([suspicion] * len(objections.reasons))
    return Judgement.of(round, look.config, evidence, objections.rules)


def _check_winner(look: Look, objections: Objections) -> str | None:
    """Apply the safeguards, which are too slow to read until there is a winner.

    The result says why the baseline may be misread, judging by history or by the latest requests.
    """
    terms, labelled = look.routing.terms, look.config.reward != "feedback"
    latest = look.reader.latest(look.checkpoint.closed_until, AUC_SAMPLE) if labelled else None
    known = latest.known() if latest is not None and latest.labelled.any() else None
    sample = [known[0], known[1].labels] if known else []
    objections.safeguard(
        look.checkpoint.ledger, look.reward, Segments(terms.segments).names, sample
    )
    if known is None:
        return terms.suspicion
    reward, classes = plain_reward(look.config, terms.label_range), terms.classes or ()
    constant = best_constant(reward, known[1].labels, None, len(classes))
    # These may be one quiet day's, on which any model is far worse than the best constant.
    found = misreading(Sample(reward, known[0][0], known[1]), constant, classes, far=np.inf)
    return terms.suspicion or (found and f"version {look.routing.versions[0]} {found}")


def _hold(look: Look, routing: Routing, arm: int | None) -> str:
    """Why nothing may be promoted for now, whatever is proven."""
    if look.silent:
        return silence(routing)
    if arm is not None and _failing(look)[arm]:
        health, limit = look.checkpoint.health, 100 * look.config.online.max_error_rate
        counts = f"{health.errors[arm + 1]:,} of {health.served.sum():,} requests"
        return f"It failed on {counts}, and max_error_rate allows {limit:g}%."
    if arm is not None and excludes_zero(look.checkpoint.ledger.coverage, COVERAGE_DOUBT)[arm]:
        return "Its requests may get labels at another rate than production's."
    return ""


def _shadowed(judgement: Judgement, candidates: tuple[Candidate, ...]) -> Shadowed:
    decision = judgement.decision
    ranked = [int(arm) for arm in np.argsort(-decision.bounds.lower) if decision.proven[arm]]
    return Shadowed(
        proof=with_verdict(candidates, None),
        proven=tuple(arm + 1 for arm in ranked),
        reasons=tuple(map(judgement.proof_of, ranked)),
        doubted=tuple(arm + 1 for arm in ranked if judgement.evidence.doubt(arm)),
    )


def _ramp(look: Look, routing: Routing, models: list[int]) -> tuple[Routing, bool]:
    """Take the next step once `models` have served enough at this one. True after the last."""
    served, online, ramp = look.checkpoint.health.served, look.config.online, routing.ramp
    if look.silent or (served - ramp.served_before)[models].sum() < online.ramp_after:
        return routing, False
    if ramp.step + 1 == len(online.ramp):
        return routing, True
    ramp = ramp.but(step=ramp.step + 1, served_before=tuple(served.tolist()))
    return routing.but(ramp=ramp), False


def _reallocated(look: Look, routing: Routing, best: int) -> Routing:
    seen = look.checkpoint.ledger.closed
    proposal = routings.shared_out(routing, look.config, best, look.checkpoint.ledger)
    grown = seen > REALLOCATE * routing.ramp.allocated_on
    if routing != look.routing or (proposal != routing and grown):
        return proposal.but(ramp=routing.ramp.but(allocated_on=seen))
    return routing


def _rules(look: Look) -> Rules:
    online = look.config.online
    weekly = range(max(online.min_days, 2), ceil(online.max_days), 7)
    # The last look is at all the days there are, once no more can come.
    last = len(look.checkpoint.ledger.blocks.first()) + (not look.final)
    return Rules(online.alpha, look.routing.terms.margin, online.min_days, (*weekly, last))


def _failing(look: Look) -> Mask:
    health = look.checkpoint.health
    return health.errors[1:] > look.config.online.max_error_rate * int(health.served.sum())


def _pulling(routing: Routing, objections: Objections) -> Routing:
    return routing.but(pulled={arm + 1: why for arm, why in enumerate(objections.reasons) if why})


def _marked(
    candidates: tuple[Candidate, ...], routing: Routing, look: Look
) -> tuple[Candidate, ...]:
    """The findings so far, with what a stage that only checks health adds to them."""
    marked = []
    for model, candidate in enumerate(candidates, 1):
        if routing.stage == "canary":
            candidate = candidate.but(served=int(look.checkpoint.health.served[model]))
        if model in routing.pulled and candidate.verdict != "worse":
            candidate = candidate.but(verdict="blocked", objection=routing.pulled[model])
        marked.append(candidate)
    return tuple(marked)


def _exposure(routing: Routing) -> str:
    return f"The canary serves {1 - routing.chances[0]:.0%} of traffic"
