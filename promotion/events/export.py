"""`promotion export`: the kept requests, as a file."""

from collections.abc import Iterator

import pyarrow as pa

from promotion.config import Config
from promotion.data.writing import in_one_schema, writing
from promotion.errors import InputError
from promotion.events.kept import (
    cells_of,
    kept_requests,
    labelled,
    moment,
    names_in,
    pages_of,
    respelled,
)
from promotion.events.schema import features


def export(config: Config, out: str) -> int:
    """Write every kept request, with its label if it has one. Returns the number of rows."""
    query = kept_requests(config).order_by(features.c.number)

    def tables() -> Iterator[pa.Table]:
        for page in pages_of(config, query):
            records = [
                (own := {"request_id": id, "requested_at": moment(at)}) | record | own
                for id, at, text, value in page
                for record in labelled(config, text, value)
            ]
            yield respelled(cells_of(records, names_in(records)), None, config)

    rows = 0
    with writing(out) as write:
        for cells in in_one_schema(tables()):
            write(cells)
            rows += len(cells)
        if not rows:
            advice = "" if config.online.keep_features else "; set online.keep_features = true"
            raise InputError(f'the event store has no features for "{config.name}"{advice}')
    return rows
