"""One search suggestion, against gradient ascent on a Monte Carlo ECI with BoTorch."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.stats import gmean

from benchmarks.row import Row, overall
from promotion.arrays import Floats
from promotion.search.cas import ConstraintActiveSearch
from promotion.search.coverage import Coverage, unit_ball
from promotion.search.surrogate import REFIT_GROWTH
from reproduce.strategies import Searched

DIMENSIONS = 7
SIZES, SEEDS = (30, 100, 300), range(100, 112)
DENSE = 1 << 16


class MonteCarloEci(AcquisitionFunction):
    """ECI on 128 points of the ball, with its hard edges softened so that it has a gradient."""

    def __init__(self, model: SingleTaskGP, threshold: float, radius: float) -> None:
        super().__init__(model)
        self.threshold, self.radius = threshold, radius
        self.ball = radius * torch.tensor(unit_ball(DIMENSIONS, 128))

    def forward(self, centres: torch.Tensor) -> torch.Tensor:
        points = centres + self.ball
        inside = (torch.sigmoid(points / 2e-3) - torch.sigmoid((points - 1) / 2e-3)).prod(-1)
        distances = torch.cdist(points, self.model.train_inputs[0])
        free = torch.sigmoid((distances - self.radius) / 2e-3).prod(-1)
        return (inside * free * satisfactory(self.model, points, self.threshold)).mean(-1)


def satisfactory(model: SingleTaskGP, points: torch.Tensor, threshold: float) -> torch.Tensor:
    posterior = model.posterior(points)
    return torch.special.ndtr((posterior.mean - threshold) / posterior.variance.sqrt())[..., 0]


def peer(points: Floats, scores: Floats, tau: float, radius: float) -> tuple[Floats, SingleTaskGP]:
    model = SingleTaskGP(
        torch.tensor(points),
        torch.tensor(scores)[:, None],
        covar_module=get_covar_module_with_dim_scaled_prior(DIMENSIONS, use_rbf_kernel=False),
    )
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    cube = torch.tensor([[0.0] * DIMENSIONS, [1.0] * DIMENSIONS], dtype=torch.float64)
    with warnings.catch_warnings(action="ignore"):
        best, _ = optimize_acqf(
            MonteCarloEci(model, tau, radius), cube, q=1, num_restarts=10, raw_samples=512
        )
    return best[0].numpy(), model


def landscape(seed: int) -> Callable[[Floats], float]:
    """A noisy hill with ridges, on which some parameters matter far more than others."""
    rng = np.random.default_rng(seed)
    top, steepness = rng.uniform(0.2, 0.8, DIMENSIONS), rng.lognormal(0, 1, DIMENSIONS)
    ridge = rng.normal(0, 2, DIMENSIONS)
    return lambda x: float(
        0.1 * np.sin(ridge @ x) - steepness @ (x - top) ** 2 + rng.normal(0, 0.02)
    )


@dataclass(frozen=True)
class Comparison:
    """Pairs of ours and the peer's."""

    seconds: tuple[float, float]
    eci: Floats
    eci_same_gp: Floats


def comparisons(sizes: Sequence[int], seed: int) -> Iterator[Comparison]:
    """One search, stopped for a comparison after each of these numbers of trials."""
    objective, search = landscape(seed), ConstraintActiveSearch(DIMENSIONS, seed, None)
    points, scores, seconds = np.empty((0, DIMENSIONS)), np.empty(0), []
    for trials in range(max(sizes) + 1):
        radius, start = search.radius, time.perf_counter()
        ours = search.suggest(points, scores, points[:0])
        seconds.append(time.perf_counter() - start)
        if trials in sizes:
            # This window always holds at least one fit of the GP.
            mean = float(np.mean(seconds[int(trials / REFIT_GROWTH) :]))
            yield _compare(Searched(search, points, scores), radius, ours, mean, seed)
        points, scores = np.vstack([points, ours]), np.append(scores, objective(ours))


def _compare(state: Searched, radius: float, ours: Floats, seconds: float, seed: int) -> Comparison:
    search, points, scores = state.search, state.points, state.scores
    torch.manual_seed(seed)
    tau = search.threshold(scores)
    start = time.perf_counter()
    theirs, model = peer(points, scores, tau, radius)
    peer_seconds = time.perf_counter() - start

    @torch.no_grad()
    def probability(where: Floats) -> Floats:
        parts = torch.tensor(where, dtype=torch.float64).split(512)
        return torch.cat([satisfactory(model, part, tau) for part in parts]).numpy()

    # Either side's GP favours its own suggestion, so both judge, by a dense integral.
    our_view = Coverage(search.posterior(points, scores, tau), points, radius)
    their_view = Coverage(probability, points, radius)
    both = [view.increase(np.array([ours, theirs]), DENSE) for view in (our_view, their_view)]
    on_their_gp = their_view.best(points[scores >= tau], np.random.default_rng(seed))
    same = their_view.increase(np.array([on_their_gp, theirs]), DENSE)
    return Comparison((seconds, peer_seconds), np.mean(both, axis=0), same)


def rows() -> Iterator[Row]:
    list(comparisons([20], 0))  # both sides pay for their lazy imports here
    by_size = list(zip(*(comparisons(SIZES, seed) for seed in SEEDS), strict=True))
    times = [
        Row(f"suggestion_seconds, n = {size}", *gmean([run.seconds for run in runs]), target=40)
        for size, runs in zip(SIZES, by_size, strict=True)
    ]
    yield overall("suggestion_seconds", times, target=40)
    yield from times
    for name in ("eci", "eci_same_gp"):
        for size, runs in zip(SIZES, by_size, strict=True):
            # The floor is what the integral can resolve.
            pairs = np.maximum([getattr(run, name) for run in runs], 1 / DENSE**1.5)
            yield Row(f"suggestion_{name}, n = {size}", *gmean(pairs), 1, higher_is_better=True)
