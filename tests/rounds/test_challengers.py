"""Models from elsewhere enter a round, and need proof."""

from unittest.mock import patch

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from fastapi.testclient import TestClient
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from harness.project import CITIES, customers, signal, truth, weak
from harness.servers import free_port
from promotion import Router
from promotion.errors import InputError, PromotionError
from promotion.lifecycle.records import Review
from promotion.lifecycle.state import Round
from promotion.registry.loading import load_version
from promotion.rounds.machine import Machine
from promotion.rounds.status import status
from promotion.serving.http.gateway import create_app
from tests.models.test_incumbents import PICKLED
from tests.rolling import month
from tests.serving.test_gateway import predict, records

NO = Review(approved=False, version=None, by="a reviewer", why="")


def dated(rows=2800, seed=1, task="binary"):
    days = pd.date_range("2026-05-01", periods=28).repeat(rows // 28)
    return customers(rows, seed, task).assign(day=days)


def gate(project, *challengers, traffic=None, task="binary", data=(), online=()):
    """A config that searches nothing, and has no history."""
    traffic = dated(task=task) if traffic is None else traffic
    project.write("recent.csv", traffic)
    data = {"train": None, "time": "day" if "day" in traffic else None, **dict(data)}
    search = {"trials": 0, "challengers": list(challengers)}
    return project.configure(task, data=data, search=search, online=online)


def half_true(frame):
    return (truth(frame) + 0.5) / 2


def wrong(frame):
    return 1 - half_true(frame)


@pytest.mark.slow
def test_a_version_keeps_its_number_and_its_description_and_a_stranger_is_copied_in(project):
    gate(project, "models:/churn/2", "models:/other@best").register(weak)
    project.register(wrong, alias=None)
    project.client.update_model_version("churn", "2", "Trained by the pricing team.")
    project.register(truth, alias="best", name="other")
    result = project.promote()
    assert (result.outcome, result.production, result.previous) == ("promoted", "3", "1")
    assert [(c.version, c.challenger, c.verdict) for c in result.candidates] == [
        ("2", "models:/churn/2", "worse"),
        ("3", "models:/other@best", "promoted"),
    ]
    description = project.versions()["2"].description
    assert description.startswith("Worse")
    assert description.endswith("Trained by the pricing team.")
    assert not project.trials()
    assert project.promote() == result

    project.client.delete_registered_model("other")
    rows = customers(5, 2)
    served = load_version(project.store, "3", project.folder / "loaded").predict(rows)
    assert served == pytest.approx(truth(rows))
    assert Machine(project.config).roll_back().production == "1"
    assert project.versions()["2"].description.count("Open the report") == 1


@pytest.mark.slow
def test_an_alias_that_has_moved_makes_a_new_round(project):
    gate(project, "models:/other@best").register(weak)
    project.register(wrong, alias="best", name="other")
    assert project.promote().outcome == "kept"
    project.register(truth, alias="best", name="other")
    assert project.promote().outcome == "promoted"


@pytest.mark.slow
def test_challengers_enter_beside_the_search_from_the_command_line(project, prefect_api):
    project.setup(search={"space": {"num_boost_round": 2}}).register(weak)
    project.register(truth, alias=None)
    code, result = project.run(
        "promote", "--challenger=models:/churn/2", PREFECT_API_URL=prefect_api
    )
    assert (code, result["production"]) == (0, "2")
    assert [c["challenger"] for c in result["candidates"]] == [None, None, "models:/churn/2"]
    assert not any("changed" in note for note in status(project.config).notes)


@pytest.mark.slow
def test_a_challenger_that_serves_or_was_refused_is_left_out(project):
    gate(project, "models:/churn/1", "models:/churn/2", online={"approval": True}).register(weak)
    project.register(truth, alias=None)
    first = project.promote()
    assert [c.version for c in first.candidates] == ["2"]
    assert (
        "The challenger models:/churn/1 is left out, since it is in production" in first.notes[-1]
    )
    Machine(project.config).review(NO)
    project.write("recent.csv", dated(seed=2))
    assert "was rejected or rolled back" in project.promote().reason


@pytest.mark.slow
def test_two_versions_may_take_turns_in_production(project):
    gate(project, "models:/churn/2").register(half_true)
    project.register(truth, alias=None)
    assert project.promote().production == "2"
    guesses = dated(seed=2).assign(day=lambda rows: rows["day"] + pd.Timedelta(days=28))
    guesses["y"] = np.where(np.random.default_rng(0).random(2800) < half_true(guesses), "yes", "no")
    assert gate(project, "models:/churn/1", traffic=guesses).promote().production == "1"
    later = dated(seed=3).assign(day=lambda rows: rows["day"] + pd.Timedelta(days=56))
    gate(project, "models:/churn/2", traffic=later, online={"margin": -0.01})
    assert project.promote().production == "2"


@pytest.mark.parametrize("task", ["regression", "ranking"])
@pytest.mark.slow
def test_other_tasks_need_no_history_either(project, task):
    traffic = customers(4000, 1, task)
    gate(project, "models:/churn/2", task=task, traffic=traffic).register(weak)
    project.register(signal, alias=None)
    assert project.promote().production == "2"


@pytest.mark.slow
def test_a_challenger_that_answers_in_another_form_needs_approval(project):
    gate(project, "models:/churn/2").register(weak)
    project.register(lambda rows: np.column_stack([1 - truth(rows), truth(rows)]), alias=None)
    result = project.promote()
    assert result.outcome == "awaiting_approval"
    assert "callers would get a list of 2 for each row" in result.reason


@pytest.mark.slow
def test_rows_that_a_join_has_multiplied_count_once(project):
    gate(project, "models:/churn/2", traffic=pd.concat([dated()] * 3)).register(weak)
    project.register(truth, alias=None)
    assert project.promote().candidates[0].observations == len(dated().drop_duplicates())


def register_lightgbm(project, rows, **settings):
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    model = make_pipeline(columns, lightgbm.LGBMClassifier(verbose=-1, **settings))
    model.fit(rows[["spend", "visits", "city"]], rows["y"])
    folder = project.folder / f"lightgbm-{len(project.versions())}"
    mlflow.sklearn.save_model(model, folder, **PICKLED)
    return project.register_folder(folder, alias=None if project.aliases else "production")


@pytest.mark.slow
def test_a_challenger_that_has_memorised_the_traffic_is_held(project):
    gate(project, "models:/churn/2")
    register_lightgbm(project, customers(300, 5), n_estimators=3)
    register_lightgbm(project, dated())
    result = project.promote()
    assert (result.outcome, result.candidates[0].verdict) == ("awaiting_approval", "held")
    assert "it may have been trained on this traffic" in result.reason


def test_a_challenger_is_judged_only_on_rows_after_its_training(project):
    gate(project, "models:/churn/2").register(truth)
    register_lightgbm(project, dated()[:1400])
    project.client.set_model_version_tag("churn", "2", "trained_until", "2026-05-14")
    result = project.promote()
    assert (result.outcome, result.candidates[0].observations) == ("kept", 1400)
    assert result.candidates[0].advantage < 0
    gate(project, {"uri": "models:/churn/2", "trained_until": "2026-06-01"})
    with pytest.raises(InputError, match="no row of traffic is later"):
        project.promote()


def test_logged_predictions_stand_for_a_version_only_where_the_config_says_so(project):
    rows = dated().assign(new=truth, old=weak)
    gate(project, traffic=rows, online={"challengers": ["new"], "baseline": "old"}).register(weak)
    alone = project.promote()
    assert (alone.outcome, alone.candidates[0].verdict) == ("kept", "proven")
    assert alone.reason.startswith("Column new is proven better than version 1")

    project.register(lambda rows: 1 / 0, alias=None)
    gate(project, {"uri": "models:/churn/2", "predictions": "new"}, traffic=rows)
    assert project.promote().production == "2"


@pytest.mark.slow
def test_in_rolling_rounds_a_challenger_needs_proof_and_is_no_refresh(growing):
    project = growing.start().project
    growing.promote()
    loser = project.register(half_true, alias=None)
    result = growing.configure(search={"challengers": [f"models:/churn/{loser}"]}).add().promote()
    assert (result.outcome, result.candidates[-1].verdict) == ("refreshed", "worse")

    def knowing(rows):
        return 1 / (1 + np.exp(0.45 * (rows["visits"].to_numpy(float) - 3) - signal(rows)))

    def changed(rows):
        lucky = np.random.default_rng(0).random(len(rows)) < knowing(rows)
        return rows.assign(y=np.where(lucky, "yes", "no"))

    winner = project.register(knowing, alias=None)
    entry = {"uri": f"models:/churn/{winner}", "trained_until": "2023-12-31"}
    result = growing.configure(search={"challengers": [entry]}).add(changed, rows=3000).promote()
    assert (result.outcome, result.production) == ("promoted", winner)
    assert growing.configure().add(changed, rows=3000).promote().outcome == "kept"


def test_a_challenger_gets_none_of_the_slack_in_auc_that_a_refresh_has(project, growing):
    def boastful(rows):  # it ranks as well as can be, and its probabilities are far too bold
        return expit(4 * signal(rows))

    def blurred(rows):
        noise = np.random.default_rng(0).normal(size=len(rows))
        return expit(signal(rows) + 0.3 * noise)

    growing.start()
    project.register(boastful)
    winner = project.register(blurred, alias=None)
    entry = {"uri": f"models:/churn/{winner}", "trained_until": "2023-12-31"}
    growing.configure(search={"trials": 0, "challengers": [entry]}).add(rows=20_000)
    with patch.object(Round, "needs_proof", False):  # as if production were our own
        result = growing.promote()
    assert (result.outcome, result.candidates[0].objection) == ("kept", "is proven worse in AUC")


@pytest.mark.slow
def test_a_challenger_goes_through_shadow_canary_and_watch(live):
    live.task, project, stages = "binary", live.project, []
    search = {"trials": 0, "challengers": ["models:/churn/2"]}
    project.setup(search=search, online={"traffic": "live", "label_window": "1h", "min_days": 0})
    project.register(weak)
    project.register(truth, alias=None)
    stages.append(live.begin().look().stage)
    result = live.until(lambda now: stages.append(now.stage) or now.outcome != "waiting")
    assert (result.production, [*dict.fromkeys(stages)]) == ("2", ["shadow", "canary", "watch"])


@pytest.mark.parametrize(
    ("challenger", "message"),
    [
        ("models:/churn/9", "there is no model models:/churn/9"),
        ("models:/churn@nothing", "there is no model models:/churn@nothing"),
        ("models:/churn", "names no version"),
        ("churn/2", "names no model"),
        ("http://me:hunter2@127.0.0.1/invocations", "must hold no password"),
        ("http://127.0.0.1/predict", "ends in /invocations"),
        (f"http://127.0.0.1:{free_port()}/invocations", "is out of reach"),
        (
            lambda rows: signal(rows),
            "must give the positive class's probability, but its output runs",
        ),
        (lambda rows: truth(rows).round(), "it gives hard classes"),
        (lambda rows: truth(rows)[:5], r"it returned shape \(5,\)"),
        (lambda rows: rows["age"], "cannot score recent.csv"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "127" not in value else "model",
)
def test_a_challenger_that_cannot_be_tested_changes_nothing(project, challenger, message):
    gate(project).register(weak)
    if callable(challenger):
        challenger = f"models:/churn/{project.register(challenger, alias=None)}"
    before = project.snapshot()
    with pytest.raises(PromotionError, match=message) as error:
        Machine(project.config.with_challengers([challenger])).promote()
    assert "hunter2" not in str(error.value)
    assert project.snapshot() == before


def test_a_round_needs_trials_or_a_challenger(project):
    with pytest.raises(InputError, match="pass --challenger"):
        gate(project).promote()


def test_a_round_records_each_file_with_its_rows_and_times(growing):
    project = growing.start(months=2).project
    growing.promote()
    parts = project.manifest()
    assert [(p["role"], p["name"], p["rows"], p["first"], p["last"]) for p in parts] == [
        ("train", "landing/00.csv", len(month(0)), "2024-01-01", "2024-01-30"),
        ("train", "landing/01.csv", len(month(1)), "2024-01-31", "2024-02-29"),
    ]
    assert len({part["digest"] for part in parts}) == 2


@pytest.mark.parametrize(
    ("library", "ascii", "outcome"),
    [
        ("lightgbm", False, "promoted"),
        ("xgboost", True, "promoted"),
        ("xgboost", False, "awaiting_approval"),
    ],
)
@pytest.mark.slow
def test_a_challenger_is_served_as_it_was_tested_or_else_held(project, library, ascii, outcome):
    def rows(count, seed):
        frame = customers(count, seed, "regression")
        names = dict(zip(CITIES, "dbca" if ascii else CITIES, strict=True))
        return frame.assign(city=frame["city"].map(names))

    gate(project, "models:/churn/2", task="regression", traffic=rows(3000, 1)).register(weak)
    train = rows(20_000, 2).astype({"city": "category"})
    kind = {"lightgbm": lightgbm.LGBMRegressor, "xgboost": xgboost.XGBRegressor}[library]
    model = kind(n_estimators=40, max_depth=3, enable_categorical=True)
    model.fit(features := train.drop(columns="y"), train["y"])
    getattr(mlflow, library).save_model(
        model,
        folder := project.folder / "model",
        **PICKLED if library == "lightgbm" else {"pip_requirements": []},
    )
    project.register_folder(folder, alias=None)
    result = project.promote()
    assert result.outcome == outcome
    if outcome != "promoted":
        assert "given one row of plain values" in result.reason
        return
    with TestClient(create_app(Router(project.config), token=None)) as client:
        alone = [predict(client, [row])["predictions"][0] for row in records(features[:80])]
    assert features[:80].isna().any()[["spend", "city"]].all()
    assert alone == pytest.approx(model.predict(features[:80]))
