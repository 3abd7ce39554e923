"""A canary rehearsal with 64 candidates on MQ2008: ALExp against Algorithm 2."""

from collections.abc import Iterator

import numpy as np

from harness.sets import find
from promotion.online.canary import REHEARSAL_EXPOSURE, rehearse
from promotion.online.estimators import Responses
from promotion.online.ledger import Batch
from reproduce import jobs, ranking

ARMS, SEEDS, BATCH, BATCHES = 64, 12, 1000, 150
POLICIES = ("elimination", "alexp")


def wide_round(policy: str, seed: int) -> tuple[float, float]:
    """Requests to a correct proof, and the challengers' regret per request that they served.

    The test queries are the population. Of a search's best 65 trials, the median is production.
    """
    run = jobs.remembered(ranking.defaults, ("mq2008", seed, None))
    truth = ranking.problem("mq2008", False).truth
    predictions = run["all"][np.argsort(-run["scores"])[: ARMS + 1]]
    order = np.argsort(ranking.TOP_1.earned(predictions, truth).mean(axis=1))
    population = Responses.of(ranking.TOP_1, predictions[np.roll(order, -(ARMS // 2))], truth)
    means = population.rewards.mean(axis=1)[1:] - population.rewards[0].mean()
    rng = np.random.default_rng(seed)
    batches = (
        Batch(
            population[rng.integers(len(population), size=BATCH)],
            np.zeros(BATCH, int),
            np.ones(BATCH, bool),
        )
        for _ in range(BATCHES)
    )
    rehearsal = rehearse(
        batches, ranking.TOP_1, np.ones(ARMS, dtype=bool), 0.05 / ARMS, 0.0, seed, policy
    )
    proofs = (
        n for n, point in enumerate(rehearsal.trace, 1) if ((point.lower > 0) & (means > 0)).any()
    )
    regret = rehearsal.shares[:, 1:] @ (means.max() - means) / REHEARSAL_EXPOSURE
    return BATCH * next(proofs, np.inf), float(regret.mean())


def report() -> Iterator[str]:
    if find("mq2008/train.txt"):
        rows = [["Policy", "Median requests to a proof", "Proven", "Regret in NDCG@1"]]
        for policy in POLICIES:
            requests, regret = np.array(
                jobs.run(wide_round, [(policy, seed) for seed in range(SEEDS)])
            ).T
            proven = f"{np.isfinite(requests).sum()} of {SEEDS}"
            rows.append([policy, f"{np.median(requests):,.0f}", proven, jobs.with_error(regret, 4)])
        yield jobs.table(f"{ARMS} candidates, {BATCH * BATCHES:,} requests", rows)
