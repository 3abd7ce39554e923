import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promotion.errors import InputError
from promotion.online.alexp import Agents, ALExp, GroupLasso, Schedules
from promotion.online.canary import rehearse
from promotion.online.estimators import Responses
from promotion.online.ledger import Batch
from promotion.online.rewards import Accuracy, Truth
from reproduce.selection import bandit


@given(st.integers(0, 10_000), st.sampled_from([0.0, 2.0]))
def test_agents_choose_as_separate_ridge_regressions_would(seed, optimism):
    rng = np.random.default_rng(seed)
    features, actions, rewards = (
        rng.normal(size=(4, 30, 3)),
        rng.integers(30, size=8),
        rng.normal(size=8),
    )
    agents, expected = Agents(features, optimism, ridge=0.5), []
    for action, reward in zip(actions, rewards, strict=True):
        agents.update(action, reward)
    for own in features:
        inverse = np.linalg.inv(own[actions].T @ own[actions] + 0.5 * np.eye(3))
        widths = np.sqrt(0.5 * np.einsum("ad,de,ae->a", own, inverse, own))
        expected.append((own @ inverse @ own[actions].T @ rewards + optimism * widths).argmax())
    assert agents.choices().tolist() == expected


def test_the_group_lasso_finds_one_map_among_more_than_it_has_observations():
    features = np.random.default_rng(0).normal(size=(60, 200, 2))
    rewards, lasso = features[17] @ [0.6, -0.8], GroupLasso(features)
    for action in range(30):
        lasso.add(action, rewards[action])
        estimate = lasso.estimate(0.02)
    assert estimate == pytest.approx(rewards, abs=0.15)


def test_weights_survive_rewards_that_would_overflow():
    learner = ALExp(
        np.array([[[1.0], [0.0]], [[0.0], [1.0]]]), np.random.default_rng(0), Schedules(eta=1e6)
    )
    for _ in range(10):
        learner.update(action := learner.pull(), 1e6 * (action == 0))
    assert learner.weights.sum() == pytest.approx(1)


def test_regret_is_sublinear():
    regret = np.mean(
        [bandit("ALExp", 2, seed, 0.1, 30.0, 0.01, 1.0)[0] for seed in range(4)], axis=0
    )
    assert regret[99] - regret[49] < regret[49] / 2


def test_as_a_policy_it_favours_the_best_arm_and_keeps_the_floor():
    right = (
        np.random.default_rng(0).random((17, 8000))
        < np.array([0.7] * 5 + [0.78] + [0.7] * 11)[:, None]
    )
    truth = Truth(np.ones(8000), np.arange(8000))
    responses = Responses.of(Accuracy(), np.stack([~right, right], axis=1) * 1.0, truth)
    # Answers are one class or the other, so each label tells every arm's reward.
    batches = Batch(responses, np.zeros(8000, int), np.ones(8000, bool)).parts(400)
    rehearsal = rehearse(batches, Accuracy(), np.ones(16, bool), 1e-30, -1, 0, "alexp")
    assert rehearsal.shares.sum(axis=1) == pytest.approx(1)
    assert rehearsal.shares.min() >= 0.25 / 16 - 1e-12
    assert rehearsal.served.argmax() == 4


@pytest.mark.parametrize(
    ("action", "reward", "cause"), [(0, np.nan, "finite"), (-1, 0, "0 to 4"), (0.5, 0, "0 to 4")]
)
def test_a_refused_update_changes_nothing(action, reward, cause):
    features = np.random.default_rng(0).normal(size=(3, 5, 2))
    learner, twin = (ALExp(features.tolist(), np.random.default_rng(0)) for _ in range(2))
    with pytest.raises(InputError, match=cause):
        learner.update(action, reward)
    learner.update(1, 1.0)
    twin.update(1, 1.0)
    assert learner.weights == pytest.approx(twin.weights)


@pytest.mark.parametrize(
    "features", [np.ones((3, 5)), np.full((3, 5, 1), np.nan), [np.ones((5, 1)), np.ones((5, 2))]]
)
def test_features_of_another_shape_or_with_gaps_are_refused(features):
    with pytest.raises(InputError, match="features must"):
        ALExp(features, np.random.default_rng(0))
