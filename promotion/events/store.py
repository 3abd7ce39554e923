"""The event store: what was served, the feedback on it, and if asked for, its features."""

import hashlib
import math
import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.util import CommandError
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from promotion.config import Config
from promotion.errors import EventStoreError, InputError, first_line, without_secrets
from promotion.events import schema
from promotion.lifecycle.records import Routing

# Values in one IN (...) list.
PAGE = 5000
# Any number will do, so long as every replica locks the same one.
MIGRATION_LOCK = 7_766_870
REVISIONS = {schema.VERSION_TABLE: "1", schema.ADDITIONS_TABLE: "additions_2"}

Row = dict[str, Any]


class Enrolment(NamedTuple):
    """The model that a unit is assigned to, and the serving probabilities of that draw."""

    model: int
    chances: bytes


class EventStore:
    """One registered model's events. The database is opened, and created, on first use."""

    def __init__(self, config: Config) -> None:
        self.name, self.url = config.name, _url(config)
        self._engine: sa.Engine | None = None
        self._id: str | None = None
        self._opening = threading.Lock()

    def __repr__(self) -> str:
        return f"the event store {self.url.set(query={})!r}"  # which hides the password

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._opening:
                self._engine = engine = self._engine or _connect(self.url)
            with engine.begin() as connection:
                yield connection
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise EventStoreError(f"cannot use {self}: {first_line(error)}") from error

    def read(self, query: sa.Select[*tuple[Any, ...]]) -> Iterator[Sequence[Any]]:
        """A query's rows, a page at a time."""
        with self.transaction() as connection:
            yield from connection.execute(query.execution_options(yield_per=2 * PAGE)).partitions()

    @property
    def exists(self) -> bool:
        return (file := _local_file(self.url)) is None or file.exists()

    @property
    def id(self) -> str:
        if self._id is None:
            with self.transaction() as connection:
                self._id = connection.execute(sa.select(schema.identity.c.id)).scalar_one()
        return str(self._id)

    def holds(self, routing: Routing) -> bool:
        return self.exists and self.id == routing.events

    def require(self, routing: Routing) -> None:
        """Refuse any store but the routing's, since it would show no traffic and lose feedback."""
        if not self.holds(routing):
            ended = "watch" if routing.stage == "watch" else "round"
            raise EventStoreError(
                f"{self} is not the one that this round began with; point online.events or "
                f"PROMOTION_EVENTS at that one, or run `promotion reject`, which ends the {ended} "
                "and keeps production"
            )

    def key(self, test: str) -> str:
        return f"{self.name}/{test}"

    def owns(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        prefix = self.key("")
        return sa.func.substr(table.c.test, 1, len(prefix)) == prefix  # LIKE may ignore case

    def log(
        self,
        test: str,
        requests: Sequence[Row],
        units: Sequence[Row],
        now: float,
        reuses: Callable[[Row, Row], bool] | None,
    ) -> None:
        """Write requests and units. An id or a unit that is there already keeps its first entry.

        `reuses` tells from that entry whether a request is another one, and no retry. It is None
        if all the ids are new.
        """
        with self.transaction() as connection:
            logged = self._logging_time(connection, test, now)
            for row in (*requests, *units):
                row["logged"] = logged
            self._insert_new(connection, schema.units, sorted(units, key=lambda row: row["unit"]))
            self._insert_new(connection, schema.requests, requests)
            if reuses is None:
                return
            query = sa.select(schema.requests).where(schema.requests.c.test == self.key(test))
            for page in pages(requests):
                same_ids = query.where(schema.requests.c.id.in_([row["id"] for row in page]))
                first = {row.id: row._asdict() for row in connection.execute(same_ids)}
                others = [row for row in page if reuses(first[row["id"]], row)]
                self._note(connection, [(test, row["id"], row["at"]) for row in others])

    def note_unlogged(self, requests: Sequence[tuple[str, str, float]]) -> None:
        """Note the test, id and time of requests that are not logged, but may get feedback."""
        with self.transaction() as connection:
            self._note(connection, requests)

    def seal(self, test: str, until: float) -> None:
        """Wait for the writes under way, and have all later ones logged after `until`."""
        self._upsert(schema.seals, test, {"until": until}, where=schema.seals.c.until < until)

    def enrol(self, test: str, drawn: Mapping[str, Enrolment], now: float) -> dict[str, Enrolment]:
        """Return each unit's model: the one it has, or else the one `drawn` for it, now stored."""
        units, names, key = schema.units, sorted(drawn), self.key(test)  # sorted, against deadlock
        query = sa.select(units.c.unit, units.c.arm, units.c.chances).where(units.c.test == key)
        with self.transaction() as connection:
            common = {"test": key, "at": now, "logged": self._logging_time(connection, test, now)}
            rows = [
                {"unit": name, "arm": drawn[name].model, "chances": drawn[name].chances, **common}
                for name in names
            ]
            self._insert_new(connection, units, rows)
            return {
                unit: Enrolment(model, bytes(chances))
                for page in pages(names)
                for unit, model, chances in connection.execute(query.where(units.c.unit.in_(page)))
            }

    def add_feedback(self, values: Sequence[tuple[str, str]], now: float) -> None:
        """Store pairs of a request id and a JSON value. They are on disk when this returns."""
        with self.transaction() as connection:
            for page in pages(values):
                rows = [{"model": self.name, "id": id, "at": now, "value": v} for id, v in page]
                connection.execute(sa.insert(schema.feedback), rows)

    def add_features(self, requests: Sequence[tuple[str, float, str]]) -> None:
        """Store each request's id, time and JSON records. A retry is stored once."""
        rows = [
            {"model": self.name, "id": id, "at": at, "records": text, "digest": _digest(text)}
            for id, at, text in requests
        ]
        with self.transaction() as connection:
            self._insert_new(connection, schema.features, rows)

    def raise_alarm(self, test: str, model: int, reason: str) -> None:
        row = {"test": self.key(test), "arm": model, "reason": reason}
        with self.transaction() as connection:
            self._insert_new(connection, schema.alarms, [row])

    def alarms(self, test: str) -> dict[int, str]:
        alarms = schema.alarms
        query = sa.select(alarms.c.arm, alarms.c.reason).where(alarms.c.test == self.key(test))
        with self.transaction() as connection:
            return {model: reason for model, reason in connection.execute(query)}  # noqa: C416

    def checkpoint(self, test: str) -> str | None:
        saved = schema.checkpoints
        query = sa.select(saved.c.content).where(saved.c.test == self.key(test))
        with self.transaction() as connection:
            content: str | None = connection.execute(query).scalar()
        return content

    def save_checkpoint(self, test: str, content: str) -> None:
        self._upsert(schema.checkpoints, test, {"content": content})

    def expire(self, before: float, tests: Collection[str], running: Collection[str]) -> None:
        """Delete what is old; of requests, those of `tests`. A `running` test keeps its units."""
        ended = set(tests) - set(running)
        with self.transaction() as connection:
            for table in schema.feedback, schema.unlogged, schema.features:
                connection.execute(
                    sa.delete(table).where(table.c.model == self.name, table.c.at < before)
                )
            for table, names in (schema.requests, tests), (schema.units, ended):
                keys = [self.key(name) for name in names]
                connection.execute(
                    sa.delete(table).where(table.c.test.in_(keys), table.c.logged < before)
                )

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _logging_time(self, connection: sa.Connection, test: str, now: float) -> float:
        """Return `now`, or just past the seal, which cannot move until this transaction ends."""
        seals, key = schema.seals, self.key(test)
        self._insert_new(connection, seals, [{"test": key, "until": 0.0}])  # SQLite's lock
        query = sa.select(seals.c.until).where(seals.c.test == key).with_for_update(read=True)
        return max(now, math.nextafter(connection.execute(query).scalar_one(), math.inf))

    def _note(self, connection: sa.Connection, requests: Sequence[tuple[str, str, float]]) -> None:
        rows = [
            {"model": self.name, "test": self.key(test), "id": id, "at": at}
            for test, id, at in requests
        ]
        self._insert_new(connection, schema.unlogged, rows)

    def _insert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if _local_file(self.url) else postgresql.insert(table)

    def _upsert(
        self, table: sa.Table, test: str, values: Row, where: sa.ColumnElement[bool] | None = None
    ) -> None:
        insert = self._insert(table).values(test=self.key(test), **values)
        upsert = insert.on_conflict_do_update(index_elements=["test"], set_=values, where=where)
        with self.transaction() as connection:
            connection.execute(upsert)

    def _insert_new(self, connection: sa.Connection, table: sa.Table, rows: Sequence[Row]) -> None:
        if rows:
            connection.execute(self._insert(table).on_conflict_do_nothing(), rows)


def pages[T](values: Sequence[T]) -> Iterator[Sequence[T]]:
    return (values[start : start + PAGE] for start in range(0, len(values), PAGE))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _url(config: Config) -> sa.URL:
    default = f"sqlite:///.promotion/events-{config.name}.db"
    given = config.online.events or os.environ.get("PROMOTION_EVENTS") or default
    if not given.startswith(("sqlite:///", "postgresql://", "postgresql+psycopg2://")):
        raise InputError(
            f'the event store "{without_secrets(given)}" is neither "sqlite:///events.db" nor '
            '"postgresql+psycopg2://host/database"'
        )
    url = sa.make_url(given)
    if url.drivername == "sqlite":
        return url.set(database=str(config.path.parent / str(url.database)))
    return url.set(drivername="postgresql+psycopg2")


def _local_file(url: sa.URL) -> Path | None:
    return Path(str(url.database)) if url.drivername == "sqlite" else None


def _connect(url: sa.URL) -> sa.Engine:
    if file := _local_file(url):
        file.parent.mkdir(parents=True, exist_ok=True)
        engine = sa.create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        sa.event.listen(engine, "connect", _durable)
    else:
        try:
            options = {"connect_timeout": 5, "tcp_user_timeout": 15_000}
            engine = sa.create_engine(
                url, connect_args=options, pool_pre_ping=True, hide_parameters=True
            )
        except ImportError:
            raise InputError("PostgreSQL needs the package's `postgres` extra") from None
    with FileLock(f"{file}.lock") if file else nullcontext(), engine.begin() as connection:
        lock = "BEGIN IMMEDIATE" if file else f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})"
        connection.exec_driver_sql(lock)
        _migrate(connection)
    return engine


def _migrate(connection: sa.Connection) -> None:
    settings = AlembicConfig(attributes={"connection": connection})
    settings.set_main_option("script_location", f"{__package__}:migrations")
    try:
        for table, revision in REVISIONS.items():
            settings.attributes["version_table"] = table
            command.upgrade(settings, revision)
    except CommandError as error:
        raise EventStoreError(f"a later release wrote the event store ({error}); upgrade") from None


def _durable(connection: sqlite3.Connection, _: object) -> None:
    # Readers do not block the writer, and a commit is on disk before feedback is acknowledged.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
