"""Simulations of what one round leaves to the next: alpha, a margin, and a model under watch."""

import numpy as np

from harness.scenarios import ALPHA, ARMS, DAYS, REGRESSION, Scenario, luck, regressors
from promotion.config import DAY, Config, Online
from promotion.data.overlap import NO_MARKS, Footprint
from promotion.lifecycle.records import Candidate, Decided, Opened
from promotion.lifecycle.state import State
from promotion.online.blocks import Blocks
from promotion.online.bounds import Observations, Tally
from promotion.online.estimators import Draws, Responses
from promotion.online.gate import Evidence, Rules, decide
from promotion.online.guardrails import Health, check_guardrails
from promotion.online.judge import Objections
from promotion.online.ledger import Batch, Ledger
from promotion.online.rewards import Feedback, Truth
from promotion.rounds.allowance import allowance, remaining_margin

NIGHTS, MARGIN = 90, -0.1
WINDOWS = 1 + (NIGHTS - 1) / DAYS
CONFIG = Config.model_validate(
    {"name": "m", "task": "binary", "data": {"train": "-"}, "online": {"traffic": "-"}}
)


def record(state, production, lower=-1.0, winner=None, **opened):
    """Add a round with one candidate, which is promoted as version `winner` if that is given."""
    id, named = str(len(state.rounds)), {"production": production, "baseline": production}
    blank = {"run_id": "", "alias": "", "alpha": ALPHA, "settings": {}, "digests": {}, "notes": ()}
    state.apply(Opened(round=id, key=id, **blank | named | opened))
    tested = Candidate(
        version=winner or "", trial=0, run_id="", offline=0, lower=lower, verdict="-"
    )
    state.apply(Decided(round=id, reason="", winner=winner, candidates=(tested,)))


def nightly_alphas():
    """What each night's round gets, on a file of the last 28 days."""
    state = State()
    for night in range(NIGHTS):
        days = Footprint.of(DAY * np.arange(night, night + DAYS), NO_MARKS)
        allowed = allowance(CONFIG, days, {"traffic": str(night)}, "1", state, None)
        record(state, "1", alpha=allowed.alpha, new_rows=allowed.new_rows, span=days.span)
    return [round.alpha_spent for round in state.rounds.values()]


def promoted_some_night(rho, alphas, schedules, seed):
    """The share of schedules that ever promote, on traffic so heavy that the bound always would."""
    rng, certain = (
        np.random.default_rng(seed),
        Tally.of(Observations.of(np.ones((ARMS, 99)), 0, 1), 1),
    )

    def promotes(gains, alpha):
        evidence = Evidence(certain, Blocks.of(gains, np.ones_like(gains)), (None,) * ARMS)
        return decide(evidence, Rules(alpha, 0.0, 7)).winner is not None

    def ever(skill):
        gains = skill[1:] - skill[0]
        return any(promotes(gains[:, n : n + DAYS], alpha) for n, alpha in enumerate(alphas))

    return np.mean([ever(luck(rng, rho, NIGHTS + DAYS)) for _ in range(schedules)])


def lost_under_a_margin(rounds, seed):
    """The most ever lost, when candidates are in turn a little worse and a very little better."""
    rng, state, production, level, lowest = np.random.default_rng(seed), State(), "0", 0.0, 0.0
    for number in range(rounds):
        if number % 20 == 0:
            state, production, level = State(), "0", 0.0
        change = (0.6 * MARGIN, -0.15 * MARGIN)[number % 2]
        draw = regressors(lambda rng, by=change: np.outer([0, by], np.ones(DAYS)), noise=0.01)
        result = Scenario(draw, REGRESSION).compare(
            rng, margin=remaining_margin(state, production, MARGIN)
        )
        if result.winner:
            record(state, production, result.candidates[0].lower, winner=str(number + 1))
            production, level = str(number + 1), level + change
            lowest = min(lowest, level)
    return -lowest


def rolled_back(clicks, rounds, seed):
    """The share of default watches that end in a rollback, at 10,000 requests a day.

    The replaced model has 5% clicks, and the new one `clicks` times as many.
    """
    rng, online, reward, count = np.random.default_rng(seed), Online(), Feedback(0, 1), 10_000
    chances = np.repeat([[online.holdback], [1 - online.holdback]], count, axis=1)
    answers, nothing = np.repeat([[0.0], [1.0]], count, axis=1), np.zeros(count, dtype=int)

    def watch():
        ledger, objections = Ledger.empty(1, reward, False), Objections(1, Rules(ALPHA, 0.0, 0))
        for _ in range(int(online.watch_days)):
            served = (rng.random(count) > online.holdback) * 1
            clicked = rng.random(count) < 0.05 * np.where(served, clicks, 1)
            responses = Responses.of(reward, answers, Truth(clicked * 1.0, np.arange(count)))
            batch = Batch(responses, nothing, nothing == 0, draws=Draws(served, chances))
            ledger = ledger.plus(batch, reward)
            check_guardrails(objections, Health.empty(2), ledger, (), 0.0, 0.001, holdback=True)
        return not objections.allowed[0]

    return np.mean([watch() for _ in range(rounds)])
