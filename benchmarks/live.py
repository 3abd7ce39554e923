"""Live rounds on a simulated clock: false promotions, false alarms, and Cookie Cats."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.row import Row
from harness.sets import find
from harness.simulation import HEALTHY, LUCKY, NULL, Scenario, outcomes

ROUNDS = 600
PLAYERS_A_DAY, DAYS = 6000, 14


class CookieCats:
    """gate_30 is production and gate_40 the challenger. Each real player is used at most once."""

    def __init__(self, path: Path) -> None:
        players = pd.read_csv(path).groupby("version")["retention_7"]
        self.groups = [players.get_group(name).to_numpy() for name in ("gate_30", "gate_40")]

    def day(self, rng: np.random.Generator, number: int, arms: int) -> pd.DataFrame | None:
        if number == 0:
            self.unused = [rng.permutation(group) for group in self.groups]
        if min(map(len, self.unused)) < PLAYERS_A_DAY:
            return None
        return pd.DataFrame({"m0": 0.3, "m1": 0.4}, index=range(PLAYERS_A_DAY))

    def respond(self, rng: object, frame: object, answers: object, served: np.ndarray) -> tuple:
        retained = np.zeros(len(served), dtype=bool)
        for arm, players in enumerate(self.unused):
            count = (served == arm).sum()
            retained[served == arm], self.unused[arm] = players[:count], players[count:]
        return 1.0, np.where(retained, 7.0, np.nan)


def rows() -> Iterator[Row]:
    for name, scenario in NULL.items():
        promoted, alarmed = outcomes(scenario, ROUNDS, seed=2)
        yield Row(f"live_false_promotions, {name}", promoted, 0.05, target=1)
        yield Row(f"live_false_alarms, {name}", alarmed, 0.05, target=1)
    for name, scenario in LUCKY.items():
        yield Row(f"live_false_promotions, {name}", outcomes(scenario, ROUNDS, 2)[0], 0.05, 1)
    for name, scenario in HEALTHY.items():
        yield Row(
            f"live_false_alarms, healthy on {name}", outcomes(scenario, ROUNDS, 2)[1], 0.05, 1
        )
    if path := find("cookie_cats/cookie_cats.csv"):
        cats = CookieCats(path)
        online = {
            "reward": "feedback",
            "stages": ["canary"],
            "label_window": "8d",
            "max_days": DAYS,
        }
        scenario = Scenario(cats.day, cats.respond, online | {"max_silence": "30d"}, arms=1)
        yield Row("cookie_cats_promotions", outcomes(scenario, 20, seed=2)[0], 0.05, target=1)
