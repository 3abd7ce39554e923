import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel
from linear_operator.utils.errors import NotPSDError
from scipy.stats import norm

from promotion.search import fitting
from promotion.search.cas import ConstraintActiveSearch
from promotion.search.coverage import Coverage, sobol
from promotion.search.kernel import Kernel
from promotion.search.surrogate import Posterior, Surrogate


def hill(points):
    return np.exp(-np.square(points - 0.4).sum(axis=-1) / 0.15)


def search(objective, dimensions, trials, threshold=None, seed=0):
    cas = ConstraintActiveSearch(dimensions, seed, threshold)
    points, scores = np.empty((0, dimensions)), np.empty(0)
    for _ in range(trials):
        point = cas.suggest(points, scores, points[:0])
        points, scores = np.vstack([points, point]), np.append(scores, objective(point))
    return points, scores


@pytest.fixture(scope="module")
def coverage():
    points = sobol(2, 12, 3)
    return Coverage(Surrogate(2).posterior(points, hill(points), 0.5), points, 0.15)


def dense_integral(coverage, centres):
    axis = (np.arange(500) + 0.5) / 500
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    free = np.linalg.norm(grid[:, None] - coverage.covered, axis=-1).min(axis=1) >= coverage.radius
    grid, weights = grid[free], coverage.probability(grid[free]) / 500**2
    near = (np.linalg.norm(grid - centre, axis=1) < coverage.radius for centre in centres)
    return np.array([weights[inside].sum() for inside in near]) / (np.pi * coverage.radius**2)


def test_the_posterior_is_botorchs():
    points, probes = sobol(3, 30), sobol(3, 50, 1)
    scores, kernel = hill(points), Kernel(np.array([0.3, 0.5, 0.9]), mean=0.2, noise=0.01)
    targets = (scores - scores.mean()) / scores.std()
    model = SingleTaskGP(
        torch.tensor(points),
        torch.tensor(targets)[:, None],
        covar_module=MaternKernel(nu=2.5, ard_num_dims=3),
        outcome_transform=None,
    )
    model.covar_module.lengthscale = torch.tensor(kernel.lengthscales)
    model.mean_module.constant, model.likelihood.noise = kernel.mean, kernel.noise
    with torch.no_grad():
        theirs = model.posterior(torch.tensor(probes))
        expected = norm.sf(
            (0.3 - scores.mean()) / scores.std(), theirs.mean, theirs.variance.sqrt()
        )
    assert Posterior(kernel, points, scores, 0.3)(probes) == pytest.approx(expected[:, 0], abs=1e-3)


def test_eci_matches_a_dense_numerical_integral(coverage):
    centres = np.vstack([sobol(2, 30, 5), [[0, 0], [1, 0.5]]])
    expected = dense_integral(coverage, centres)
    assert expected.max() > 0.1
    assert coverage.increase(centres, 1 << 14) == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_the_suggestion_is_near_the_maximum_of_that_integral(coverage):
    best = coverage.best(coverage.covered[:2], np.random.default_rng(0))
    assert (
        dense_integral(coverage, [best])[0] > 0.97 * dense_integral(coverage, sobol(2, 1024)).max()
    )


def test_the_fit_learns_which_parameter_matters():
    points = sobol(2, 40)
    learned = Surrogate(2).posterior(points, np.sin(8 * points[:, 0]), 0).kernel
    assert learned.lengthscales[1] > 5 * learned.lengthscales[0]


@pytest.mark.slow
def test_finds_far_more_satisfactory_trials_than_sobol():
    points, scores = search(hill, 4, 50, threshold=0.4)
    assert np.array_equal(points[:8], sobol(4, 8))
    assert (scores >= 0.4).sum() > 3 * (hill(sobol(4, 50)) >= 0.4).sum()


def test_pending_trials_are_not_suggested_again():
    points, scores = search(hill, 3, 10)
    cas = ConstraintActiveSearch(3, 0, None)
    first = cas.suggest(points, scores, points[:0])
    assert np.linalg.norm(cas.suggest(points, scores, first[None]) - first) > 0.1


@pytest.mark.parametrize(
    ("objective", "threshold"),
    [
        (lambda point: 1.0, None),
        (lambda point: np.nan, None),
        (lambda point: hill(point) if point[0] < 0.5 else np.nan, None),
        (lambda point: hill(point) if point[0] < 0.8 else -1e30, None),
        (hill, 1e9),
    ],
    ids=["flat", "always fails", "half fails", "outliers", "unreachable threshold"],
)
@pytest.mark.parametrize("dimensions", [1, 3])
def test_an_awkward_objective_does_not_end_the_search(objective, threshold, dimensions):
    points, _ = search(objective, dimensions, 20, threshold)
    assert ((points >= 0) & (points <= 1)).all()
    assert len(np.unique(points.round(4), axis=0)) == 20


def test_a_failed_gp_fit_is_logged_and_the_search_goes_on(monkeypatch, caplog):
    def fail(*_, **__):
        raise NotPSDError("matrix not positive definite")

    monkeypatch.setattr(fitting, "fit_gpytorch_mll_scipy", fail)
    assert search(hill, 2, 15)[1].max() > 0.8
    assert "The GP fit failed" in caplog.text


def test_the_threshold_follows_the_top_fifth_but_admits_enough_candidates():
    cas, scores = ConstraintActiveSearch(2, 0, None), np.append(np.arange(20.0), np.nan)
    assert (cas.threshold(scores), cas.threshold(scores, at_least=8)) == (16, 12)


@pytest.mark.slow
def test_a_further_constraint_steers_trials_to_where_both_hold():
    def share_on_the_left(constrained):
        cas, points = ConstraintActiveSearch(3, 0, 0.3), np.empty((0, 3))
        for _ in range(30):
            slacks = [0.3 - points[:, 0]] * constrained
            points = np.vstack([points, cas.suggest(points, hill(points), points[:0], slacks)])
        return ((points[:, 0] <= 0.3) & (hill(points) >= 0.3)).mean()

    assert share_on_the_left(True) > 1.5 * share_on_the_left(False)
