"""A SQL query as a part of a source, read through SQLAlchemy."""

import hashlib
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from promotion.config import Query
from promotion.data.formats import MAX_COLUMNS, python_cells
from promotion.data.scratch import Spool
from promotion.data.tables import Table
from promotion.errors import InputError, PromotionError, first_line, without_secrets

# As Python objects, a cell takes about ten times its room in Arrow.
FETCHED_CELLS = 400_000
# A sum, so that the order of the rows does not count. A row's text depends on the session.
SUMMARY = "SELECT count(*), sum(hashtextextended(promotion_row::text, 0)) FROM ({}) promotion_row"
SESSION = "SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 3"


class QueryResult:
    """The rows that a query gave at one moment.

    PostgreSQL computes their digest itself, and sends them only if they are asked for, from the
    same snapshot. Any other database must send them to be hashed.
    """

    salt = ""

    def __init__(self, given: Query, base: Path, key: str) -> None:
        self._url, self._key = _url(given.url, base, key), key
        self._query = f"\n{given.query.strip().rstrip('; ')}\n"  # it may end in a comment
        self._shown = without_secrets(self._url.render_as_string())
        self.name = f"{without_secrets(given.query.strip())} at {self._shown}"
        self._rows: Spool | None = None
        self._connection = self._connect()
        weakref.finalize(self, self._connection.close)
        with self._explaining():
            summary = self._summary() if self._connection.dialect.name == "postgresql" else None
            summary = summary or self._fetch(hashed=True)
        self.digest = hashlib.sha256(repr(summary).encode()).hexdigest()

    def tables(self, like: Table | None) -> Iterator[Table]:
        if self._rows is None:
            with self._explaining():
                self._fetch(hashed=False)
        return (Table(f"the query of {self._key}", cells) for cells in self._rows or ())

    def _connect(self) -> sa.Connection:
        postgresql = self._url.get_backend_name() == "postgresql"
        patience = {"connect_timeout": 5, "tcp_user_timeout": 15_000} if postgresql else {}
        try:
            engine = sa.create_engine(self._url, poolclass=sa.NullPool, connect_args=patience)
            connection = engine.connect().execution_options(no_parameters=True)
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            driver = "the package's `postgres` extra" if postgresql else first_line(error)
            raise InputError(f"{self._key}: {self._shown} needs a driver: {driver}") from None
        except sa.exc.DBAPIError as error:
            cause = first_line(error.orig or error)
            raise PromotionError(f"{self._key}: cannot reach {self._shown}: {cause}") from None
        if postgresql:
            connection.execution_options(
                isolation_level="REPEATABLE READ", postgresql_readonly=True
            )
        elif engine.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA query_only = ON")
        return connection

    def _summary(self) -> tuple[Any, ...]:
        run = self._connection.exec_driver_sql
        run(SESSION)
        names = self._names(run(f"SELECT * FROM ({self._query}) promotion_row LIMIT 0"))
        return (names, *run(SUMMARY.format(self._query)).one())

    def _fetch(self, hashed: bool) -> tuple[Any, ...]:
        """Read all rows to the spool and hang up, so that no lock is held while models train."""
        rows, total = Spool(room=5 * FETCHED_CELLS), 0
        with self._connection as connection:
            result = connection.execution_options(stream_results=True).exec_driver_sql(self._query)
            names = self._names(result)
            for page in result.partitions(max(FETCHED_CELLS // len(names), 100)):
                cells = pa.table([*map(python_cells, zip(*page, strict=True))], names)
                rows.add(cells, len(page) * len(names))
                texts = (repr(row).encode() for row in page) if hashed else ()
                total += sum(int.from_bytes(hashlib.sha256(text).digest()) for text in texts)
        self._rows = rows
        return names, total

    def _names(self, result: sa.CursorResult[Any]) -> list[str]:
        names = [name.strip() for name in result.keys()]  # noqa: SIM118 (it is no dict)
        if not 0 < len(names) <= MAX_COLUMNS:
            raise InputError(f"{self._key}: the query must give 1 to {MAX_COLUMNS:,} columns")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(f'{self._key}: the query gives two columns named "{twice}"')
        return names

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.SQLAlchemyError as error:
            self._connection.close()
            lost = getattr(error, "connection_invalidated", False)
            cause = first_line(getattr(error, "orig", None) or error)
            message = f"{self._key}: the query failed at {self._shown}: {cause}"
            raise (PromotionError if lost else InputError)(message) from None


def _url(given: str, base: Path, key: str) -> sa.URL:
    text = os.path.expandvars(given)
    if unset := re.search(r"^\$(\w+)$|\$\{(\w+)\}", text):
        raise InputError(f"{key}: the variable {unset[1] or unset[2]} is not set")
    try:
        # The bare scheme means psycopg 3 to SQLAlchemy, and the `postgres` extra installs 2.
        url = sa.make_url(re.sub(r"^postgres(ql)?://", "postgresql+psycopg2://", text))
    except sa.exc.ArgumentError, ValueError:
        url = None
    # The rest of a password with an "@" would be taken for the host, and printed.
    if url is None or ("@" in f"{url.host}{url.database}" and url.password):
        raise InputError(
            f'{key}: url must look like "postgresql://user:password@host/database", with %40 for '
            'an "@" in the password'
        )
    if url.get_backend_name() != "sqlite":
        return url
    if not (file := base / str(url.database)).is_file():
        raise InputError(f"{key}: there is no database {file}")
    return url.set(database=str(file))
