"""What a round learns from its files: the verdict, or the terms on which live traffic is judged."""

from dataclasses import replace
from functools import partial

from promotion.data.dataset import Dataset
from promotion.data.grouping import repeating_id
from promotion.errors import quoted
from promotion.lifecycle.phases import Step
from promotion.lifecycle.records import Terms
from promotion.lifecycle.state import Round, State
from promotion.online.gate import Evidence, Rules
from promotion.online.rewards import Gaps
from promotion.rounds.allowance import margin_of
from promotion.rounds.assessing import Sampler, on_files
from promotion.rounds.choice import auc_slack
from promotion.rounds.inputs import Inputs
from promotion.rounds.judge import Judgement
from promotion.rounds.runner import Progress


def judge_files(state: State, round: Round, inputs: Inputs, progress: Progress) -> Step:
    sampler = Sampler(inputs.dataset.traffic.rows)
    step = judge(state, round, inputs, progress, sampler).step(round)
    return on_files(step, round, inputs, sampler)


def judge(
    state: State, round: Round, inputs: Inputs, progress: Progress, sampler: Sampler
) -> Judgement:
    """Test the staged candidates on all the traffic."""
    config, opened, online = inputs.config, round.opened, inputs.config.online
    margin = margin_of(state, round, online.margin)
    rules = Rules(opened.alpha, margin, online.min_days, auc_slack=auc_slack(round))
    scoring = partial(progress, "Scoring traffic")
    contest = partial(inputs.contest, round.candidates)
    evidence = contest(opened.baseline).evidence(rules, config.stages, scoring, observe=sampler.add)
    evidence = evidence.doubting([inputs.disbelief(c, opened.baseline) for c in round.candidates])
    if opened.rolling and (names := opened.rolling.anomalous_features):
        doubt = f"it was tested on rows in which {quoted(names)} failed validation"
        needs_proof = [round.needs_proof or bool(c.challenger) for c in round.candidates]
        evidence = evidence.doubting([doubt if is_needed else None for is_needed in needs_proof])
    if opened.baseline != opened.production and not opened.rolling:
        # The anchor may have aged badly, so a winner must also be within the margin of production.
        second = contest(opened.production).evidence(rules, ["shadow"], scoring)
        evidence = _within_margin(evidence, second, rules, f"version {opened.production}")
    return Judgement.of(round, config, evidence, rules)


def terms_of(state: State, round: Round, inputs: Inputs) -> Terms:
    """All that a live round must know of history, which is not read again while it runs."""
    dataset, production = inputs.dataset, round.opened.production
    assert isinstance(dataset, Dataset)
    contest = inputs.contest(round.candidates, production)
    return Terms(
        margin=margin_of(state, round, inputs.config.online.margin),
        classes=dataset.classes.names if dataset.classes else None,
        label_range=dataset.label_range,
        swapped=inputs.baseline(production).swapped,
        segments=dict(dataset.segments.values),
        gaps=Gaps.of(contest.history, contest.vetted).largest if contest.history else (),
        vetted=contest.vetted,
        repeating=repeating_id(dataset.train, inputs.config),
        suspicion=contest.suspicion,
    )


def _within_margin(evidence: Evidence, second: Evidence, rules: Rules, name: str) -> Evidence:
    lower = second.tally.interval(rules.alpha / len(second.objections)).lower
    objections = tuple(
        objection
        or (None if bound > rules.margin else f"is not proven within the margin of {name}")
        for objection, bound in zip(evidence.objections, lower, strict=True)
    )
    return replace(evidence, objections=objections).doubting(second.doubts)
