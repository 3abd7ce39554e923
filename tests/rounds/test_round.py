import numpy as np
import pandas as pd
import pytest

from harness.project import customers, truth, weak
from promotion.data import formats, scratch
from promotion.errors import InputError, RegistryError
from promotion.online.gate import decide
from promotion.registry.evidence import load_evidence
from promotion.registry.loading import load_version
from promotion.registry.runs import Runs
from promotion.rounds.status import history, status


class Interrupted(BaseException):
    pass


def at(step, done, action):
    """A progress callback that acts once, at that point of the round."""
    pending = [action]
    return lambda *now: pending.pop()() if pending and now[:2] == (step, done) else None


def interrupt():
    raise Interrupted


@pytest.mark.parametrize(
    ("task", "online"),
    [
        ("binary", {"reward": "accuracy", "stages": ["canary"]}),
        ("multiclass", {"reward": "brier"}),
        ("regression", {}),
        ("regression", {"reward": "squared_error", "reward_range": [0, 100]}),
        ("regression", {"reward": "pinball", "quantile": 0.8}),
        ("ranking", {"reward": "ndcg@3", "stages": ["shadow", "canary"]}),
    ],
)
def test_every_task_beats_the_constant_predictor_and_says_so(project, task, online):
    result = project.setup(task, rows=4000, online=online).promote()
    assert (result.outcome, result.previous) == ("promoted", None)
    assert "constant predictor" in result.reason
    assert project.aliases["production"] == result.production


def test_a_promotion_shows_in_the_registry_and_repeats_as_a_no_op(project):
    project.setup(search={"trials": 18, "candidates": 3}).register(weak)
    project.client.transition_model_version_stage("churn", "1", "Production")
    result = project.promote()
    versions, staged = project.versions(), [c.version for c in result.candidates]
    losers = set(staged) - {result.production}

    assert (result.outcome, result.previous, len(losers)) == ("promoted", "1", 2)
    assert project.in_stage("Production") == {result.production}
    assert project.in_stage("Staging") == losers
    aliases = {f"staging-{i}": v for i, v in enumerate(staged, 1) if v in losers}
    assert project.aliases == aliases | {"production": result.production}
    assert {versions[v].tags["stage"] for v in losers} == {"staging"}
    assert {versions[v].tags["round"] for v in staged} == {result.round}
    assert versions[result.production].tags["verdict"] == "promoted"

    trials, run_id = project.trials(), project.state.latest.opened.run_id
    assert len(trials) == 18
    assert {trial.data.tags["mlflow.parentRunId"] for trial in trials} == {run_id}
    assert result.candidates[0].offline == min(trial.data.metrics["offline"] for trial in trials)
    decision = decide(*load_evidence(Runs(project.store), run_id))
    assert staged[decision.winner] == result.production
    assert decision.bounds.lower.tolist() == [c.lower for c in result.candidates]

    before = project.snapshot()
    (project.folder / "recent.csv").rename(project.folder / "moved.csv")
    project.configure(
        search={"trials": 18, "candidates": 3, "workers": 1}, online={"traffic": "moved.csv"}
    )
    assert project.promote() == result == status(project.config)
    assert project.snapshot() == before


def test_keeps_production_when_every_candidate_is_worse(project):
    project.setup(search={"space": {"num_boost_round": 2}}).register(truth)
    result = project.promote()
    assert (result.outcome, result.production) == ("kept", "1")
    assert "Every candidate is proven worse than version 1" in result.reason
    assert {project.versions()[c.version].tags["verdict"] for c in result.candidates} == {"worse"}


def test_thin_evidence_says_how_much_more_is_needed(project):
    project.setup().write("recent.csv", customers(12, 1))
    result = project.promote()
    assert (result.outcome, result.production) == ("kept", None)
    assert "more rows would be needed" in result.reason


@pytest.mark.slow
def test_new_traffic_reuses_the_search_without_the_trial_in_production(project):
    first = project.setup().promote()
    project.write("recent.csv", customers(2000, 2))
    assert "applies to the next round" in status(project.config).notes[-1]
    second = project.promote()

    assert second.round != first.round
    assert len(project.trials()) == 4
    assert project.versions()[first.production].run_id not in {c.run_id for c in second.candidates}
    loser = next(c.version for c in first.candidates if c.version != first.production)
    assert project.versions()[loser].tags["stage"] == "archived"
    assert project.in_stage("Staging") == {c.version for c in second.candidates} - {
        second.production
    }
    assert history(project.config).alpha_spent == 0.1


@pytest.mark.slow
def test_again_repeats_a_finished_round(project):
    first = project.setup().promote()
    assert project.promote(again=True).round == f"{first.round}-2" == project.promote().round


@pytest.mark.slow
def test_the_same_seed_gives_the_same_search_with_either_selection(project):
    search = {"trials": 16, "space": {"num_boost_round": 5}}
    found = []
    for name, selection in ("one", "dpp"), ("two", "eci"):
        result = project.setup(name=name, search=search | {"selection": selection}).promote()
        found.append(sorted(trial.data.metrics["offline"] for trial in project.trials()))
        assert result.candidates[0].offline == found[-1][0]
    assert found[0] == found[1]


@pytest.mark.slow
def test_fewer_satisfactory_trials_stage_fewer_and_say_so(project):
    project.setup(search={"screening": False}).promote()
    second_best = sorted(trial.data.metrics["offline"] for trial in project.trials())[1]
    result = project.configure(
        name="few", search={"threshold": second_best, "candidates": 3}
    ).promote()
    assert len(result.candidates) == 2
    assert "Only 2 of 4 trials reached a satisfactory score" in result.notes[-1]
    result = project.configure(name="none", search={"threshold": 0.01}).promote()
    assert (result.outcome, result.candidates) == ("kept", ())
    assert "Only 0 of 4" in result.reason


def test_failed_trials_are_recorded_and_the_search_goes_on(project):
    space = {"num_boost_round": 30, "subsample": {"choices": [0.9, 7.0]}}
    result = project.setup(search={"trials": 8, "space": space}).promote()
    failed = [trial for trial in project.trials() if trial.info.status == "FAILED"]
    assert result.outcome == "promoted"
    assert {trial.data.params["subsample"] for trial in failed} == {"7.0"}


def test_an_interrupted_search_resumes(project):
    with pytest.raises(Interrupted):
        project.setup(search={"trials": 8}).promote(progress=at("Searching", 3, interrupt))
    done = {trial.info.run_id for trial in project.trials()}
    assert (len(done), status(project.config).outcome) == (3, "waiting")
    assert project.promote().outcome == "promoted"
    assert len(project.trials()) == 8
    assert done < {trial.info.run_id for trial in project.trials()}


def test_an_edit_after_an_interruption_starts_a_new_round(project):
    with pytest.raises(Interrupted):
        project.setup().promote(progress=at("Staging", 1, interrupt))
    assert project.configure(online={"alpha": 0.01}).promote().outcome == "promoted"
    assert [past.outcome for past in history(project.config).rounds] == ["kept", "promoted"]
    assert project.versions()["1"].tags["verdict"] == "untested"


def test_production_moved_by_someone_else_ends_the_round_as_kept(project):
    project.setup().register(weak)
    result = project.promote(progress=at("Scoring traffic", 0, lambda: project.register(weak)))
    assert (result.outcome, result.production) == ("kept", "4")
    assert "Someone else moved production" in result.reason


def test_a_production_stage_is_adopted_and_a_disagreeing_alias_names_the_repair(project):
    project.setup().register(weak, alias=None)
    project.client.transition_model_version_stage("churn", "1", "Production")
    assert project.promote().previous == "1"
    project.client.set_registered_model_alias("churn", "production", "1")
    with pytest.raises(RegistryError, match="promotion rollback --to 1"):
        project.promote()


def test_only_the_configured_alias_moves(project):
    project.setup(alias="champion").register(weak, alias="Champion")
    with pytest.raises(InputError, match=r'no alias "champion" .did you mean "Champion"'):
        project.promote()
    project.client.set_registered_model_alias("churn", "champion", "1")
    result = project.promote()
    assert (project.aliases["champion"], project.aliases["Champion"]) == (result.production, "1")
    assert "production" not in project.aliases


@pytest.mark.slow
def test_losses_under_a_negative_margin_do_not_compound(project):
    project.setup(
        rows=6000, search={"space": {"num_boost_round": 12, "eta": 0.2}}, online={"margin": -0.1}
    )
    project.register(truth)
    first = project.promote()
    assert first.outcome == "promoted"
    project.configure(search={"space": {"num_boost_round": 4, "eta": 0.2}}, online={"margin": -0.1})
    second = project.promote()
    lost_already = next(c.advantage for c in first.candidates if c.verdict == "promoted")
    best = max(c.advantage for c in second.candidates)
    assert best < -0.1 < best - lost_already  # measured against production, it would pass
    assert (second.outcome, second.production) == ("kept", first.production)
    assert "against version 1" in second.reason


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda frame: truth(frame).round(), "hard classes"),
        (lambda frame: truth(frame) * 5, "its output runs from"),
        (lambda frame: np.where(frame["visits"] == 1, np.nan, 0.5), "not finite"),
        (lambda frame: truth(frame)[:5], "for 2,000 rows"),
        (lambda frame: frame["tenure"], "cannot score recent.csv: 'tenure'"),
    ],
)
def test_an_incumbent_outside_the_contract_is_refused_before_training(project, predict, message):
    project.setup().register(predict)
    before = project.snapshot()
    with pytest.raises(InputError, match=message):
        project.promote()
    assert project.snapshot() == before


def test_an_incumbent_gets_its_own_columns_and_types_and_may_order_classes_freely(project):
    from mlflow.models import infer_signature

    def cheat(frame):
        assert frame.dtypes["hint"] == "int64"
        return pd.DataFrame(np.eye(3)[frame["hint"]] * 0.7 + 0.1, columns=["mid", "low", "high"])

    project.setup("multiclass")
    traffic = customers(2000, 1, "multiclass")
    project.write(
        "recent.csv", traffic.assign(hint=traffic["y"].map({"mid": 0, "low": 1, "high": 2}))
    )
    project.register(cheat, signature=infer_signature(pd.DataFrame({"hint": [1]})))
    assert "Every candidate is proven worse" in project.promote().reason


@pytest.mark.parametrize(
    ("cells", "expects", "file"),
    [
        (["NA", "EU"], "NA", "csv"),
        (["NA", "EU"], "NA", "parquet"),
        (["01234", "10115"], 1234, "csv"),
        (["01234", "10115"], "01234", "csv"),
        ([7, 9], 7, "parquet"),
    ],
)
def test_an_incumbent_is_not_handicapped_by_how_we_read_a_column(project, cells, expects, file):
    for seed, name in enumerate(["history", "recent"]):
        frame = customers(1000, seed)
        telling = (frame["y"] == "yes") ^ (np.random.default_rng(seed + 9).random(1000) < 0.05)
        getattr(frame.assign(code=np.where(telling, *cells)), f"to_{file}")(
            project.folder / name, index=False
        )
    project.configure(
        data={"train": "history", "categorical": ["code"]}, online={"traffic": "recent"}
    )
    project.register(lambda frame: np.where(frame["code"] == expects, 0.95, 0.05))
    assert all(candidate.advantage < 0.05 for candidate in project.promote().candidates)


def test_the_positive_class_cannot_change_under_callers(project):
    project.setup().promote()
    with pytest.raises(InputError, match='gives the probability of "yes"'):
        project.configure(positive="no").promote()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"max_dept": 3}, 'no parameter "max_dept" .did you mean "max_depth"'),
        ({"subsample": 7}, "search.space: .*subsample"),
        ({"objective": "binary:hinge"}, "follows from the task"),
        ({"rate_drop": 0.1}, "rate_drop .* cannot be set"),
    ],
)
def test_a_bad_space_is_refused_before_training(project, space, message):
    before = project.setup(search={"space": space}).snapshot()
    with pytest.raises(InputError, match=message):
        project.promote()
    assert project.snapshot() == before


@pytest.mark.parametrize("task", ["binary", "ranking"])
@pytest.mark.slow
def test_shuffled_traffic_in_many_batches_gives_the_same_evidence_as_in_one(
    project, monkeypatch, task
):
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        frame, rng = customers(6000, seed, task), np.random.default_rng(seed)
        at = 1.7e9 + 3000 * (6000 * seed + np.arange(6000))
        frame.assign(user=rng.integers(300, size=750).repeat(8), at=at).sample(
            frac=1, random_state=0
        ).to_parquet(project.folder / name)
    settings = {"data": {"unit": "user", "time": "at"}, "online": {"segments": ["visits"]}}
    found = []
    for name in ("whole", "streamed"):
        project.configure(task, name=name, **settings).promote()
        found.append(load_evidence(Runs(project.store), project.state.latest.opened.run_id)[0])
        monkeypatch.setattr(formats, "BATCH_CELLS", 1000)
        monkeypatch.setattr(scratch, "CELLS_IN_MEMORY", 12_000)
    assert len(project.dataset.traffic) == 6
    assert np.allclose(found[0].tally.gains, found[1].tally.gains)
    assert np.allclose(found[0].blocks.totals, found[1].blocks.totals)


@pytest.mark.parametrize(
    ("task", "metric", "best"),
    [
        ("binary", "auc", max),
        ("multiclass", "average_precision", max),
        ("regression", "rmse", min),
        ("ranking", "ndcg@3", max),
    ],
)
def test_the_offline_metric_is_followed_in_its_own_direction(project, task, metric, best):
    result = project.setup(task, search={"metric": metric}).promote()
    assert result.candidates[0].offline == best(
        trial.data.metrics["offline"] for trial in project.trials()
    )
    assert result.metric == metric


@pytest.mark.slow
def test_only_trials_that_meet_every_constraint_are_staged(project):
    constraints = {"size_mb": 0.035, "auc": 0.8}
    result = project.setup(
        search={"trials": 24, "candidates": 4, "constraints": constraints}
    ).promote()
    measures = {trial.info.run_id: trial.data.metrics for trial in project.trials()}
    assert max(found["size_mb"] for found in measures.values()) > 0.035
    trials = [c for c in result.candidates if not c.blend]
    assert len(result.candidates) == 4
    assert all(
        measures[c.run_id]["size_mb"] <= 0.035 and measures[c.run_id]["auc"] >= 0.8 for c in trials
    )


def test_weights_decide_what_is_learned(project):
    frame = customers(2000, 0)
    upturned = frame.assign(y=frame["y"].map({"yes": "no", "no": "yes"}), w=0)
    project.setup(data={"weight": "w"}).write(
        "history.csv",
        pd.concat([upturned, upturned, frame.assign(w=2)]).sample(frac=1, random_state=0),
    )
    assert project.promote().outcome == "promoted"


def test_a_users_own_reward_is_used_within_its_declared_range(project):
    (project.folder / "money.py").write_text(
        "def profit(y, p):\n    return (p > 0.5) * (5 * y - 2)\n"
    )
    result = project.setup(online={"reward": "money:profit", "reward_range": [-2, 3]}).promote()
    assert (result.outcome, "money:profit" in result.reason) == ("promoted", True)
    with pytest.raises(InputError, match="gave 3, which is outside reward_range"):
        project.configure(online={"reward": "money:profit", "reward_range": [-2, 1]}).promote()


@pytest.mark.slow
def test_a_model_takes_dates_as_history_spelled_them_or_in_iso(project):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(
        np.random.default_rng(0).integers(900, size=2000), "D"
    )
    frame = pd.DataFrame(
        {"joined [day]": days.strftime("%d.%m.%Y"), "y": days.year > 2020, "n": range(2000)}
    )
    project.configure(data={"holdout": 0.3, "id": "n"}, online={"traffic": None}).write(
        "history.csv", frame
    )
    model = load_version(project.store, project.promote().production, project.folder / "model")
    cells = ["03.02.2020", "2020-02-03", pd.Timestamp("2020-02-03"), "2022-02-03"]
    early, *same, late = model.predict(pd.DataFrame({"joined [day]": cells}))
    assert same == [early] * 2
    assert early < 0.5 < late
