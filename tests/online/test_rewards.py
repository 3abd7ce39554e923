import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from promotion.online import rewards
from promotion.online.auc import auc_upper_bounds
from promotion.online.estimators import Draws, Responses, paired, shared
from promotion.online.ndcg import ndcg
from promotion.online.rewards import Truth

ROWS = 60
CLASSIFYING = [rewards.LogLoss(), rewards.Brier(), rewards.Accuracy()]
REGRESSING = [
    rewards.LinearError(0, 10),
    rewards.LinearError(0, 10, 0.9, 0.1),
    rewards.SquaredError(400),
]
EVERY = [*CLASSIFYING, *REGRESSING, rewards.Ndcg(2)]
seeds = st.integers(0, 10_000)


def draws(served, chances):
    return Draws(served, np.repeat(chances[:, None], len(served), axis=1))


def example(reward, seed, models=4, classes=3):
    rng = np.random.default_rng(seed)
    if reward in CLASSIFYING:
        predictions = rng.dirichlet(np.ones(classes) / 2, (models, ROWS)).transpose(0, 2, 1)
        return predictions, Truth(rng.integers(classes, size=ROWS).astype(float), np.arange(ROWS))
    if reward in REGRESSING:
        return rng.integers(-5, 16, (models, ROWS)) * 1.0, Truth(
            rng.uniform(0, 10, ROWS), np.arange(ROWS)
        )
    scores = rng.integers(3, size=(models, ROWS)) * 1.0
    return scores, Truth(rng.integers(3, size=ROWS) * 1.0, np.arange(0, ROWS, 3))


@given(seeds, st.integers(1, 12), st.booleans())
def test_ndcg_matches_scikit_learn(seed, k, ties):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 15, 6)
    starts = np.cumsum(sizes) - sizes
    relevance = rng.choice(4, sizes.sum(), p=[0.7, 0.1, 0.1, 0.1]) * 1.0
    scores = rng.integers(3, size=sizes.sum()) * 1.0 if ties else rng.normal(size=sizes.sum())
    expected = [
        metrics.ndcg_score([2**grades - 1], [ranking], k=k)
        for grades, ranking in zip(
            np.split(relevance, starts[1:]), np.split(scores, starts[1:]), strict=True
        )
    ]
    assert ndcg(scores[None], relevance, starts, k)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reward", "oracle"),
    [
        (EVERY[0], lambda y, p: -metrics.log_loss(y, p.T)),
        (EVERY[1], lambda y, p: -metrics.brier_score_loss(y, p.T, scale_by_half=True)),
        (EVERY[2], lambda y, p: metrics.accuracy_score(y, p.argmax(axis=0))),
        (EVERY[3], lambda y, p: -metrics.mean_absolute_error(y, p)),
        (EVERY[4], lambda y, p: -metrics.mean_pinball_loss(y, p, alpha=0.9)),
        (EVERY[5], lambda y, p: -metrics.mean_squared_error(y, p)),
    ],
)
def test_row_rewards_average_to_scikit_learns_metric(reward, oracle):
    predictions, truth = example(reward, 0)
    assert reward.earned(predictions, truth)[1].mean() == pytest.approx(
        oracle(truth.labels, predictions[1])
    )


@given(st.sampled_from(EVERY), seeds)
def test_ranges_stated_before_the_label_hold(reward, seed):
    predictions, truth = example(reward, seed)
    seen, responses = (
        paired(Responses.of(reward, predictions, truth)),
        Responses.of(reward, predictions, truth),
    )
    assert ((seen.low - 1e-9 <= seen.values) & (seen.values <= seen.high + 1e-9)).all()
    assert (responses.least - 1e-9 <= responses.rewards).all()
    assert (responses.rewards <= responses.most + 1e-9).all()


@given(st.sampled_from(EVERY), seeds, st.floats(-2, 2))
def test_shared_evidence_is_unbiased_and_within_its_range(reward, seed, centre):
    predictions, truth = example(reward, seed)
    responses = Responses.of(reward, predictions, truth)
    chances = np.random.default_rng(seed).dirichlet(np.ones(4) * 3)
    expectation = 0
    for model, chance in enumerate(chances):
        seen = shared(responses, draws(np.full(len(truth.starts), model), chances), centre)
        assert ((seen.low - 1e-6 <= seen.values) & (seen.values <= seen.high + 1e-6)).all()
        assert not seen.values[responses.answers[1:] == responses.answers[0]].any()
        expectation += chance * seen.values
    assert np.allclose(expectation, paired(Responses.of(reward, predictions, truth)).values)


def test_shared_evidence_reads_only_the_served_reward():
    predictions, truth = example(CLASSIFYING[2], 0)
    responses = Responses.of(CLASSIFYING[2], predictions, truth)
    served, chances = np.arange(ROWS) % 4, np.full(4, 0.25)
    expected = shared(responses, draws(served, chances), 0.3).values
    responses.rewards[np.arange(4)[:, None] != served] = np.nan
    assert np.array_equal(shared(responses, draws(served, chances), 0.3).values, expected)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_auc_bound_agrees_with_a_bootstrap(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=500)
    logits = rng.normal(size=(2, classes, 500)) + np.multiply.outer(
        [1, 0.5], np.eye(classes)[:, labels]
    )
    predictions = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)

    def gap(rows):
        scores = (
            predictions[:, 1, rows] if classes == 2 else predictions[:, :, rows].transpose(0, 2, 1)
        )
        old, new = (metrics.roc_auc_score(labels[rows], s, multi_class="ovr") for s in scores)
        return new - old

    spread = np.std([gap(rng.integers(500, size=500)) for _ in range(200)])
    assert auc_upper_bounds(predictions, labels, 0.5)[0] == pytest.approx(gap(np.arange(500)))
    width = auc_upper_bounds(predictions, labels, 0.1587)[0] - gap(np.arange(500))
    assert width == pytest.approx(spread, rel=0.15)
