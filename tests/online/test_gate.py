import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from promotion.online.blocks import slices
from promotion.online.gate import Rules, Verdict, decide
from promotion.online.replay import Recording, Scored, replay
from promotion.online.rewards import Accuracy, LinearError, LogLoss, Truth

RULES = Rules(alpha=0.05, margin=0.0, min_blocks=7)
BOTH = ("shadow", "canary")


def classifiers(*probabilities):
    return np.array([[1 - p, p] for p in probabilities])


def with_accuracies(*accuracies, rows=6000):
    """Classifiers that are right at these rates, on rows that are all positive."""
    luck = np.random.default_rng(0).random(rows)
    return classifiers(*((luck < rate) * 0.8 + 0.1 for rate in accuracies))


def run(
    predictions, reward=None, labels=None, rules=RULES, stages=("shadow",), days=None, units=None
):
    rows = predictions.shape[-1]
    truth = Truth(np.ones(rows) if labels is None else labels, np.arange(rows))
    scored = Scored(predictions, truth, slices(rows, 0) if days is None else days, units)
    recording = Recording(
        [scored], len(predictions) - 1, rows if units is None else units.max() + 1
    )
    result = replay(recording, reward or Accuracy(), rules, stages, 0)
    return decide(result, rules), result


@pytest.mark.parametrize("stages", [("shadow",), ("canary",), BOTH])
def test_promotes_the_best_and_tells_the_rest_apart(stages):
    decision, _ = run(with_accuracies(0.7, 0.5, 0.85, 0.71), stages=stages)
    assert decision.winner == 1
    assert decision.verdicts[0] in (Verdict.WORSE, Verdict.OUTRANKED)


@pytest.mark.parametrize("stages", [("shadow",), ("canary",), BOTH])
def test_keeps_production_when_every_candidate_is_worse(stages):
    assert run(with_accuracies(0.7, 0.68, 0.67, 0.66, 0.65), stages=stages)[0].winner is None


def test_the_rehearsal_serves_the_leader_most_and_eliminated_arms_nothing():
    _, result = run(with_accuracies(0.7, 0.4, 0.8, 0.78, rows=20_000), stages=BOTH)
    assert result.served[0] == 0
    assert result.served[1] > result.served[2] > 0


def test_an_identical_model_wins_only_under_a_negative_margin():
    same = with_accuracies(0.7, 0.7)
    assert run(same)[0].verdicts == (Verdict.UNPROVEN,)
    assert run(same, rules=Rules(0.05, -0.01, 7))[0].winner == 0


def test_an_advantage_below_the_margin_is_not_enough():
    assert run(with_accuracies(0.7, 0.75), rules=Rules(0.05, 0.1, 7))[0].winner is None


@pytest.mark.parametrize("stages", [("shadow",), BOTH])
def test_an_early_lead_that_is_later_lost_does_not_win(stages):
    early, late = with_accuracies(0.7, 0.8), with_accuracies(0.7, 0.59)
    rules = Rules(0.05, 0.0, min_blocks=0)
    assert run(np.concatenate([early, late], axis=-1), rules=rules, stages=stages)[0].winner is None


def test_too_few_days_never_promote_unless_the_test_is_waived():
    better, days = with_accuracies(0.7, 0.8), np.arange(6000) // 1000
    assert run(better, days=days)[0].verdicts == (Verdict.UNSTEADY,)
    assert run(better, days=days, rules=Rules(0.05, 0.0, 0))[0].winner == 0


@pytest.mark.parametrize("stages", [("shadow",), ("canary",), BOTH])
def test_one_prediction_that_is_not_a_number_blocks_its_arm_alone(stages):
    predictions = with_accuracies(0.6, 0.95, 0.9)
    predictions[1, :, 17] = np.nan
    assert run(predictions, stages=stages)[0].verdicts == (Verdict.BLOCKED, Verdict.PROMOTED)


def test_a_calibrated_model_does_not_replace_a_more_discerning_one():
    rng = np.random.default_rng(0)
    strong, faint = rng.normal(size=(2, 20_000))
    labels = (rng.random(20_000) < expit(1.5 * strong + 0.7 * faint - 3.5)) * 1.0
    class_weighted, calibrated = expit(1.5 * strong + 0.7 * faint), expit(0.55 * faint - 2.6)
    decision, result = run(classifiers(class_weighted, calibrated), LogLoss(), labels)
    assert decision.bounds.lower[0] > 0
    assert decision.winner is None
    assert result.objections == ("is proven worse in AUC",)


@pytest.mark.parametrize(
    ("accuracy", "max_blocked_count", "min_blocked_count"), [(0.7, 3, 0), (0.55, 40, 40)]
)
def test_with_a_dominant_unit_only_a_worse_arm_is_blocked(
    accuracy, max_blocked_count, min_blocked_count
):
    indices = np.arange(2000)
    units = pd.factorize(np.where(indices % 100, -1, indices))[0]
    blocked_count = 0
    for seed in range(40):
        is_right = np.random.default_rng(seed).random((2, 2000)) < np.array([[0.7], [accuracy]])
        _, evidence = run(is_right * 1.0, LinearError(0, 1), units=units, days=indices // 200)
        blocked_count += evidence.objections[0] is not None
    assert min_blocked_count <= blocked_count <= max_blocked_count


def test_a_winner_per_unit_is_blocked_if_it_is_worse_per_request():
    units = np.sort(np.concatenate([np.arange(2000), np.repeat(np.arange(0, 2000, 50), 300)]))
    heavy = np.bincount(units)[units] > 1
    predictions = np.array([np.full(len(units), 0.5), np.where(heavy, 0.3, 0.7)])
    days = np.arange(len(units)) * 10 // len(units)
    decision, result = run(predictions, LinearError(0, 1), units=units, days=days)
    assert result.tally.count[0] == 2000
    assert decision.bounds.lower[0] > 0 > result.per_request[0]
    assert decision.verdicts == (Verdict.BLOCKED,)
