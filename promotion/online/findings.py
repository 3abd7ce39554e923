"""What the evidence says of each arm, in the figures that people are shown."""

from dataclasses import dataclass
from math import isfinite

from promotion.config import is_loss
from promotion.online.gate import Decision, Evidence, Rules, decide


@dataclass(frozen=True)
class Finding:
    """What the evidence says of one candidate. A figure that is unknown is None.

    The two scores are as people quote them: a loss, or else a reward.
    """

    score: float | None
    baseline_score: float | None
    advantage: float | None
    lower: float | None
    upper: float | None
    observations: int
    per_request: float | None
    served: int | None
    verdict: str
    objection: str | None


def findings(
    evidence: Evidence, rules: Rules, reward: str, decision: Decision | None = None
) -> list[Finding]:
    decision, tally = decision or decide(evidence, rules), evidence.tally
    per_request, served = evidence.per_request, evidence.served
    baseline = float("nan") if evidence.baseline is None else evidence.baseline
    sign = -1 if is_loss(reward) else 1
    return [
        Finding(
            score=_finite(sign * (baseline + tally.mean[arm])),
            baseline_score=_finite(sign * baseline),
            advantage=_finite(tally.mean[arm]),
            lower=_finite(decision.bounds.lower[arm]),
            upper=_finite(decision.bounds.upper[arm]),
            observations=int(tally.count[arm]),
            per_request=None if per_request is None else _finite(per_request[arm]),
            served=None if served is None else int(served[arm]),
            verdict=verdict.value,
            objection=evidence.objections[arm],
        )
        for arm, verdict in enumerate(decision.verdicts)
    ]


def _finite(value: float) -> float | None:
    return float(value) if isfinite(value) else None
