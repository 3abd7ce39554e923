"""From a ledger to the gate's evidence, with the safeguards. File and live traffic share this."""

from collections.abc import Sequence

import numpy as np

from promotion.arrays import Floats, Mask
from promotion.online.auc import auc_upper_bounds
from promotion.online.gate import Evidence, Rules, Snapshot
from promotion.online.ledger import Ledger
from promotion.online.missing import Missing
from promotion.online.rewards import Brier, LogLoss, Reward

# Requests on which AUC is compared, where there are more.
AUC_SAMPLE = 100_000


class Objections:
    """Why each arm must not win, even if proven better, worded to follow "Version 9 …"."""

    def __init__(self, arms: int, rules: Rules) -> None:
        self.reasons: tuple[str | None, ...] = (None,) * arms
        self.rules, self.level = rules, rules.alpha / arms

    @property
    def allowed(self) -> Mask:
        return np.array([reason is None for reason in self.reasons])

    def add(self, arms: Mask, reason: str) -> None:
        pairs = zip(self.reasons, arms, strict=True)
        self.reasons = tuple(first or (reason if hit else None) for first, hit in pairs)

    def safeguard(
        self, ledger: Ledger, reward: Reward, segments: Sequence[str], sample: Sequence[Floats] = ()
    ) -> None:
        """Object to arms that are proven worse in AUC, per request, or in a segment.

        AUC is compared on `sample`: every model's predictions, the labels, and any weights.
        """
        harm = self.rules.harm
        if sample and needs_auc(reward):
            upper = auc_upper_bounds(sample[0], sample[1], self.level, *sample[2:])
            self.add(upper < harm - np.array(self.rules.auc_slack), "is proven worse in AUC")
        self.add(ledger.per_request.upper(self.level) < harm, "is proven worse per request")
        for name, tally in zip(segments, ledger.segments, strict=False):
            upper = tally.interval(self.level / len(segments)).upper
            self.add(upper < harm, f"is proven worse where {name}")


def evidence_of(
    ledger: Ledger, objections: Objections, missing: Missing, trace: Sequence[Snapshot]
) -> Evidence:
    """What the gate decides on, given what a stage has seen and the labels that it lacks."""
    total, weight = ledger.baseline
    return Evidence(
        ledger.tally,
        ledger.blocks.first(),
        objections.reasons,
        inferred=tuple(blocks.first() for blocks in ledger.inferred),
        doubts=missing.doubts(ledger.tally, objections.level, objections.rules.margin),
        per_request=ledger.per_request.mean,
        trace=tuple(trace),
        segments=ledger.segments,
        baseline=total / weight if weight else None,
    )


def needs_auc(reward: Reward) -> bool:
    """Whether the reward can prefer a well calibrated model to a far more discerning one."""
    return isinstance(reward, LogLoss | Brier)
