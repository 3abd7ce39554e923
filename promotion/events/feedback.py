"""Feedback: checking it, pairing it with its requests, and storing it from a call or a file.

Feedback names only an id. So where two requests may be waiting for it, it counts for neither.
"""

import json
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import sqlalchemy as sa

from promotion.config import Config
from promotion.data.columns import Column
from promotion.data.labels import MAX_RELEVANCE, Classes, read_labels
from promotion.errors import InputError
from promotion.events.schema import features, feedback, requests, unlogged
from promotion.events.store import EventStore, pages
from promotion.lifecycle.frozen_model import Record
from promotion.lifecycle.records import Routing
from promotion.registry.journal import Journal
from promotion.registry.store import Store

if TYPE_CHECKING:
    from promotion.data.tables import Table

LONGEST_ID, MOST_CLICKS = 200, 10_000
# Feedback this much older than a request may be meant for it. Older still, it is for an
# earlier request with the same id.
EARLY_SECONDS = 3600


def spelled(cell: Any) -> str | None:
    """Spell an id as text. JSON and pandas both turn whole numbers into floats at times."""
    if cell is None or cell is pd.NA or cell != cell:
        return None
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip() or None


def request_id(cell: Any) -> str:
    text = spelled(cell) if isinstance(cell, str | int | float | np.number) else None
    if text is None or len(text) > LONGEST_ID or not text.isprintable():
        raise InputError(
            f"a request id is 1 to {LONGEST_ID} printable characters, not {cell!r:.60}"
        )
    return text


def check_feedback(
    records: Iterable[Mapping[str, Any]], config: Config, classes: Classes | None
) -> list[tuple[str, str]]:
    """Turn each record into its request id and a JSON value, or raise if any record is wrong."""
    field = config.feedback_field

    @lru_cache(1000, typed=True)
    def encode(value: Any) -> str:
        if field == "clicks":
            return json.dumps(_clicks(value))
        return json.dumps(
            _reward(value, config) if field == "reward" else _label(value, config, classes)
        )

    checked = []
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping) or (value := record.get(field)) is None:
                raise InputError(
                    f'the reward is {config.reward}, so send {{"request_id", "{field}"}}'
                )
            if isinstance(value, list | np.ndarray):
                value = tuple(value)
            checked.append((request_id(record.get("request_id")), encode(value)))
        except (InputError, TypeError) as error:
            problem = error if isinstance(error, InputError) else f"{value!r:.60} is not a {field}"
            raise InputError(f"feedback record {number}: {problem}") from None
    return checked


def _reward(value: Any, config: Config) -> float:
    lowest, highest = config.online.reward_range or (0, 1)
    if not lowest <= (reward := _number(value)) <= highest:
        raise InputError(
            f"the reward {reward:g} is outside reward_range = [{lowest:g}, {highest:g}]"
        )
    return reward


def _clicks(value: Any) -> list[int]:
    rows = [_number(row) for row in value] if isinstance(value, tuple) else [-1.0]
    if len(rows) > MOST_CLICKS or any(row < 0 or row % 1 for row in rows):
        raise InputError(
            f"clicks is a list of up to {MOST_CLICKS:,} rows of the request, counted from 0"
        )
    return sorted({int(row) for row in rows})


def _label(value: Any, config: Config, classes: Classes | None) -> str | float | list[float]:
    if config.task == "regression":
        return _number(value)
    if config.task == "ranking":
        grades = [_number(grade) for grade in (value if isinstance(value, tuple) else ())]
        if not grades or any(grade not in range(MAX_RELEVANCE + 1) for grade in grades):
            raise InputError(
                f"a query's label is a list of its rows' relevance, 0 to {MAX_RELEVANCE}"
            )
        return grades
    if isinstance(value, tuple) or value != value or len(name := str(value)) > LONGEST_ID:
        raise TypeError
    if classes and classes.index(name) is None:
        raise InputError(f"the label {name!r:.60} is none of {', '.join(classes.names[:10])}")
    return name


def _number(value: Any) -> float:
    try:
        number = float(value)
    except ValueError, OverflowError:
        raise InputError(f"{value!r:.60} is not a number") from None
    if not isfinite(number) or abs(number) > 1e30:
        raise InputError(f"{number} is not a finite number")
    return number


class Receipt(int):
    """The number of feedback records stored, of which `usable` can count.

    The others are `late`, or `unmatched`: their id names no logged request, or several.
    """

    usable: int
    late: int
    unmatched: int

    def __new__(cls, usable: int, late: int = 0, unmatched: int = 0) -> Self:
        self = super().__new__(cls, usable + late + unmatched)
        self.usable, self.late, self.unmatched = usable, late, unmatched
        return self


def last_value(config: Config, own: sa.Table = requests) -> sa.ScalarSelect[str]:
    """Select, within a query of requests, the feedback that counts for each."""
    return (
        sa.select(feedback.c.value)
        .where(feedback.c.id == own.c.id, feedback.c.model == config.name)
        .where((feedback.c.at - own.c.at).between(-EARLY_SECONDS, config.online.label_window))
        .order_by(feedback.c.number.desc())
        .limit(1)
        .scalar_subquery()
    )


def shares_id(events: EventStore, config: Config) -> sa.ColumnElement[bool]:
    """Test, within a query of requests, whether feedback on an id could be meant for another."""
    # A call is logged for each stage that is running, under one time.
    other = requests.alias()
    return sa.exists().where(
        also_waits(config, requests, other), events.owns(other), other.c.at != requests.c.at
    ) | sa.exists().where(
        also_waits(config, requests, unlogged),
        unlogged.c.model == config.name,
        (unlogged.c.test == requests.c.test) | (unlogged.c.at != requests.c.at),
    )


def also_waits(config: Config, own: sa.Table, other: sa.FromClause) -> sa.ColumnElement[bool]:
    """Test whether the `other` request has our `own` one's id, and awaits feedback with it."""
    window, opens = config.online.label_window, own.c.at - EARLY_SECONDS
    still = other.c.at + window >= opens
    if config.reward != "feedback":  # a label that is overdue may yet come
        still |= ~(
            sa.exists()
            .where(feedback.c.id == other.c.id, feedback.c.model == config.name)
            .where(feedback.c.at >= other.c.at - EARLY_SECONDS, feedback.c.at < opens)
            .correlate_except(feedback)
        )
    return (other.c.id == own.c.id) & (other.c.at <= own.c.at + window) & still


def store_feedback(
    events: EventStore,
    config: Config,
    values: Sequence[tuple[str, str]],
    now: float,
    routings: Sequence[Routing] | None,
    waiting: Collection[str] = (),
) -> Receipt:
    """Store pairs of an id and a value, and tell how many can count under `routings`, if known.

    `waiting` has the ids of requests that are about to be logged.
    """
    ids = sorted({id for id, _ in values})
    tests = {events.key(routing.test) for routing in routings or ()}
    fates = {id: "usable" for id in ids if id in waiting}
    query = sa.select(requests.c.id, requests.c.test, requests.c.at, shares_id(events, config))
    query = query.where(events.owns(requests)).order_by(requests.c.at)
    kept = sa.select(features.c.id, features.c.at).where(features.c.model == config.name)
    with events.transaction() as connection:
        for page in pages(ids):
            if config.online.keep_features:  # then it can train a round, if not test one
                for id, at in connection.execute(kept.where(features.c.id.in_(page))):
                    in_time = now - at <= config.online.label_window
                    fates[id] = "usable" if in_time else fates.get(id, "late")
            for id, test, at, shared in connection.execute(query.where(requests.c.id.in_(page))):
                if (routings is None or test in tests) and now - at <= config.online.label_window:
                    fates[id] = "unmatched" if shared else "usable"
                else:
                    fates.setdefault(id, "late")
    events.add_feedback(values, now)
    counts = Counter(fates.get(id, "unmatched") for id, _ in values)
    return Receipt(counts["usable"], counts["late"], counts["unmatched"])


class Loaded(Record):
    """What came of a file of feedback: `late` and `unmatched` records are among the `accepted`."""

    accepted: int
    blank: int
    late: int
    unmatched: int


def load_feedback(config: Config, path: Path) -> Loaded:
    """Store a file of labels or rewards."""
    # Routers import this module, and have no use for the readers of files.
    from promotion.data.sources import source_of

    state, events, classes = Journal(Store.of(config)).read(), EventStore(config), None
    routings = list(state.routings.values())
    if routings:
        config = config.frozen(state.rounds[routings[-1].round].opened.settings)
        classes = Classes(routings[-1].terms.classes) if routings[-1].terms.classes else None
        events.require(routings[-1])
    table = source_of((str(path),), Path.cwd(), "FILE").table()
    records, blank = _records(table, config)
    try:
        checked, now = check_feedback(records, config, classes), time.time()
    except InputError as error:
        raise InputError(f"{table.name}, {error}") from None
    stored = store_feedback(events, config, checked, now, routings)
    return Loaded(accepted=int(stored), blank=blank, late=stored.late, unmatched=stored.unmatched)


def _records(table: Table, config: Config) -> tuple[list[dict[str, Any]], int]:
    """Read the file's records, and count its rows that have no value."""

    def column(name: str, own: str | None, advice: str) -> Column:
        chosen = own if own and table.find(own) and not table.find(name) else name
        return table.column(chosen, advice)

    ids = column("request_id", config.data.id, "set data.id to your own id column").text(("",))
    field = config.feedback_field
    if config.task == "ranking" and field != "reward":
        cells = column(field, config.label if field == "label" else None, "add it").cells
        if cells.type.num_fields:  # a list for each query
            pairs = zip(ids.to_pylist(), cells.to_pylist(), strict=True)
            records = [{"request_id": id, field: v} for id, v in pairs if v is not None]
            return records, cells.null_count
    if config.reward == "feedback":
        values = read_labels(column(field, None, "add it"), "regression")
    else:
        values = read_labels(column("label", config.label, "add it"), config.task)
    values = values.set_axis(ids.to_pylist())
    if field == "label" and config.task == "ranking":  # a query's rows, in the order they were sent
        whole = values.notna().groupby(level=0, sort=False, dropna=False).transform("all")
        known = values[whole.to_numpy()].groupby(level=0, sort=False, dropna=False).agg(list)
        blank = int((~whole).sum())
    else:
        known, blank = values.dropna(), int(values.isna().sum())
    if field == "clicks":  # a row for each click
        known = known.groupby(level=0, sort=False, dropna=False).agg(list)
    return [{"request_id": id, field: value} for id, value in known.items()], blank
