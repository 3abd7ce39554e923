"""Guardrails for live traffic: reasons to stop serving an arm now.

The statistical ones are anytime-valid, and share one budget for false alarms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log
from typing import Self

import numpy as np

from promotion.arrays import Ints, Mask
from promotion.online.bounds import Observations, Tally
from promotion.online.estimators import Draws
from promotion.online.judge import Objections
from promotion.online.ledger import Ledger

# Half goes to harm in a watch that has only a small holdback to go by. The rest is split evenly
# over shadow, canary and watch; harm, recent harm, and both sides of ratio and coverage; and arms.
FALSE_ALARMS = 0.05
SHARES = 2 * 3 * 6
# The search for recent harm starts anew each time the evidence has grown by this factor, which
# happens fewer than this many times in a billion observations.
RESTART_GROWTH, RESTARTS = 1.25, 100
# Fewer failures than this may be accidents.
FEW_ERRORS = 5


@dataclass(frozen=True)
class Health:
    """What is known of a stage without waiting for labels. Arrays have one entry per model."""

    served: Ints
    errors: Ints
    ratio: Tally
    last_request: float | None = None

    @classmethod
    def empty(cls, models: int) -> Self:
        nothing = np.zeros(models, dtype=np.int64)
        return cls(nothing, nothing, Tally.empty(models, 1.0))

    def plus_draws(self, draws: Draws) -> Self:
        """Add independent draws. A returning unit is none: its requests would all agree."""
        chances = draws.chances
        surplus = (np.arange(len(chances))[:, None] == draws.served) - chances
        seen = Observations.of(surplus, -chances, 1 - chances)
        return replace(self, ratio=self.ratio.plus(seen))


def check_guardrails(
    objections: Objections,
    health: Health,
    ledger: Ledger,
    restarts: Sequence[Tally],
    harm: float,
    max_error_rate: float,
    holdback: bool,
) -> None:
    """Add an objection to each arm that breaches one. `restarts` are earlier tallies."""
    level = FALSE_ALARMS / SHARES / len(health.served)
    allowance = max(FEW_ERRORS - 1, max_error_rate * int(health.served.sum()))
    objections.add(health.errors[1:] > allowance, "failed on requests that production answered")
    upper = ledger.tally.interval(FALSE_ALARMS / 2 if holdback else level).upper
    objections.add(upper < harm, "is proven harmful")
    for earlier in restarts:
        # A good start must not cover for a model that turns bad. A bad day is not that, so the
        # loss since then has to exceed the gain until then.
        upper = (ledger.tally - earlier).interval(level / RESTARTS).upper
        objections.add(upper < harm - np.fmax(earlier.mean, 0), "has turned harmful")
    mismatched = excludes_zero(health.ratio, level)
    # Every comparison rests on the baseline's share.
    objections.add(mismatched[1:] | mismatched[0], "shows a sample-ratio mismatch")
    objections.add(
        excludes_zero(ledger.coverage, level), "gets labels at another rate than production"
    )


def excludes_zero(tally: Tally, alpha: float) -> Mask:
    lower, upper = tally.interval(alpha)
    return (lower > 0) | (upper < 0)


@dataclass
class Breaker:
    """Trips soon after a failure rate jumps from `normal` to `broken`, however long all was well.

    This is Page's CUSUM. At the normal rate it runs for e^20 trials, on average, without tripping.
    """

    normal: float
    broken: float
    evidence: float = 0.0

    def trips(self, failures: int, trials: int) -> bool:
        change = failures * log(self.broken / self.normal)
        change += (trials - failures) * log((1 - self.broken) / (1 - self.normal))
        self.evidence = max(0.0, self.evidence + change)
        return self.evidence > 20
