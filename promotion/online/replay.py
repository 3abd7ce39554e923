"""The online stages on recorded traffic: from every model's predictions to the gate's evidence."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from promotion.arrays import Floats, Ints
from promotion.online.blocks import Kind
from promotion.online.canary import rehearse
from promotion.online.elimination import active_set, among
from promotion.online.estimators import Responses, paired
from promotion.online.gate import Evidence, Rules, Snapshot
from promotion.online.judge import AUC_SAMPLE, Objections, evidence_of, needs_auc
from promotion.online.ledger import Batch, Ledger
from promotion.online.missing import Missing
from promotion.online.rewards import Reward, Truth

# About how many times the bounds are recorded for review, and a rehearsal shares traffic out.
SNAPSHOTS, DRAWS = 24, 200
SMALLEST_DRAW = 20


@dataclass(frozen=True)
class Scored:
    """A part of the traffic, in whole units, with every model's predictions. See `Batch`."""

    predictions: Floats
    truth: Truth
    blocks: Ints
    units: Ints | None = None
    segments: Ints | None = None
    inferred: Ints | None = None
    weights: Floats | None = None


@dataclass(frozen=True)
class Recording:
    """Traffic in time order, to be read once. `observations` counts its units, or its requests.

    `kind` says what its blocks are, and `inferred` what else to keep totals by. `missing` sums up
    the requests that have no label, if there are any.
    """

    parts: Iterable[Scored]
    arms: int
    observations: int
    segment_names: Sequence[str] = ()
    kind: Kind = "days"
    inferred: Mapping[str, Kind] = field(default_factory=dict)
    missing: Missing | None = None
    snapshots: int = SNAPSHOTS


def replay(
    recording: Recording,
    reward: Reward,
    rules: Rules,
    stages: Collection[str],
    seed: int,
    policy: str = "elimination",
) -> Evidence:
    """Run `stages`, which are "shadow", "canary" or both.

    Alone, either stage gets all the traffic and supplies the proof. Together, the survivors of
    shadow on the earlier half go on to a rehearsal on the later half, which can only rule them
    out. Shadow keeps scoring meanwhile, so the gate judges on every row.
    """
    shadow, level = _Shadow(recording, reward, rules), rules.alpha / recording.arms
    batches, rehearsal = shadow.read(), None
    entrants, threshold = np.ones(recording.arms, dtype=bool), rules.margin
    if "canary" in stages:
        if "shadow" in stages:
            while shadow.ledger.closed < recording.observations // 2:
                next(batches)
            bounds = among(shadow.ledger.tally.interval(level), shadow.objections().allowed)
            entrants, threshold = active_set(bounds, rules.margin), rules.harm
        size = max(SMALLEST_DRAW, ceil((recording.observations - shadow.ledger.closed) / DRAWS))
        draws = (draw for batch in batches for draw in replace(batch, segments=None).parts(size))
        rehearsal = rehearse(
            draws, reward, entrants, level, threshold, seed, policy, recording.inferred
        )
    deque(batches, maxlen=0)  # whatever the rehearsal has left unread

    objections = shadow.objections()
    proof = shadow if "shadow" in stages or not rehearsal else rehearsal
    if rehearsal and "shadow" in stages:
        objections.add(~entrants, "was eliminated in shadow before the canary rehearsal")
        objections.add(~rehearsal.active, "was eliminated in the canary rehearsal")
    evidence = evidence_of(proof.ledger, objections, shadow.missing or Missing(), proof.trace)
    return replace(
        evidence,
        blocks=replace(evidence.blocks, kind=recording.kind),
        per_request=shadow.ledger.per_request.mean,
        served=rehearsal.served if rehearsal else None,
        segment_names=tuple(recording.segment_names),
        segments=shadow.ledger.segments,
        shares=rehearsal.shares if rehearsal else None,
    )


class _Shadow:
    """Scores every model on each batch as it goes by."""

    def __init__(self, recording: Recording, reward: Reward, rules: Rules) -> None:
        self._recording, self._reward, self._rules = recording, reward, rules
        self.ledger = Ledger.empty(recording.arms, reward, paired=True).inferring(
            recording.inferred
        )
        self.missing = recording.missing
        self.trace: list[Snapshot] = []
        self._broken = np.zeros(recording.arms, dtype=bool)
        self._sample: list[list[Floats]] = []

    def read(self) -> Iterator[Batch]:
        recording = self._recording
        for part in recording.parts:
            self._broken |= [not np.isfinite(model).all() for model in part.predictions[1:]]
            if needs_auc(self._reward):
                every = ceil(recording.observations / AUC_SAMPLE)
                arrays = part.predictions, part.truth.labels, part.weights
                self._sample.append([a[..., ::every].copy() for a in arrays if a is not None])
            responses = Responses.of(self._reward, part.predictions, part.truth)
            labelled = np.ones(len(responses), dtype=bool)
            if self.missing:
                days = part.blocks * (recording.kind != "slices")
                gains = paired(responses).values
                self.missing = self.missing.plus(
                    self._reward, part.predictions, part.truth, gains, labelled, days
                )
            rest = part.segments, part.inferred, part.weights
            whole = Batch(responses, part.blocks, labelled, part.units, None, *rest)
            for batch in whole.parts(ceil(recording.observations / recording.snapshots)):
                self.ledger = self.ledger.plus(batch, self._reward)
                self.trace.append(
                    Snapshot.of(self.ledger.tally, self._rules.alpha / recording.arms)
                )
                yield batch

    def objections(self) -> Objections:
        objections = Objections(self._recording.arms, self._rules)
        objections.add(self._broken, "gave predictions that are not finite")
        sample = [np.concatenate(arrays, axis=-1) for arrays in zip(*self._sample, strict=True)]
        objections.safeguard(self.ledger, self._reward, self._recording.segment_names, sample)
        return objections
