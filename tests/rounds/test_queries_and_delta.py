"""Tables from databases and from Delta."""

import datetime
import uuid
from decimal import Decimal

import deltalake
import mlflow
import pandas as pd
import pytest
import sqlalchemy as sa

from harness.project import customers
from harness.servers import free_port
from promotion.config import Query
from promotion.data.queries import QueryResult
from promotion.data.sources import source_of
from promotion.errors import InputError, PromotionError
from tests.rolling import month
from tests.rounds.test_challengers import dated, register_lightgbm


class Database:
    """A table with a name of its own, which `{}` stands for in statements."""

    def __init__(self, url, folder):
        self.url, self.folder, self.table = url, folder, f"t_{uuid.uuid4().hex}"
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)

    def add(self, frame):
        frame.to_sql(self.table, self.engine, index=False, if_exists="append")
        return self

    def run(self, statement):
        with self.engine.begin() as connection:
            connection.exec_driver_sql(statement.format(self.table))

    def address(self, query="select * from {}"):
        return {"url": self.url, "query": query.format(self.table)}

    def source(self, query="select * from {}"):
        return source_of([Query(**self.address(query))], self.folder, "data.train")


@pytest.fixture
def postgres(postgresql, tmp_path):
    return Database(postgresql, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return Database(f"sqlite:///{tmp_path}/warehouse.db", tmp_path)


def test_the_digest_follows_the_rows_and_not_their_order(database):
    first = database.add(customers(500, 0)).source().digest
    assert database.source("select * from {} order by spend desc; ").digest == first
    assert database.source("select * from {} where city like '%' or true -- all").digest == first
    assert database.source("select * from {0} union all select * from {0}").digest != first
    assert database.source("select spend as cost, visits, city, y from {}").digest != first
    database.run("update {} set visits = 99 where visits = 0")
    assert database.source().digest != first


def test_the_rows_are_those_of_the_digest_although_more_have_come(database):
    source = database.add(rows := customers(500, 0)).source()
    database.add(customers(10, 1))
    pd.testing.assert_frame_equal(source.table().cells.to_pandas(), rows)


def test_postgresqls_types_keep_their_values(postgres):
    columns = """12345678901234567890::numeric id, 1.25::numeric price, true paid, null::text note,
        '2026-05-01 02:00+02'::timestamptz at, '2026-05-01'::date due, interval '1 hour' took,
        '00000000-0000-0000-0000-000000000001'::uuid who"""
    (row,) = postgres.source(f"select {columns}").table().cells.to_pylist()
    assert list(row.values()) == [
        "12345678901234567890",
        Decimal("1.25"),
        True,
        None,
        datetime.datetime(2026, 5, 1, tzinfo=datetime.UTC),
        datetime.date(2026, 5, 1),
        datetime.timedelta(hours=1),
        "00000000-0000-0000-0000-000000000001",
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("selec 1", "the query failed at .*syntax error"),
        ("select absent from {}", "absent"),
        ("select y, y from {}", 'two columns named "y"'),
        ("select * from {} where 1 = 0", "the query of data.train has no rows"),
        ("delete from {} returning *", "the query failed"),
    ],
)
def test_a_bad_query_is_explained_and_changes_nothing(database, query, message):
    database.add(customers(50, 0))
    with pytest.raises(InputError, match=message):
        database.source(query).table()
    assert len(database.source().table().cells) == 50


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (
            "postgresql://me:hunter2@127.0.0.1:PORT/x",
            "cannot reach postgresql.*me|cannot reach .*127",
        ),
        ("postgresql://me:hun@ter2@127.0.0.1:PORT/x", "with %40"),
        ("nosuchdatabase://me:hunter2@127.0.0.1:PORT/x", "needs a driver"),
        ("$NO_SUCH_WAREHOUSE", "NO_SUCH_WAREHOUSE is not set"),
        ("sqlite:///absent.db", "there is no database"),
    ],
)
def test_a_database_out_of_reach_is_named_without_its_password(tmp_path, url, message):
    query = Query(url=url.replace("PORT", str(free_port())), query="select 1")
    with pytest.raises(PromotionError, match=message) as error:
        source_of([query], tmp_path, "data.train")
    assert "ter2" not in f"{error.value} {query!r}"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_rolling_round_with_nothing_new_fetches_no_row(growing, postgres, monkeypatch):
    postgres.add(pd.concat(map(month, range(3))))
    growing.start(months=0, data={"train": postgres.address()})
    assert growing.promote().outcome == "promoted"
    with monkeypatch.context() as patch:
        patch.delattr(QueryResult, "_fetch")
        assert growing.promote().outcome == "waiting"
    postgres.add(month(3))
    assert growing.promote().outcome == "refreshed"


@pytest.mark.slow
def test_plain_mlflow_models_are_tested_on_a_query_with_a_short_config(
    project, postgres, prefect_api
):
    catboost = pytest.importorskip("catboost")
    postgres.add(dated())
    project.path.write_text(f"""name = "churn"
task = "binary"
label = "y"
data.time = "day"
search.trials = 0
online.traffic = {{ url = "$WAREHOUSE", query = "select * from {postgres.table}" }}
""")
    register_lightgbm(project, customers(3000, 5), n_estimators=5)
    register_lightgbm(project, rows := customers(20_000, 6), num_leaves=8)
    model = catboost.CatBoostClassifier(20, verbose=False, allow_writing_files=False)
    mlflow.catboost.save_model(
        model.fit(rows[["visits"]], rows["y"]),
        folder := project.folder / "cat",
        pip_requirements=[],
    )
    project.register_folder(folder, alias=None, name="cats")

    command = "promote", "--challenger=models:/churn/2", "--challenger=models:/cats/1"
    code, result = project.run(*command, WAREHOUSE=postgres.url, PREFECT_API_URL=prefect_api)
    assert (code, result["outcome"], result["production"]) == (0, "promoted", "2")
    assert [c["verdict"] for c in result["candidates"]] == ["promoted", "worse"]
    stored = b"".join(f.read_bytes() for f in project.folder.rglob("*") if f.is_file())
    assert postgres.table.encode() in stored
    assert sa.make_url(postgres.url).password.encode() not in stored


def test_a_delta_table_is_read_without_its_deleted_rows(tmp_path):
    rows = customers(100, 0).assign(number=range(100))
    deltalake.write_deltalake(tmp_path / "t", rows, partition_by=["visits"])
    before = source_of(["t"], tmp_path, "data.train")
    assert source_of(["t/"], tmp_path, "data.train").digest == before.digest
    deltalake.DeltaTable(tmp_path / "t").delete("number >= 60")
    after = source_of(["t"], tmp_path, "data.train")
    assert (after.digest != before.digest, len(before.table().cells)) == (True, 100)
    read = after.table().cells.to_pandas().sort_values("number", ignore_index=True)
    pd.testing.assert_frame_equal(read[rows.columns], rows[:60])
