"""How often the simulated rounds of the test suite promote, against what is promised."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from joblib import Parallel, delayed

from benchmarks.row import Row
from harness import sequences, simulation
from harness.scenarios import ALPHA, NULL, REGRESSION, WINNER, Scenario, lingering
from promotion.lifecycle.phases import Action

ROUNDS, FEWER, SEED = 2000, 1000, 100


def null(name: str) -> Row:
    scenario = NULL[name]
    return Row(f"false_promotions, {name}", scenario.promoted(ROUNDS, SEED), scenario.limit, 1)


def short(days: int, rho: float) -> Row:
    """Too few days to show how long luck lasts, so nothing is promised."""
    share = Scenario(lingering(rho, days), REGRESSION).promoted(ROUNDS, SEED)
    return Row(f"false_promotions, lingering luck, {rho:g}, {days} days", share, ALPHA)


def winner(name: str) -> Row:
    share = WINNER[name].winners(ROUNDS, SEED).count("p1") / ROUNDS
    return Row(f"promoted, {name}", share, WINNER[name].limit, 1, higher_is_better=True)


def nightly(rho: float) -> Row:
    share = sequences.promoted_some_night(rho, sequences.nightly_alphas(), FEWER, SEED)
    return Row(f"false_promotions, 90 nights at {rho:g}", share, ALPHA * sequences.WINDOWS, 1)


def margins() -> Row:
    lost = sequences.lost_under_a_margin(ROUNDS, SEED)
    return Row("lost_under_a_negative_margin", lost, -sequences.MARGIN, 1)


def watch(clicks: float) -> Row:
    share = sequences.rolled_back(clicks, ROUNDS, SEED)
    if clicks == 1:
        return Row("rolled_back, as many clicks", share, ALPHA, 1)
    return Row("rolled_back, a fifth fewer clicks", share, 0.8, 1, higher_is_better=True)


def silence() -> Row:
    """A better model is promoted, and then its traffic stops."""
    day = simulation.until(simulation.requests(200, errors=lambda day: [3, 0.3]), 3)
    online = {"stages": ["shadow"], "max_days": 8}
    with simulation.Simulation(
        simulation.Scenario(day, simulation.labels, online, arms=1), SEED
    ) as live:
        ends = [live.round(number, watch=True)[-1].action for number in range(FEWER)]
    note = f"{np.mean([end is not Action.KEEP for end in ends]):.0%} reached the watch"
    return Row("rolled_back, silence", ends.count(Action.ROLL_BACK) / FEWER, ALPHA, 1, note=note)


def rows() -> Iterator[Row]:
    jobs: list[Callable[[], Row]] = [
        *(partial(null, name) for name in NULL),
        *(partial(short, days, rho) for days in (7, 14) for rho in (0.0, 0.3, 0.5)),
        *(partial(nightly, rho) for rho in (0.0, 0.3)),
        margins,
        *(partial(winner, name) for name in WINNER),
        *(partial(watch, clicks) for clicks in (0.8, 1.0)),
        silence,
    ]
    yield from Parallel(-1)(delayed(job)() for job in jobs)
