"""The event store across releases, in both directions."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from promotion.errors import EventStoreError, PromotionError
from promotion.events import schema
from promotion.events.store import EventStore
from promotion.rounds.live import FORMAT

RELEASED = (Path(__file__).parent / "1" / "events.sql").read_text()


@pytest.fixture
def database(project):
    with closing(sqlite3.connect(EventStore(project.configure().config).url.database)) as database:
        database.executescript(RELEASED)
        yield database


def test_a_store_of_format_1_gains_tables_and_keeps_all_that_its_routers_know(project, database):
    before = set(database.iterdump())
    with closing(EventStore(project.config)) as events, events.transaction() as connection:
        options = {"version_table": schema.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_heads() == ("1",)
        assert connection.execute(sa.select(schema.unlogged)).all() == []
    assert before < set(database.iterdump())


def test_a_store_from_a_later_release_is_refused(project, database):
    database.executescript(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(EventStoreError, match="a later release wrote"):
        EventStore(project.config).alarms("any")


def test_a_checkpoint_from_a_later_release_is_refused_and_left_as_it_is(live):
    (routing,) = live.start().project.state.routings.values()
    later = f'{{"format": {FORMAT + 1}}}'
    with closing(EventStore(live.project.config)) as events:
        events.save_checkpoint(routing.test, later)
        with pytest.raises(PromotionError, match=rf"checkpoint has format {FORMAT + 1}.*upgrade"):
            live.look()
        assert events.checkpoint(routing.test) == later
