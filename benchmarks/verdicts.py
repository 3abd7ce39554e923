"""Days to a verdict in shadow, under the default gate, on real traffic in its real order."""

from collections.abc import Iterator

import numpy as np
from joblib import Parallel, delayed

from benchmarks.abn import first_proof
from benchmarks.days import ALPHA, DAYS, SEEDS, Period, unseen_days
from benchmarks.proofs import ARMS, DEFAULTS, MODELS, STRONGER_TUNINGS
from benchmarks.row import Row
from harness.sets import present
from promotion.arrays import Floats, sums_by
from promotion.online.estimators import Responses
from promotion.online.gate import Evidence, Rules, decide
from promotion.online.ledger import Batch, Ledger
from promotion.online.rewards import Gaps, LinearError, LogLoss, Truth, usual_range

ROUNDS = 100
# A live round reads the block test once a week.
WEEKLY = tuple(range(DEFAULTS.min_days, DAYS + 1, 7))
PEERS = "A/B/n", "the paired test"


def ours(period: Period) -> tuple[float, int]:
    reward, predictions = LogLoss(), np.stack([1 - period.predictions, period.predictions], axis=1)
    if period.task == "regression":
        gaps = Gaps.of([period.history], period.history.shape[1])
        reward, predictions = (
            LinearError(*usual_range(period.labels), gaps=gaps),
            period.predictions,
        )
    truth = Truth(period.labels, np.arange(len(period.labels)))
    batch = Batch(Responses.of(reward, predictions, truth), period.days, period.days >= 0)
    ledger, rules = Ledger.empty(ARMS, reward, True), Rules(ALPHA, 0, DEFAULTS.min_days, WEEKLY)
    for day in WEEKLY:
        ledger = ledger.plus(batch[np.flatnonzero((period.days + 7) // 7 * 7 == day)], reward)
        evidence = Evidence(ledger.tally, ledger.blocks.first(), (None,) * ARMS)
        if (winner := decide(evidence, rules).winner) is not None:
            return day, winner
    return np.inf, 0


def theirs(period: Period, rng: np.random.Generator) -> Iterator[tuple[Floats, Floats]]:
    """Each peer looks every day, and has no test across days."""
    rewards, days = -period.losses, np.arange(1, DAYS + 1)
    served = rng.integers(MODELS, size=len(period.days)) == np.arange(MODELS)[:, None]

    def running(values: Floats, counted: Floats) -> Floats:
        return np.array([sums_by(period.days, counted * values**n, DAYS) for n in range(3)]).cumsum(
            -1
        )

    split = running(rewards, served)
    yield first_proof(split[:, 1:], split[:, :1], days, ALPHA, STRONGER_TUNINGS)
    yield first_proof(running(rewards[1:] - rewards[0], 1.0), None, days, ALPHA, STRONGER_TUNINGS)


def outcomes(name: str, seed: int) -> list:
    """For each round and side: by N*, the day of a right verdict, and whether a false one came."""
    period, rng, found = unseen_days(name, seed), np.random.default_rng(seed), []
    means = period.losses.mean(axis=1)
    for _ in range(ROUNDS):
        drawn = rng.choice(len(means), MODELS, replace=False)
        drawn = drawn[np.argsort(-means[drawn])][[1, 0, *range(2, MODELS)]]
        contest, start = period.among(drawn), rng.integers(period.days.max() - DAYS + 2)
        real, null = contest.starting(start), contest.levelled().starting(start)
        better = means[drawn[1:]] < means[drawn[0]]
        sides = zip([ours(real), *theirs(real, rng)], [ours(null), *theirs(null, rng)], strict=True)
        found.append(
            [
                np.broadcast_arrays(
                    np.where(better[who], day, np.inf), np.isfinite(false), STRONGER_TUNINGS
                )[:2]
                for (day, who), (false, _) in sides
            ]
        )
    return found


def rows() -> Iterator[Row]:
    for name in present("flights", "bike"):
        found = np.concatenate(Parallel(-1)(delayed(outcomes)(name, seed) for seed in SEEDS))
        days, false = found[:, :, 0], found[:, :, 1].mean(axis=0)
        # A round without a right verdict is charged with all its days.
        spent, proven = days.clip(max=DAYS).mean(axis=0), np.isfinite(days).mean(axis=0)
        for side, peer in enumerate(PEERS, 1):
            best = spent[side].argmin()
            yield Row(f"days_to_verdict, {name}, {peer}", spent[0, 0], spent[side, best])
            right = proven[0, 0], proven[side, best]
            yield Row(f"right_verdicts, {name}, {peer}", *right, higher_is_better=True)
            yield Row(f"false_verdicts, {name}, {peer}", false[0, 0], false[side, best])
