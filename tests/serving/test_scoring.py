"""`promotion score`, and the features that are kept for `export` and for later rounds."""

import signal as signals
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from harness.project import customers, truth, weak
from harness.servers import wait_for
from promotion.data.dataset import load_dataset
from promotion.errors import EventStoreError, InputError
from promotion.events import schema
from promotion.events.export import export
from promotion.events.source import sources_of
from promotion.events.store import EventStore
from promotion.registry.loading import load_version
from promotion.rounds.machine import Machine
from promotion.serving import scoring
from promotion.serving.router import Router
from promotion.serving.scoring import score
from tests.live import LIVE


def scored(project, rows, name="in.csv", out="out.parquet"):
    path, out = project.folder / name, project.folder / out
    rows.to_parquet(path) if name.endswith("parquet") else rows.to_csv(path, index=False)
    score(project.config, str(path), str(out), lambda rows: None)
    return pd.read_parquet(out) if out.suffix == ".parquet" else pd.read_csv(out)


def count(project, table=schema.requests):
    with EventStore(project.config).transaction() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


@pytest.mark.parametrize("task", ["binary", "multiclass", "ranking"])
def test_a_file_gets_productions_own_predictions(project, task, monkeypatch):
    monkeypatch.setattr("promotion.data.formats.BATCH_CELLS", 1000)
    version = project.setup(task).promote().production
    rows = customers(3004, 2, task)[4:]
    expected = load_version(project.store, version, project.folder / "model").predict(rows)
    for name, out in ("in.csv", "out.parquet"), ("in.parquet", "out.csv"):
        found = scored(project, rows, name, out)
        assert found["request_id"].nunique() == (376 if task == "ranking" else 3000)
        if task == "multiclass":
            assert found["prediction"].tolist() == expected.idxmax(axis=1).tolist()
            assert found["probability_low"].to_numpy() == pytest.approx(expected["low"].to_numpy())
        else:
            assert list(found) == ["request_id", "prediction"]
            assert found["prediction"].to_numpy() == pytest.approx(expected)


def test_own_ids_are_kept_and_none_becomes_a_formula(project):
    project.setup().register(truth)
    rows = customers(4, 2).assign(request_id=["007", "-a1", "=1+1", "-cmd|x"])
    assert scored(project, rows)["request_id"].tolist() == rows["request_id"].tolist()
    found = scored(project, rows, out="out.csv")
    assert found["request_id"].tolist() == ["007", "-a1", "'=1+1", "'-cmd|x"]
    assert found["prediction"].to_numpy() == pytest.approx(truth(rows))


@pytest.mark.parametrize(
    ("change", "out", "message"),
    [
        (lambda rows: rows.drop(columns="city"), "out.csv", "in.csv: .* lacks the columns"),
        (lambda rows: rows.assign(spend="much"), "out.csv", '"much" is not a number'),
        (lambda rows: rows, "in.csv", "would write over"),
        (lambda rows: rows, "out.xlsx", "must end in .csv or .parquet"),
        (lambda rows: rows, "absent/out.csv", "a folder that exists"),
    ],
)
def test_a_failure_leaves_the_last_output_alone(project, change, out, message):
    project.setup(rows=600).promote()
    (project.folder / "out.csv").write_text("yesterday")
    with pytest.raises(InputError, match=message):
        scored(project, change(customers(5, 2)), out=out)
    assert (project.folder / "out.csv").read_text() == "yesterday"
    assert not list(project.folder.glob("*.draft*"))


@pytest.mark.slow
def test_nightly_files_take_a_round_to_its_promotion(live, monkeypatch):
    monkeypatch.setattr(scoring, "Router", partial(Router, clock=live.clock))
    project, answered = live.start().project, []
    while not answered or live.look().outcome == "waiting":
        found = scored(project, rows := customers(2000, 10 + len(answered)))
        answered.append(1 - np.isclose(found["prediction"], weak(rows)).mean())
        assert live.router.feedback(found.assign(label=rows["y"])).usable == 2000
    assert project.state.latest.outcome == "promoted"
    assert answered == pytest.approx([0, 0.05, 0.2, 0.5], abs=0.03)


@pytest.mark.slow
def test_a_rerun_after_a_kill_logs_every_row_once(live):
    project = live.start().project
    project.write("in.csv", customers(60_000, 2))
    first = project.start("score", "in.csv", "--out=out.csv")
    wait_for(lambda: count(project))
    first.send_signal(signals.SIGKILL)
    first.communicate()
    assert 0 < count(project) < 60_000
    assert not (project.folder / "out.csv").exists()
    assert project.run("score", "in.csv", "--out=out.csv")[1]["rows"] == 60_000
    assert (count(project), count(project, schema.unlogged)) == (60_000, 0)


def test_rows_that_cannot_be_logged_fail_the_job(live):
    project = live.start().project
    with EventStore(project.config).transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE promotion_requests RENAME TO gone")
    with pytest.raises(EventStoreError, match="could not be logged, so nothing is written"):
        scored(project, customers(5, 2))
    assert not (project.folder / "out.parquet").exists()


def test_a_file_without_the_rounds_unit_is_refused(live):
    live.task, project = "binary", live.project
    project.setup(data={"unit": "visits"}, online=LIVE).register(
        lambda rows: truth(rows.assign(visits=3))
    )
    with pytest.raises(InputError, match='no column "visits"; a live round needs it'):
        scored(live.begin().project, customers(5, 2).drop(columns="visits"))


def exported(project, name="kept.parquet"):
    export(project.config, str(project.folder / name))
    return pd.read_parquet(project.folder / name)


@pytest.mark.slow
def test_features_are_kept_only_on_request_and_only_until_retention(live):
    project = live.start().project
    live.send(10)
    live.look()
    with pytest.raises(InputError, match=r"set online\.keep_features = true"):
        exported(project)
    project.configure(online=LIVE | {"keep_features": True})
    live.router = live.replica()
    live.send(10)
    live.look(after=89 * 86_400)
    assert len(exported(project)) == 10
    live.look(after=2 * 86_400)
    assert count(project, schema.features) == 0


def test_an_export_joins_each_request_to_its_own_label(project):
    project.setup(online={"keep_features": True}).register(weak)
    rows = customers(100, 2)
    features = rows.drop(columns="y")
    with Router(project.config) as router:
        router.predict(features[:90], [*range(90)])
        router.predict(features[:5], [*range(5)])  # retries
        router.predict(features[90:].assign(app="new"), [*range(90, 99), 0])  # 0 is taken
        receipt = router.feedback([{"request_id": n, "label": rows["y"][n]} for n in range(95)])
    assert receipt.usable == 95
    found = exported(project)
    pd.testing.assert_frame_equal(found[list(features)], features)
    assert found["y"].fillna("").tolist() == ["", *rows["y"][1:95], *[""] * 5]
    assert found["app"].count() == 10


@pytest.mark.parametrize("task", ["binary", "ranking"])
@pytest.mark.slow
@pytest.mark.full
def test_three_live_rounds_each_train_on_the_traffic_before(live, task):
    project, online = live.project, {"keep_features": True, "watch_days": 0, "max_days": 0.3}
    live.task = task
    project.setup(task, 300, data={"train": ["history.csv", "events"]}, online=LIVE | online)
    project.register(weak)
    live.begin()
    seen, sent = [], 0
    for _ in range(3):
        manifest = project.manifest()
        seen.append((manifest[-1]["name"], manifest[-1]["rows"] == sent))
        while True:
            for rows in (
                [customers(400, sent + 9, task)]
                if task == "binary"
                else [q for _, q in customers(160, sent + 9, task).groupby("query")]
            ):
                ids = live.router.predict(
                    rows[["spend", "visits", "city"]].assign(app=1)
                ).request_ids
                labels = rows["y"].tolist() if task == "binary" else [rows["y"].tolist()]
                live.router.feedback(pd.DataFrame({"request_id": ids, "label": labels}))
                sent += len(rows)
            if live.look().outcome != "waiting":
                break
        assert project.promote(now=live.clock()).outcome == "waiting"
        live.router.follower.refresh()
    assert seen == [("events", True)] * 3
    assert len(project.state.rounds) == 4


def test_requests_whose_label_may_yet_come_are_not_trained_on(live):
    online = {"keep_features": True}
    project = live.start(data={"train": ["history.csv", "events"]}, online=online).project
    live.send(50)
    live.look()
    live.send(70)
    live.look(after=60)
    assert (
        len(Machine(project.config, clock=live.clock).sources(project.config).train.table().cells)
        == 2050
    )


@pytest.mark.parametrize("history", [".", ",", None])
def test_no_callers_spelling_or_mistyped_label_stops_a_later_round(project, history):
    project.setup(rows=600).promote()
    if history:
        customers(600, 0).to_csv(
            project.folder / "history.csv", sep=";", decimal=history, index=False
        )
    train = ["history.csv", "events"][not history :]
    project.configure(data={"train": train}, online=LIVE | {"keep_features": True})
    rows = customers(200, 2)
    features, spelled = rows.drop(columns="y"), rows["spend"].astype("str").str.replace(".", ",")
    with Router(project.config) as router:
        ids = router.predict(features[:100]).request_ids
        ids += router.predict(features.assign(spend=spelled)[100:]).request_ids
        router.feedback(pd.DataFrame({"request_id": ids, "label": ["maybe", *rows["y"][1:]]}))
    later = time.time() + 3700
    with Router(project.config, lambda: later) as router:
        assert router.feedback([{"request_id": ids[0], "label": "no"}]).late == 1
    dataset = load_dataset(project.config, sources_of(project.config, now=later))
    read = pd.concat([dataset.train.features, dataset.validation.features])["spend"]
    assert len(read) == 199 + 600 * bool(history)
    assert read[-199:].tolist() == pytest.approx(rows["spend"][1:].tolist(), nan_ok=True)
    assert exported(project)["spend"].tolist() == pytest.approx(rows["spend"].tolist(), nan_ok=True)
