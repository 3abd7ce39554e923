"""Rolling rounds: each row is evidence once, and the winner's recipe ships on all rows."""

import datetime

import pandas as pd
import pytest

from harness.project import finish, truth, weak
from promotion.errors import InputError
from promotion.lifecycle import state
from promotion.lifecycle.records import Review
from promotion.models.training import Fit, Trainer
from promotion.registry.loading import load_version
from promotion.registry.packaging import load_packaged
from promotion.rounds import refresh
from promotion.rounds.machine import Machine
from promotion.rounds.notices import unsent
from promotion.rounds.runner import Runner
from promotion.rounds.status import history
from tests.rolling import SMALL, flipped, month

YES = Review(approved=True, version=None, by="a reviewer", why="")


def model_of(project, version):
    return load_packaged(project.store, project.versions()[version].run_id)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
@pytest.mark.slow
def test_every_task_ships_a_first_model_and_then_refreshes_it(growing, task):
    project = growing.start(task, search={"trials": 4, "candidates": 4}).project
    first, second = growing.promote(), growing.add().promote()
    assert (first.outcome, second.outcome, second.previous) == (
        "promoted",
        "refreshed",
        first.production,
    )
    assert second.candidates[0].observations == (113 if task == "ranking" else 900)
    assert len(second.candidates[-1].blend) == 3

    tags = growing.tags(second.production)
    (parent,) = (c.version for c in second.candidates if c.verdict == "refitted")
    assert parent == second.candidates[-1].version
    assert (tags["parent"], tags["verdict"], tags["trained_until"]) == (
        parent,
        "refreshed",
        "2024-05-29",
    )
    assert growing.tags(parent)["trained_until"] == "2024-04-29"
    assert model_of(project, second.production).recipe == model_of(project, parent).recipe
    assert [past.outcome for past in history(project.config).rounds] == ["promoted", "refreshed"]

    rows = month(9, task).astype({"day": str})
    served = load_version(project.store, second.production, project.folder / "model").predict(rows)
    assert (served == model_of(project, second.production).predict(rows)).all(axis=None)


@pytest.mark.slow
def test_too_few_new_rows_wait_and_change_nothing(growing):
    project = growing.start().project
    serving = growing.promote().production
    before = project.snapshot()
    assert "0 labelled rows have come since 2024-04-29" in growing.promote().reason
    result = growing.add(days=3).promote()
    assert (result.outcome, result.production) == ("waiting", serving)
    assert "They cover 3 of the 7 days" in result.reason
    blank = growing.rewrite(4, lambda frame: frame.assign(y=None)).promote()
    assert '900 without a label in "y"' in blank.reason
    assert project.snapshot() == before
    assert growing.rewrite(4, days=7).promote().outcome == "refreshed"


@pytest.mark.slow
def test_late_rows_are_learned_from_and_are_no_evidence(growing):
    project = growing.start().project
    growing.promote()
    late = month(1).iloc[:300].assign(city="Lima", y="yes", spend=lambda f: f["spend"] + 1e-3)
    project.write("landing/late.csv", late)
    assert growing.promote().outcome == "waiting"
    result = growing.add().promote()
    assert result.candidates[0].observations == 900
    assert model_of(project, result.production).predict(month(9).assign(city="Lima")).mean() > 0.8


@pytest.mark.slow
def test_labels_younger_than_the_delay_are_not_used_until_they_are_final(growing):
    growing.start(data={"label_delay": "30d"}).add(flipped)
    first = growing.promote()
    assert (first.outcome, growing.tags(first.production)["trained_until"]) == (
        "promoted",
        "2024-04-29",
    )
    second = growing.rewrite(4).add(flipped).promote()
    assert (second.outcome, growing.tags(second.production)["trained_until"]) == (
        "refreshed",
        "2024-05-29",
    )


@pytest.mark.slow
def test_a_row_dated_in_the_future_does_not_make_later_rows_old(growing):
    growing.start().project.write("landing/typo.csv", month(0)[:1].assign(day="2099-01-01"))
    growing.promote()
    assert growing.add().promote().outcome == "refreshed"


@pytest.mark.parametrize(("incumbent", "outcome"), [(weak, "promoted"), (truth, "kept")])
@pytest.mark.slow
def test_someone_elses_model_is_replaced_only_on_proof(growing, incumbent, outcome):
    until = datetime.date(2024, 4, 14)
    growing.start(online={"production_trained_until": until}).project.register(incumbent)
    result = growing.promote()
    assert (result.outcome, result.candidates[0].observations) == (outcome, 444)
    assert (result.production == "1") == (outcome == "kept")


@pytest.mark.slow
def test_without_refresh_only_proven_bytes_ship(growing):
    first = growing.start(online={"refresh": False}).promote()
    assert first.production in {candidate.version for candidate in first.candidates}
    growing.configure(search={"space": {"num_boost_round": 1}}, online={"refresh": False})
    assert growing.add().promote().outcome == "kept"


@pytest.mark.slow
def test_no_refresh_ships_when_production_is_proven_better(growing):
    serving = growing.start().promote().production
    result = growing.configure(search={"space": {"num_boost_round": 1}}).add().promote()
    assert (result.outcome, result.production) == ("kept", serving)
    assert "No candidate may ship" in result.reason


@pytest.mark.slow
def test_a_unit_with_few_values_is_pointed_out_and_lets_no_worse_model_through(growing):
    first = growing.start(data={"unit": "visits"}).promote()
    assert any('values of "visits"' in note for note in first.notes)
    growing.configure(data={"unit": "visits"}, search={"space": {"num_boost_round": 1}})
    assert growing.add().promote().production == first.production


@pytest.mark.slow
def test_a_refresh_that_is_proven_worse_than_its_predecessor_is_undone(growing, monkeypatch):
    first = growing.start().promote().production
    train = Trainer.train
    with monkeypatch.context() as patch:  # the refit on all rows, which no round tests, goes wrong
        spoiled = {"num_boost_round": 1}
        patch.setattr(Trainer, "refit", lambda self, given, *_: train(self, given))
        patch.setattr(Trainer, "train", lambda self, given: train(self, given | spoiled))
        patch.setattr(refresh, "check_refit", lambda *_: None)
        assert growing.add().promote().outcome == "refreshed"
    result = growing.configure(search={"space": spoiled}).add().promote()
    assert (result.outcome, result.production) == ("rolled_back", first)
    assert growing.promote().outcome == "waiting"
    assert growing.configure().add().promote().outcome == "refreshed"


def test_the_tested_model_ships_if_its_refit_fails(growing, monkeypatch):
    train = Trainer.train
    monkeypatch.setattr(Trainer, "refit", lambda self, given, *_: train(self, given))
    monkeypatch.setattr(Trainer, "train", lambda *_: Fit(0, 0, error="out of memory"))
    result = growing.start().promote()
    assert result.production in {candidate.version for candidate in result.candidates}
    assert "ships as tested, since its refit on all rows failed: out of memory" in result.reason


@pytest.mark.slow
def test_approval_notices_and_rollback_apply_to_a_refresh(growing):
    project = growing.start().project
    first = growing.promote().production
    assert (
        growing.configure(online={"approval": True}).add().promote().outcome == "awaiting_approval"
    )
    assert growing.add().promote().outcome == "awaiting_approval"
    machine = Machine(project.config)
    result = machine.review(YES)
    assert (result.outcome, growing.tags(result.production)["approval"]) == (
        "refreshed",
        "approved",
    )
    assert project.versions()[result.production].description.startswith("Refreshed.")
    assert unsent(machine.journal, project.config)[-1].subject.endswith("as a refresh")
    assert machine.roll_back().production == first
    assert growing.tags(result.production)["verdict"] == "rolled_back"


@pytest.mark.slow
def test_a_broken_month_is_held_stays_out_of_training_and_blocks_nothing(growing):
    project = growing.start().project
    serving = growing.promote().production
    held = growing.add(flipped).promote()
    assert (held.outcome, held.production) == ("awaiting_approval", serving)
    assert '"y" no longer follows from the features' in held.reason
    assert "run `promotion approve`" in held.next_step
    assert {(c.verdict, c.objection) for c in held.candidates} == {
        ("refitted", None),
        ("untested", None),
    }
    assert growing.promote() == held
    assert ("data_quality", "y") in [(alert.kind, alert.column) for alert in held.alerts]

    result = growing.add().promote()
    assert result.outcome == "refreshed"
    assert any("stay out of training" in note for note in result.notes)
    assert [past.outcome for past in history(project.config).rounds] == [
        "promoted",
        "kept",
        "refreshed",
    ]
    own = result.candidates[-1]  # after a held month, the recipe in production competes
    assert (own.trial, own.advantage) == (None, pytest.approx(0, abs=1e-9))
    rows = month(9)
    assert abs(model_of(project, result.production).predict(rows) - truth(rows)).mean() < 0.06

    corrected = growing.rewrite(4).add().promote()
    assert any("are in training again" in note for note in corrected.notes)
    assert corrected.candidates[0].observations == 900
    assert all(candidate.trial is not None for candidate in corrected.candidates)


@pytest.mark.slow
def test_an_approved_label_change_is_the_normal_from_then_on(growing):
    def in_cents(frame):
        return frame.assign(y=frame["y"] * 100)

    growing.start("regression").promote()
    assert '"y" is typically' in growing.add(in_cents).promote().reason
    approved = Machine(growing.project.config).review(YES)
    assert approved.outcome == "refreshed"
    assert "data_quality" not in [alert.kind for alert in approved.alerts]
    assert growing.add(in_cents).promote().outcome != "awaiting_approval"


@pytest.mark.slow
def test_a_warm_round_runs_a_quarter_of_the_trials_and_retries_the_last_candidates(growing):
    project = growing.start(search={"trials": 24}).project
    first = growing.promote()
    before = {run.info.run_id: run.data.params for run in project.trials()}
    growing.add().promote()
    after = [run.data.params for run in project.trials() if run.info.run_id not in before]
    assert (len(before), len(after)) == (24, 6)
    assert all(before[candidate.run_id] in after for candidate in first.candidates)


@pytest.mark.slow
def test_times_that_are_only_numbers_work_too(growing):
    def numbered(frame):
        return frame.assign(
            day=(frame["day"] - pd.Timestamp("2024-01-01")).dt.days * 1000 + frame.index
        )

    growing.start(months=0)
    for _ in range(3):
        growing.add(numbered)
    assert growing.promote().outcome == "promoted"
    assert growing.add(numbered, rows=40).promote().outcome == "waiting"
    assert growing.add(numbered).promote().outcome == "refreshed"


@pytest.mark.parametrize(
    ("data", "online", "message"),
    [
        ({"time": None}, {}, "needs data.time"),
        ({"holdout": 0.2}, {"refresh": True}, "online.refresh applies to rolling rounds"),
        ({"holdout": 0.2, "label_delay": "3d"}, {}, "data.label_delay applies to rolling rounds"),
        ({"holdout": "newest"}, {}, 'such as 0.2, or "new", and not newest'),
        ({"validation": "other.csv"}, {}, "remove data.validation"),
        ({}, {"margin": -0.1}, "negative online.margin"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(growing, data, online, message):
    with pytest.raises(InputError, match=message):
        growing.start(months=0, data=data, online=online).promote()


@pytest.mark.slow
@pytest.mark.full
def test_four_runs_at_once_make_one_refresh(growing, prefect_api):
    project = growing.start().project
    growing.promote()
    growing.add()
    runs = [project.start("promote", "--json", PREFECT_API_URL=prefect_api) for _ in range(4)]
    outcomes = {finish(run)[1].get("outcome") for run in runs}
    assert {"refreshed"} <= outcomes <= {"refreshed", "waiting"}
    assert (len(history(project.config).rounds), len(project.versions())) == (2, 6)


@pytest.mark.slow
@pytest.mark.full
def test_warm_rounds_keep_the_kernel_until_its_search_is_forgotten(growing, monkeypatch):
    monkeypatch.setattr(state, "REMEMBERED_SEARCHES", 2)

    def fit(points, targets, start):
        learners.add(growing.months)
        return start

    learners, config = set(), growing.start(search={"trials": 16}).project.config
    for _ in range(state.REMEMBERED_SEARCHES + 2):
        Machine(config, runner=Runner(fit_kernel=fit)).promote()
        growing.add()
    assert learners == {4, 5 + state.REMEMBERED_SEARCHES}


@pytest.mark.parametrize(("steps", "lowest", "highest"), [(1, -1, 1), (3, 1, 4), (256, 8, 11)])
@pytest.mark.slow
def test_the_finer_a_model_sees_time_the_more_it_follows_the_last_days(
    growing, steps, lowest, highest
):
    growing.start("regression", months=4, online={"min_days": 0})
    growing.rewrite(3, lambda rows: rows.assign(y=rows["y"] + 10 * (rows.index >= 660)))
    space = SMALL["space"] | {"time_steps": steps, "half_life": 0, "label_scale": "linear"}
    growing.configure(search={"space": space | {"calendar": False, "min_child_weight": 1}})
    machine = Machine(growing.project.config)
    machine.promote()
    model, rows = model_of(growing.project, machine.review(YES).production), month(5, "regression")
    assert lowest < (model.predict(rows) - rows["y"]).mean() < highest
