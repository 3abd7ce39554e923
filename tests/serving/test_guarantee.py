from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from harness.sequences import rolled_back
from harness.simulation import (
    CLICKS,
    HEALTHY,
    LUCKY,
    NULL,
    SHADOW,
    START,
    Scenario,
    Simulation,
    clicks,
    labels,
    outcomes,
    over_predicting,
    requests,
    slow_negatives,
    until,
)
from promotion.config import DAY
from promotion.lifecycle.phases import Action
from promotion.serving.experiment import Experiment

# `make bench` runs ten times as many.
ROUNDS = 60
LIMIT = binom.ppf(0.95, ROUNDS, 0.05) / ROUNDS


def last_step(scenario, watch=False):
    with Simulation(scenario, seed=3) as simulation:
        return simulation.round(0, watch)[-1]


@pytest.mark.parametrize("name", NULL)
@pytest.mark.slow
def test_false_promotions_and_false_alarms_stay_within_their_budgets(name):
    promoted, alarmed = outcomes(NULL[name], ROUNDS, seed=1)
    assert promoted <= LIMIT
    assert alarmed <= LIMIT


@pytest.mark.parametrize("name", LUCKY)
@pytest.mark.slow
def test_shared_luck_stays_within_alpha(name):
    assert outcomes(LUCKY[name], ROUNDS, seed=1)[0] <= LIMIT


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_a_healthy_round_promotes_and_passes_its_watch(name):
    promoted, alarmed = outcomes(HEALTHY[name], ROUNDS // 2, seed=1)
    assert promoted >= 0.95
    assert alarmed <= LIMIT


def test_the_ramp_waits_for_observations_and_not_for_the_clock():
    scenario = replace(HEALTHY["labels"], online={"ramp_after": 10_000})
    with Simulation(scenario, seed=3) as simulation:
        steps = simulation.round(0)
    assert {round(step.routing.chances[0], 9) for step in steps} == {1.0, 0.95}
    assert steps[-1].action is Action.KEEP


def test_every_arm_under_test_keeps_a_floor_while_the_leader_gets_most():
    with Simulation(NULL["adaptive allocation"], seed=3) as simulation:
        chances = np.sort(simulation.round(0)[-2].routing.chances)
    assert chances == pytest.approx([3 / 64] * 7 + [1 / 8 + 3 / 64, 1 / 2])


def test_a_round_waits_for_min_days_of_closed_labels():
    scenario = replace(
        HEALTHY["labels"], online={"min_days": 7, "max_days": 28, "stages": ["shadow"]}
    )
    with Simulation(scenario, seed=3) as simulation:
        steps = simulation.round(0)
    assert (len(steps), steps[-1].action) == (9, Action.PROMOTE)
    assert "min_days is 7" in steps[4].reason


def test_a_round_ends_early_when_no_candidate_can_win():
    step = last_step(Scenario(requests(400, errors=lambda day: [0.3] + [4] * 8), labels))
    assert step.action is Action.KEEP
    assert "Every candidate is proven worse" in step.reason


def test_missing_labels_are_not_zeros_and_a_timeout_never_promotes():
    step = last_step(replace(HEALTHY["labels"], respond=lambda *_: (1.0, np.full(300, np.nan))))
    assert (step.action, step.candidates[0].observations) == (Action.KEEP, 0)
    assert "max_days" in step.reason


def test_an_arm_whose_failures_are_never_labelled_is_not_promoted():
    def hide_failures(rng, frame, predictions, served):
        hidden = (served > 0) & ((predictions >= 0.5) != frame["y"])
        return frame["y"].to_numpy(float), np.where(hidden, 1.5, 0.1)

    step = last_step(
        Scenario(
            requests(1500), hide_failures, {"reward": "accuracy", "stages": ["canary"]}, arms=2
        )
    )
    assert step.action is Action.KEEP
    assert set(step.routing.pulled.values()) == {"gets labels at another rate than production"}


def test_a_split_that_departs_from_its_probabilities_stops_the_canary(monkeypatch):
    draw = Experiment.draw
    monkeypatch.setattr(
        Experiment, "draw", lambda self, keys, p: draw(self, keys, np.sqrt(p) / np.sqrt(p).sum())
    )
    step = last_step(NULL["adaptive allocation"])
    assert step.action is Action.KEEP
    assert "sample-ratio mismatch" in step.reason


@pytest.mark.parametrize(
    ("respond", "online"), [(labels, {}), (clicks, CLICKS | {"holdback": 0.2})]
)
def test_a_model_that_turns_harmful_under_watch_is_rolled_back(respond, online):
    day = requests(1500, errors=lambda day: [2.5, 0.1] if day < 6 else [0.1, 30])
    step = last_step(Scenario(day, respond, online | {"watch_days": 20}, arms=1), watch=True)
    assert step.action is Action.ROLL_BACK
    assert "harmful" in step.reason


def test_a_long_good_start_does_not_cover_for_a_model_that_turns_bad():
    day = requests(500, errors=lambda day: [2.5, 0.1] if day < 24 else [0.1, 4])
    with Simulation(Scenario(day, labels, {"watch_days": 24}, arms=1), seed=3) as simulation:
        step = simulation.round(0, watch=True)[-1]
    assert step.action is Action.ROLL_BACK
    assert "has turned harmful (advantage 0." in step.reason


def test_traffic_that_stops_holds_a_canary_until_it_returns():
    scenario = Scenario(until(HEALTHY["labels"].day, 3, 9), labels, {"max_days": 14})
    with Simulation(scenario, seed=3) as simulation:
        steps = simulation.round(0)
    silent = [step for step in steps if step.routing.silent_since]
    assert {(step.action, step.routing.stage) for step in silent} == {(Action.CONTINUE, "canary")}
    assert "No request has been logged" in silent[0].reason
    assert (steps[-1].action, steps[-1].winner) == (Action.PROMOTE, "1")


@pytest.mark.parametrize(("resume", "days"), [(12, 17), (np.inf, 26)])
def test_traffic_that_stops_prolongs_the_watch_and_rolls_nothing_back(resume, days):
    scenario = Scenario(until(HEALTHY["labels"].day, 6, resume), labels, {"max_days": 20})
    with Simulation(scenario, seed=3) as simulation:
        steps = simulation.round(0, watch=True)
    assert steps[-1].action is Action.END_WATCH
    assert any(step.routing.silent_since for step in steps)
    assert steps[-1].routing.until == START + days * DAY - (resume == np.inf) * DAY


@pytest.mark.parametrize("stages", [["shadow"], ["shadow", "canary"]])
def test_slow_outcomes_that_miss_the_window_hold_a_model_that_leans_away_from_them(stages):
    step = last_step(
        Scenario(over_predicting, slow_negatives, {"stages": stages, "max_days": 9}, arms=2)
    )
    assert (step.action, step.held) == (Action.PROMOTE, True)
    assert "which ones are missing depends on the predictions" in step.reason


@pytest.mark.parametrize(
    ("name", "removed"),
    [("regular users, unit unset", {"repeating": {}}), ("daily luck", {"online": SHADOW})],
)
@pytest.mark.slow
def test_the_scenario_fools_a_gate_without_its_safeguard(name, removed):
    assert outcomes(replace(LUCKY[name], **removed), 20, seed=1)[0] > 0.2


@pytest.mark.slow
def test_the_watch_catches_a_fifth_fewer_clicks_and_spares_a_model_that_is_as_good():
    assert rolled_back(0.8, rounds=100, seed=1) >= binom.ppf(0.01, 100, 0.8) / 100
    assert rolled_back(1.0, rounds=100, seed=1) <= 0.05


def test_a_winner_proven_in_shadow_gets_most_of_its_canary():
    scenario = replace(HEALTHY["labels"], day=requests(300, errors=lambda day: [2.5] + [0.3] * 8))
    with Simulation(scenario, seed=3) as simulation:
        routing = simulation.round(0)[-2].routing
    assert len(routing.shadowed.proven) > 2
    assert routing.chances[routing.shadowed.proven[0]] > (1 - routing.chances[0]) / 2
