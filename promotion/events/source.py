"""Logged traffic as a part of history, for the next round to train on."""

import hashlib
import json
import time
from collections.abc import Iterator

import sqlalchemy as sa

from promotion.config import EVENTS, Config
from promotion.data.labels import class_key
from promotion.data.sources import Sources, find_sources
from promotion.data.tables import Table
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


def sources_of(config: Config, with_traffic: bool = True, now: float | None = None) -> Sources:
    """A config's sources, its logged traffic among them if it trains on that."""
    logged = Logged(config, now or time.time()) if config.trains_on_events else None
    return find_sources(config, with_traffic, logged)


class Logged:
    """The part of history that is logged traffic: the requests with a label, as of `now`.

    Their label windows have closed. Otherwise the outcomes that come quickly would seem commoner.
    """

    name, salt = EVENTS, ""

    def __init__(self, config: Config, now: float) -> None:
        self._config, query = config, kept_requests(config)
        query = query.where(features.c.at <= now - config.online.label_window)
        query = query.where(query.selected_columns["value"].is_not(None))
        summary = query.with_only_columns(sa.func.count(), sa.func.max(features.c.number))
        count, last = next(pages_of(config, summary), [(0, None)])[0]
        self._query = query.where(features.c.number <= (last or 0))
        self.digest = hashlib.sha256(f"{EVENTS} {count} {last}".encode()).hexdigest()

    def tables(self, like: Table | None) -> Iterator[Table]:
        """Events cannot be corrected, so nothing that a caller sent may break every later round.

        Fields that history lacks are left out, and so are labels of neither of two classes.
        """
        config, data, classes = self._config, self._config.data, self._two_classes(like)
        columns = like.cells.column_names if like else None
        for page in pages_of(config, self._query.order_by(features.c.number)):
            records = []
            for id, at, text, value in page:
                if classes and class_key(json.loads(value)) not in classes:
                    value = None
                roles = {data.time: moment(at), data.weight: 1.0, data.id: id, data.unit: id}
                for record in labelled(config, text, value):
                    unsent = {n: cell for n, cell in roles.items() if n and record.get(n) is None}
                    records.append(record | unsent | ({data.group: id} if data.group else {}))
            columns = columns or names_in(records)
            yield Table(EVENTS, respelled(cells_of(records, columns), like, config))

    def _two_classes(self, like: Table | None) -> list[str]:
        """A binary task's: history's, and failing that, the commonest here."""
        if self._config.task != "binary":
            return []
        known = like.column(str(self._config.label)).distinct()[:100].to_pylist() if like else []
        if len({*map(class_key, known)}) < 2:
            value = self._query.subquery().c.value
            counted = sa.select(value).group_by(value).order_by(sa.func.count().desc()).limit(100)
            known += [
                json.loads(text) for page in pages_of(self._config, counted) for (text,) in page
            ]
        return list(dict.fromkeys(map(class_key, known)))[:2]
