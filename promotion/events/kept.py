"""The requests whose features were kept, each joined to its label, as rows of a table."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from promotion.config import EVENTS, Config
from promotion.data.cells import NUMBER, Kind
from promotion.data.columns import Column
from promotion.data.formats import python_cells
from promotion.data.tables import Table
from promotion.events.feedback import also_waits, last_value
from promotion.events.schema import features
from promotion.events.store import EventStore

Record = dict[str, Any]
Query = sa.Select[*tuple[Any, ...]]


def kept_requests(config: Config) -> Query:
    other = features.alias()
    shared = sa.exists().where(
        also_waits(config, features, other),
        other.c.model == config.name,
        other.c.number != features.c.number,
    )
    value = sa.case((shared, None), else_=last_value(config, features)).label("value")
    return sa.select(*features.c["id", "at", "records"], value).where(
        features.c.model == config.name
    )


def pages_of(config: Config, query: Query) -> Iterator[Sequence[Any]]:
    with closing(EventStore(config)) as events:
        if events.exists:
            yield from events.read(query)


def labelled(config: Config, text: str, value: str | None) -> list[Record]:
    """A request's rows. A query's label is a list, with an item for each of them."""
    records, given = json.loads(text), json.loads(value or "null")
    if config.online.clicks:
        given = [int(row in (given or ())) for row in range(len(records))]
    labels = given if isinstance(given, list) else [given] * len(records)
    labels = labels if len(labels) == len(records) else [None] * len(records)
    name = config.feedback_field if config.reward == "feedback" else config.label or "label"
    return [record | {name: label} for record, label in zip(records, labels, strict=True)]


def names_in(records: list[Record]) -> list[str]:
    return list({name.casefold(): name for record in records for name in record}.values())


def cells_of(records: list[Record], columns: Sequence[str]) -> pa.Table:
    """Callers may spell a name in another letter case, as files may."""
    folded = [{name.casefold(): cell for name, cell in record.items()} for record in records]
    keys = map(str.casefold, columns)
    return pa.table([python_cells([row.get(key) for row in folded]) for key in keys], list(columns))


def respelled(cells: pa.Table, like: Table | None, config: Config) -> pa.Table:
    """Spell numbers in one way, which is history's. Each call may have had a way of its own."""
    data, label = config.data, None if config.task == "regression" else config.label
    roles = "request_id", data.id, data.unit, data.group, data.time, label, *data.categorical
    no_quantities = {name.casefold() for name in roles if name}
    for place, name in enumerate(cells.column_names):
        if name.casefold() in no_quantities:
            continue
        own = Column(EVENTS, name, cells[name])
        model = like.column(name) if like else own
        if model.is_nested() or own.is_nested() or not model.is_numeric():
            continue
        spelling = model.spelling()
        commas = like is not None and "," in (spelling or "")
        distinct = own.distinct()
        plain = pc.all(pc.match_substring_regex(distinct, NUMBER)).as_py() is not False
        if commas or not plain:
            kind = Kind("number", spelling if pa.types.is_string(own.cells.type) else None)
            numbers = pa.array([_number(text, kind) for text in distinct.to_pylist()], pa.float64())
            read = numbers.take(pc.index_in(own.text(), distinct))
            read = pc.replace_substring(read.cast(pa.string()), ".", ",") if commas else read
            cells = cells.set_column(place, name, read)
    return cells


def _number(text: str, kind: Kind) -> float | None:
    try:
        return float(kind.values([text])[0])
    except ValueError:
        return None


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC).replace(tzinfo=None)
