"""Reading a stage's events back as arrays, one span of logging time at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import sqlalchemy as sa

from promotion.arrays import Floats, Ints, Mask
from promotion.config import Config
from promotion.data.labels import Classes
from promotion.events.feedback import last_value, shares_id
from promotion.events.schema import requests, units
from promotion.events.store import EventStore
from promotion.lifecycle.records import Routing
from promotion.models.outputs import score_width
from promotion.online.blocks import BUCKETS
from promotion.online.estimators import Draws
from promotion.online.rewards import Truth

OF_UNIT = (requests.c.test == units.c.test) & (requests.c.unit == units.c.unit)

Row = sa.Row[*tuple[Any, ...]]
Rows = Sequence[Row]
Query = sa.Select[*tuple[Any, ...]]


@dataclass(frozen=True)
class Closed:
    """Requests whose label windows have closed, in request order; with units, whole units.

    Where a candidate gave no answer, `predictions` has production's, as a caller would. `shared`
    counts the requests that have no label because another request had their id.
    """

    predictions: Floats
    truth: Truth
    labelled: Mask
    times: Floats
    units: Ints | None
    draws: Draws
    segments: Ints | None
    inferred: Ints | None
    ids: Sequence[str] = ()
    shared: int = 0

    def known(self) -> tuple[Floats, Truth]:
        """Return the predictions and the labels of the requests that have a label."""
        sizes = np.diff(self.truth.starts, append=len(self.truth.labels))
        rows, sizes = self.labelled.repeat(sizes), sizes[self.labelled]
        return self.predictions[..., rows], Truth(self.truth.labels[rows], sizes.cumsum() - sizes)


@dataclass(frozen=True)
class Reader:
    """A reader of one stage's events.

    Each method reads a span (after, upto] of the time that a request, or its unit, was logged.
    """

    events: EventStore
    routing: Routing
    config: Config

    def counts(self, after: float, upto: float) -> tuple[Ints, Ints, float | None]:
        """Count each model's assigned and failed requests, and find the last request's time."""
        served, errors = np.zeros((2, len(self.routing.versions)), dtype=np.int64)
        groups = requests.c["arm", "failed"]
        query = sa.select(*groups, sa.func.count(), sa.func.max(requests.c.at)).group_by(*groups)
        query = query.where(self._span(requests, after, upto))
        times = []
        for model, failed, count, last in (row for page in self.events.read(query) for row in page):
            served[model] += count
            errors += count * np.frombuffer(failed, np.uint8).astype(np.int64) if failed else 0
            times.append(last)
        return served, errors, max(times, default=None)

    def draws(self, after: float, upto: float) -> Iterator[Draws]:
        """Read the independent draws: of requests, or of the units that were seen to be served."""
        if not self.config.data.unit:
            query = sa.select(requests.c.arm, requests.c.chances)
            return map(
                self._draws, self.events.read(query.where(self._span(requests, after, upto)))
            )
        # A unit is enrolled at once, but counts when its first request is logged, unless that may
        # have expired. "+ 0" has SQLite search by unit, and not go through all times for each.
        query = sa.select(units.c.arm, units.c.chances).where(
            units.c.test == self.events.key(self.routing.test),
            units.c.unit.in_(sa.select(requests.c.unit).where(self._span(requests, after, upto))),
            units.c.logged + 0 > after - self.config.online.retention,
            ~sa.exists().where(OF_UNIT, requests.c.logged + 0 <= after),
        )
        return map(self._draws, self.events.read(query))

    def closed(self, after: float, upto: float) -> Iterator[Closed]:
        query = self._outcomes()
        if not self.config.data.unit:
            query = query.where(self._span(requests, after, upto))
            query = query.order_by(requests.c.logged, requests.c.number)
            yield from map(self._closed, self.events.read(query))
            return
        query = (
            query.join_from(units, requests, OF_UNIT)
            .where(self._span(units, after, upto), units.c.at <= self.routing.until)
            .where(requests.c.at <= units.c.at + self.config.horizon)
            .order_by(units.c.logged, units.c.unit, requests.c.number)
        )
        held: list[Row] = []
        for page in self.events.read(query):  # a page's last unit may go on in the next
            held += page
            if whole := next(i for i, row in enumerate(held) if row.unit == held[-1].unit):
                yield self._closed(held[:whole])
                del held[:whole]
        if held:
            yield self._closed(held)

    def latest(self, upto: float, most: int) -> Closed | None:
        """Read the last requests to have closed."""
        query = self._outcomes().where(self._span(requests, 0.0, upto))
        pages = self.events.read(query.order_by(requests.c.logged.desc()).limit(most))
        rows = [row for page in pages for row in page]
        return self._closed(rows) if rows else None

    @property
    def _classes(self) -> Classes | None:
        return Classes(names) if (names := self.routing.terms.classes) else None

    def _outcomes(self) -> Query:
        columns = requests.c["number", "at", "unit", "arm", "chances", "scores", "segments", "id"]
        return sa.select(*columns, last_value(self.config), shares_id(self.events, self.config))

    def _span(self, table: sa.Table, after: float, upto: float) -> sa.ColumnElement[bool]:
        ours = table.c.test == self.events.key(self.routing.test)
        return ours & (table.c.logged > after) & (table.c.logged <= upto)

    def _draws(self, rows: Rows) -> Draws:
        chances = np.frombuffer(b"".join(row.chances for row in rows)).reshape(len(rows), -1)
        return Draws(np.array([row.arm for row in rows]), chances.T)

    def _closed(self, rows: Rows) -> Closed:
        numbers, times, names, _, _, blobs, segments, ids, values, shared = zip(*rows, strict=True)
        models, width = len(self.routing.versions), score_width(self._classes, self.config.task)
        sizes = np.array([len(blob) for blob in blobs]) // (8 * models * width)
        starts = sizes.cumsum() - sizes
        scores = np.frombuffer(b"".join(blobs)).reshape(-1, models, width).transpose(1, 2, 0)
        answered = np.logical_and.reduceat(np.isfinite(scores).all(axis=1), starts, axis=1)
        scores = np.where(answered.repeat(sizes, axis=1)[:, None], scores, np.nan_to_num(scores[0]))
        if self.config.task == "binary":
            scores = np.concatenate([1 - scores, scores], axis=1)
        own = [None if other else value for value, other in zip(values, shared, strict=True)]
        labels, labelled = self._labels(own, sizes)
        return Closed(
            predictions=scores if self._classes else scores[:, 0],
            truth=Truth(labels, starts),
            labelled=labelled & answered[0] & ~np.array(shared, dtype=bool),
            times=np.array(times),
            units=pd.factorize(np.array(names))[0] if self.config.data.unit else None,
            draws=self._draws(rows),
            segments=np.frombuffer(b"".join(segments), "<i2").reshape(len(rows), -1).T
            if self.routing.terms.segments
            else None,
            inferred=_buckets(names, numbers) if self.routing.terms.repeating else None,
            ids=ids,
            shared=sum(shared),
        )

    def _labels(self, values: Sequence[str | None], sizes: Ints) -> tuple[Floats, Mask]:
        """Decode feedback, and mark who has it. A missing click is 0, and counts as labelled."""
        if self.config.online.clicks:
            clicked = (json.loads(text or "[]") for text in values)
            rows = [row in own for own, n in zip(clicked, sizes, strict=True) for row in range(n)]
            return np.array(rows, dtype=float), np.ones(len(values), dtype=bool)
        served = self.config.reward == "feedback"
        classes = None if served else self._classes

        @cache
        def decode(text: str | None) -> list[float]:
            value = json.loads(text or "null")
            value = classes.index(value) if classes and value is not None else value
            if isinstance(value, int | float):
                return [value]
            return value if isinstance(value, list) else []

        lengths = [1] * len(values) if served else sizes.tolist()
        found = [(decode(text), length) for text, length in zip(values, lengths, strict=True)]
        labelled = np.array([served or len(labels) == length for labels, length in found])
        flat = [x for labels, n in found for x in (labels if len(labels) == n else [0] * n)]
        return np.array(flat, dtype=float), labelled


def _buckets(names: Sequence[str | None], numbers: Sequence[int]) -> Ints:
    """Give each request the block of its id. One without an id is taken to be a stranger's."""
    own = [int(name[:8], 16) if name else n for name, n in zip(names, numbers, strict=True)]
    return np.asarray(np.array([own]) % BUCKETS)
