"""The gate's evidence from recorded traffic. File rounds and `compare` both come this way."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints
from promotion.config import Config
from promotion.data.dataset import Evaluation
from promotion.data.overlap import hashes
from promotion.data.rows import Rows, read_unlabelled
from promotion.data.traffic import ahead
from promotion.errors import InputError
from promotion.models.tasks import online_reward
from promotion.online.gate import Evidence, Rules
from promotion.online.missing import Missing
from promotion.online.replay import SNAPSHOTS, Recording, Scored, replay
from promotion.online.rewards import Gaps, Reward, Truth

# Is shown each part of the traffic, with every model's predictions.
Observer = Callable[[Rows, Floats], object]


class Unjudged:
    """Documents without a label, in queries that have some.

    They are left out of the evidence. That flatters a ranker which puts them on top, as when only
    clicked documents have a label. So it must stay ahead when they count as irrelevant. Add all
    such documents first, and then the labelled queries.
    """

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._documents: list[tuple[Ints, Floats]] = []
        self._gains: list[Floats] = []

    def add_documents(self, queries: Ints, predictions: Floats) -> None:
        """Note documents by the hash of their query."""
        if len(queries):
            self._documents.append((queries, predictions))

    def add_queries(self, queries: Ints, predictions: Floats, truth: Truth) -> None:
        if not self._documents:
            return
        numbers, distinct = pd.factorize(queries)
        each = [(pd.Index(distinct).get_indexer(pd.Index(own)), p) for own, p in self._documents]
        numbers = np.concatenate([numbers, *(n[n >= 0] for n, _ in each)])
        scores = np.hstack([predictions, *(p[:, n >= 0] for n, p in each)])
        labels = np.pad(truth.labels, (0, len(numbers) - len(truth.labels)))
        order = np.argsort(numbers, kind="stable")
        starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
        earned = self._reward.earned(scores[:, order], Truth(labels[order], starts))
        self._gains.append(earned[1:] - earned[0])

    def doubts(self, margin: float) -> tuple[str | None, ...]:
        """A doubt about each arm that is not two standard errors above `margin`."""
        if not self._gains:
            return ()
        gains, count = np.hstack(self._gains), sum(len(own) for own, _ in self._documents)
        means, errors = gains.mean(axis=1), gains.std(axis=1) / np.sqrt(gains.shape[1])
        doubt = "{:,} documents have no label, and if they are irrelevant the advantage is {:.3g}"
        return tuple(
            None if mean - 2 * error > margin else doubt.format(count, mean)
            for mean, error in zip(means, errors, strict=True)
        )


@dataclass(frozen=True)
class Contest:
    """Candidates against a baseline, on recorded traffic.

    `predict` gives every model's predictions for some rows, the baseline's first.
    `history` has such predictions for `vetted` earlier requests or units. `suspicion` is a
    sentence about a baseline that may be misread.
    """

    config: Config
    evaluation: Evaluation
    predict: Callable[[Rows], Floats]
    history: Sequence[Floats] = ()
    vetted: int = 0
    suspicion: str | None = None

    def evidence(
        self,
        rules: Rules,
        stages: Collection[str],
        progress: Callable[[int, int], object] = lambda done, total: None,
        snapshots: int = SNAPSHOTS,
        observe: Observer = lambda rows, predictions: None,
    ) -> Evidence:
        config, evaluation, traffic = self.config, self.evaluation, self.evaluation.traffic
        progress(0, len(traffic))
        first = self.predict(evaluation.sample)
        reward = online_reward(config, evaluation.label_range, evaluation.all_classes)
        if reward.needs_gaps:
            reward = reward.knowing(Gaps.of([*self.history, first], self.vetted))
        unjudged = Unjudged(reward)
        recording = Recording(
            ahead(self._parts(first, unjudged, progress, observe)),
            len(first) - 1,
            traffic.observations,
            evaluation.segments.names,
            traffic.kind,
            traffic.inferred,
            self._missing(reward, unjudged) if traffic.unlabelled else None,
            snapshots,
        )
        found = replay(recording, reward, rules, stages, config.search.seed, config.online.policy)
        return found.doubting(unjudged.doubts(rules.margin), [self.suspicion] * recording.arms)

    def _parts(
        self,
        first: Floats,
        unjudged: Unjudged,
        progress: Callable[[int, int], object],
        observe: Observer,
    ) -> Iterator[Scored]:
        evaluation, traffic = self.evaluation, self.evaluation.traffic
        for number, part in enumerate(traffic):
            rows = part.rows
            predictions, truth = self.predict(rows) if number else first, evaluation.truth(rows)
            observe(rows, predictions)
            if rows.queries is not None:
                unjudged.add_queries(hashes(rows.queries), predictions, truth)
            yield Scored(
                predictions,
                truth,
                part.blocks,
                evaluation.units(rows),
                evaluation.segments_of(rows),
                part.inferred,
                traffic.weights(rows),
            )
            progress(number + 1, len(traffic))

    def _missing(self, reward: Reward, unjudged: Unjudged) -> Missing:
        traffic, missing = self.evaluation.traffic, Missing()
        for table in traffic.unlabelled:
            try:
                rows = read_unlabelled(table, self.config, self.evaluation.sample)
                predictions = self.predict(rows)
            except InputError as error:
                missing = missing.without_scores(len(table.cells), str(error).partition("; ")[0])
                continue
            if rows.queries is not None:
                known = traffic.has_query(queries := hashes(rows.queries))
                unjudged.add_documents(queries[known], predictions[:, known])
                rows, predictions = rows[~known], predictions[:, ~known]
            if len(rows):
                unknown, days = Truth(np.zeros(len(rows)), rows.starts), traffic.days_of(rows)
                labelled = np.zeros(len(days), dtype=bool)
                missing = missing.plus(reward, predictions, unknown, 0.0, labelled, days)
        return missing
