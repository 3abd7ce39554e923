"""The ALExp talk's experiment: which pair or triple of Legendre polynomials is the reward?"""

import time
from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np
from matplotlib.figure import Figure

from promotion.arrays import Floats
from promotion.online.alexp import Agents, ALExp, ExploreThenCommit, Schedules
from reproduce import jobs

STEPS, NOISE, SEEDS = 100, 0.01, range(20)
LONGER = (100, 300, 1000)
POLYNOMIALS = np.polynomial.legendre.legvander(np.linspace(-1, 1, 2000), 10)
METHODS = ("ALExp", "UCB, true map", "UCB, all features", "Explore then commit")
# Each method gets its best of these at M = 55. A few seeds in a hundred decide the mean, so tuning
# takes more of them than reporting does.
TUNING_SEEDS = range(1000, 1100)
GRIDS = {
    "ALExp": [(0.03, eta, 0.01, o) for eta in (1.5, 3.0, 10.0) for o in (2.0, 5.0)],
    "UCB, true map": [(o,) for o in (0.3, 0.5, 1.0, 2.0, 4.0)],
    "UCB, all features": [(o,) for o in (0.3, 0.5, 1.0, 2.0, 4.0)],
    "Explore then commit": [(n, p) for n in (10, 15, 20, 30) for p in (0.0005, 0.005)],
}


class Ucb(Agents):
    def pull(self) -> int:
        return int(self.choices()[0])


@cache
def maps(size: int) -> Floats:
    return np.array([POLYNOMIALS[:, list(degrees)] for degrees in combinations(range(11), size)])


def longer(method: str, seed: int, *settings: float) -> Floats:
    return bandit(method, 2, seed, *settings, steps=LONGER[-1])[0][np.array(LONGER) - 1]


def bandit(
    method: str, size: int, seed: int, *settings: float, steps: int = STEPS
) -> tuple[Floats, Floats, float]:
    """Cumulative regret, the true map's weight, and CPU seconds."""
    rng, features = np.random.default_rng(seed), maps(size)
    true, theta = rng.integers(len(features)), rng.normal(size=size)
    rewards = features[true] @ theta / np.linalg.norm(theta)
    if method == "ALExp":
        learner = ALExp(features, rng, Schedules(*settings[:3]), settings[3])
    elif method == "Explore then commit":
        learner = ExploreThenCommit(features, rng, *settings)
    else:
        together = np.hstack(features) / np.sqrt(len(features))
        learner = Ucb((features[true] if method == "UCB, true map" else together)[None], *settings)
    regrets, weights, start = [], [], time.process_time()
    for _ in range(steps):
        action = learner.pull()
        learner.update(action, rewards[action] + rng.normal(0, NOISE))
        regrets.append(rewards.max() - rewards[action])
        weights.append(learner.weights[true] if method == "ALExp" else np.nan)
    return np.cumsum(regrets), np.array(weights), time.process_time() - start


def tune() -> dict[str, tuple[float, ...]]:
    def regret(method: str, settings: tuple[float, ...]) -> float:
        runs = jobs.run(bandit, [(method, 2, seed, *settings) for seed in TUNING_SEEDS])
        return float(np.mean([run[0][-1] for run in runs]))

    return {method: min(grid, key=lambda s: regret(method, s)) for method, grid in GRIDS.items()}


def report() -> Iterator[str]:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    steps = np.arange(1, STEPS + 1)
    tuned = tune()
    *panels, last = figure.subplots(1, 3)
    rows = [["Regret", "M", "At T = 25", "At T = 50", "At T = 100", "CPU seconds"]]
    for size, axes in zip((2, 3), panels, strict=True):
        for method in METHODS:
            runs = jobs.run(bandit, [(method, size, seed, *tuned[method]) for seed in SEEDS])
            regrets, weights, seconds = map(np.array, zip(*runs, strict=True))
            mean, error = regrets.mean(axis=0), regrets.std(axis=0, ddof=1) / np.sqrt(len(runs))
            axes.plot(steps, mean, label=method)
            axes.fill_between(steps, mean - error, mean + error, alpha=0.2)
            cells = (jobs.with_error(regrets[:, step - 1], 1) for step in (25, 50, 100))
            rows.append([method, str(len(maps(size))), *cells, f"{seconds.mean():.2f}"])
            if method == "ALExp":
                last.plot(steps, weights.mean(axis=0), label=f"M = {len(maps(size))}")
        axes.set(title=f"M = {len(maps(size))}", xlabel="Step", ylabel="Cumulative regret")
    last.set(title="Weight of the true map", xlabel="Step")
    panels[0].legend()
    last.legend()
    figure.savefig(jobs.FOLDER / "alexp.png", dpi=90)
    yield jobs.table("ALExp", rows) + f"\nSettings, tuned on other seeds: {tuned}\n"
    rows = [["Regret per step, M = 55", *(f"At T = {step}" for step in LONGER)]]
    for method in METHODS:
        regrets = np.array(jobs.run(longer, [(method, seed, *tuned[method]) for seed in SEEDS]))
        rows.append([method, *(jobs.with_error(column, 3) for column in (regrets / LONGER).T)])
    yield jobs.table("ALExp, for longer", rows)
