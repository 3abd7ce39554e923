"""Ordinary events under a schedule: refreshes continue, and each event raises one alert."""

import time

import numpy as np
import pandas as pd
import pytest

from harness.project import truth, weak
from harness.servers import free_port
from promotion.config import DAY
from promotion.models.training import Trainer
from promotion.rounds.machine import Machine
from promotion.rounds.notices import claim, unsent
from promotion.rounds.status import history, status
from tests.data_quality.test_checks import in_oslo, leak_into_spend
from tests.rolling import START, flipped, month
from tests.rounds.test_rolling import YES, model_of

pytestmark = pytest.mark.slow


def list_alerts(result):
    """The months are from 2024, so their data is always stale."""
    return [(alert.kind, alert.column) for alert in result.alerts if alert.kind != "stale_data"]


def send_notices(project):
    (journal := Machine(project.config).journal).read()
    return [n.subject for n in unsent(journal, project.config) if claim(journal, n)]


def test_a_leak_a_double_load_and_a_bad_value_alert_once_and_stop_no_refresh(growing):
    def inject_faults(frame):
        frame = leak_into_spend(frame).astype({"day": str})
        return pd.concat([frame, frame, frame[:1].assign(day="")])

    project = growing.start(months=3).project
    assert list_alerts(growing.promote()) == []
    send_notices(project)
    result = growing.add(inject_faults).promote()
    assert result.outcome == "refreshed"
    assert result.candidates[0].observations == 900
    assert list_alerts(result) == [("data_quality", column) for column in ("day", None, "spend")]
    assert status(project.config).alerts == growing.promote().alerts == result.alerts
    assert "has started to leak the label" in project.dashboard
    assert send_notices(project).count("churn: data_quality alert") == 3
    assert send_notices(project) == []
    rows = month(9)
    assert abs(model_of(project, result.production).predict(rows) - truth(rows)).mean() < 0.12

    result = growing.add().promote()
    assert (result.outcome, list_alerts(result)) == ("refreshed", [])
    assert any('"spend" stays masked' in note for note in result.notes)
    assert "leak" not in project.dashboard


def test_a_segment_fault_stays_out_of_training_when_retention_deletes_older_files(growing):
    project = growing.start(months=3).project
    production = growing.promote().production
    held = growing.add(in_oslo(flipped)).promote()
    assert (held.outcome, held.production) == ("awaiting_approval", production)
    growing.add().promote()
    for index in range(3):
        (project.folder / "landing" / f"{index:02}.csv").unlink()
    result = growing.add().promote()
    assert any("stay out of training" in note for note in result.notes)
    rows = month(9).assign(city="Oslo")
    assert abs(model_of(project, result.production).predict(rows) - truth(rows)).mean() < 0.1


def test_an_added_column_is_ignored_then_proposed_while_refreshes_continue(growing):
    def add_columns(frame):
        noise = np.random.default_rng(len(frame["y"].iloc[0])).normal(size=len(frame))
        return frame.assign(rating=(frame["y"] == "yes") + noise, schema_version=1)

    project = growing.start(months=2).project
    growing.promote()
    result = growing.add(add_columns).promote()
    assert result.outcome == "refreshed"
    assert list_alerts(result) == [("schema_change", "rating"), ("schema_change", "schema_version")]
    assert growing.add(add_columns).promote().outcome == "refreshed"

    result = growing.add(add_columns).promote()
    assert result.outcome == "awaiting_approval"
    assert 'callers would also have to send "rating".' in result.reason
    assert [past.outcome for past in history(project.config).rounds[-2:]] == [
        "refreshed",
        "awaiting_approval",
    ]
    assert "rating" not in model_of(project, result.production).encoder.names
    assert growing.promote().round == result.round

    approved = Machine(project.config).review(YES)
    names = model_of(project, approved.production).encoder.names
    assert ("rating" in names, "schema_version" in names) == (True, False)


def test_a_renamed_column_counts_as_empty_and_as_added(growing):
    growing.start(months=3).promote()
    result = growing.add(lambda frame: frame.rename(columns={"visits": "sessions"})).promote()
    assert result.outcome == "refreshed"
    assert list_alerts(result) == [("schema_change", "sessions"), ("schema_change", "visits")]


def test_a_column_that_every_row_loses_leaves_the_model(growing):
    project = growing.start(months=3).project
    growing.promote()
    for index in range(4):
        growing.rewrite(index, lambda frame: frame.drop(columns="visits"))
    result = growing.promote()
    assert (result.outcome, list_alerts(result)) == ("refreshed", [("schema_change", "visits")])
    assert "visits" not in model_of(project, result.production).encoder.names


def test_future_rows_move_no_cutoff(growing):
    project = growing.start(months=3).project
    project.write("landing/misdated.csv", month(620, rows=60))
    first = growing.promote()
    assert list_alerts(first) == [("data_quality", "day")]
    assert "60 that are dated in the future" in growing.promote().reason
    result = growing.add().promote()
    assert result.outcome == "refreshed"
    assert growing.tags(result.production)["trained_until"] == "2024-04-29"


def test_a_refit_that_diverges_is_replaced_by_its_tested_parent(growing, monkeypatch):
    train = Trainer.train
    monkeypatch.setattr(Trainer, "refit", lambda self, given, *_: train(self, given))
    monkeypatch.setattr(Trainer, "train", lambda self, given: train(self, given | {"eta": 1e-3}))
    result = growing.start(months=3).promote()
    assert result.production in {candidate.version for candidate in result.candidates}
    assert list_alerts(result) == [("drift", None)]


def test_a_challenger_stops_no_refresh_and_is_excluded_only_for_rows_it_has_seen(growing):
    def at_noon(frame):
        return frame.assign(day=frame["day"] + pd.Timedelta(hours=12))

    project = growing.start(months=0).add(at_noon).add(at_noon).project
    growing.promote()
    project.register(weak, alias=None, name="lab")
    endpoint = f"http://127.0.0.1:{free_port()}/invocations"
    challengers = [{"uri": "models:/lab/1", "trained_until": "2024-02-29"}, {"endpoint": endpoint}]
    result = growing.configure(search={"challengers": challengers}).add(at_noon).promote()
    assert result.outcome == "refreshed"
    assert [c.challenger for c in result.candidates if c.challenger] == ["models:/lab/1"]
    assert any(f"{endpoint} is left out, since it failed" in note for note in result.notes)


def test_a_proof_on_masked_rows_needs_approval(growing):
    growing.start().add(lambda frame: frame.assign(visits=frame["visits"] * 1000))
    growing.project.register(lambda frame: weak(frame.astype({"visits": int})) * 0.98 + 0.01)
    result = growing.promote()
    assert (result.outcome, result.production) == ("awaiting_approval", "1")
    assert '"visits" failed validation' in result.reason


def test_stale_data_and_a_stale_model_are_reported_and_sent_once(growing):
    shift = pd.Timestamp.now().floor("D") - START - pd.Timedelta(days=91)
    growing.start(months=0)
    for _ in range(3):
        growing.add(lambda frame: frame.assign(day=frame["day"] + shift))
    project = growing.project
    assert growing.promote().alerts == ()
    assert growing.promote(now=time.time() + 60 * DAY).alerts == ()
    result = growing.promote(now=time.time() + 365 * DAY)
    assert result.outcome == "waiting"
    assert [alert.kind for alert in result.alerts] == ["stale_data", "stale_model"]
    assert "Alert: stale data" in project.dashboard

    send_notices(project)
    project.path.write_text(project.path.read_text() + '[monitor]\nmax_model_age = "1ms"\n')
    assert send_notices(project) == ["churn: stale_model alert"]
    assert send_notices(project) == []
    exit_status, output = project.run("status")
    assert (exit_status, output["outcome"]) == (0, "promoted")
    assert [(a["kind"], a["column"], len(a)) for a in output["alerts"]] == [
        ("stale_model", None, 3)
    ]
