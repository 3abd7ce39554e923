"""The figures of a report, against scikit-learn on the predictions that a reviewer can ask for."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

import promotion
from harness.project import customers, truth, weak
from promotion.errors import InputError
from promotion.registry.evidence import ASSESSMENT, parse_assessment
from promotion.registry.runs import Runs
from promotion.report.measures import drift
from promotion.rounds import assessing
from promotion.rounds.predictions import write_predictions


def assessed(project):
    run_id = project.state.latest.opened.run_id
    return parse_assessment(Runs(project.store).read(run_id, ASSESSMENT))


def predicted(project):
    write_predictions(project.config, None, str(path := project.folder / "predictions.csv"))
    return pd.read_csv(path)


def conditions(page):
    return {name: mark for mark, name in re.findall(r">([\w ]+)</b>\s*<span>(.*?) <span", page)}


@pytest.mark.slow
def test_scores_decisions_and_calibration_are_those_of_the_rows(project):
    project.setup(online={"segments": ["city"], "decision": {"threshold": 0.55}}).register(weak)
    project.write("recent.csv", customers(2000, 1).assign(visits=lambda f: f["visits"] + 2))
    result, rows = project.promote(), predicted(project)
    winner = next(c for c in result.candidates if c.verdict == "promoted")
    y, both = rows["y"] == "yes", (rows["baseline"], rows[f"version_{winner.version}"])
    old, new = (metrics.log_loss(y, own) for own in both)
    assert (winner.baseline_score, winner.score) == pytest.approx((old, new))
    assert f"{1 - new / old:.1%} better than version 1: log_loss {new:.4f}" in project.report()

    found = assessed(project)
    decisions = {row.segment: row for row in found.behaviour.decisions}
    for name, where in ("", y | ~y), ('city is "Oslo"', rows["city"] == "Oslo"):
        flags = [own[where] >= 0.55 for own in both]
        assert (decisions[name].rows, decisions[name].flips) == (
            where.sum(),
            (flags[0] != flags[1]).sum(),
        )
        assert decisions[name].precision == pytest.approx(
            [metrics.precision_score(y[where], own) for own in flags]
        )
        assert decisions[name].recall == pytest.approx(
            [metrics.recall_score(y[where], own) for own in flags]
        )
    observed, _ = calibration_curve(y, both[1], n_bins=10, strategy="quantile")
    assert found.behaviour.calibration[1].observed == pytest.approx(observed)
    assert [row.column for row in found.features.drift if row.share > 0.15] == ["visits"]
    shares = found.features.candidates[winner.version]
    assert max(shares, key=shares.get) == "spend"
    assert set(conditions(project.report()).values()) == {"Passed"}
    assert "history.csv" in project.report()

    replayed = promotion.replay(project.path)
    assert (replayed.winner, replayed.reason) == (winner.version, result.reason)
    assert replayed.candidates == result.candidates
    with pytest.raises(InputError, match='no round "nothing"'):
        promotion.replay(project.path, "nothing")
    project.write("recent.csv", customers(2000, 2))
    with pytest.raises(InputError, match="is not what round"):
        predicted(project)


@pytest.mark.parametrize(
    ("task", "curves", "decides"),
    [("multiclass", 2, True), ("regression", 2, False), ("ranking", 0, True)],
)
@pytest.mark.slow
def test_every_task_is_reviewed_on_a_sample_of_fixed_size(
    project, monkeypatch, task, curves, decides
):
    monkeypatch.setattr(assessing, "ROWS", 1000)
    project.setup(task, rows=4000).promote()
    seen = assessed(project).behaviour
    assert 800 < seen.rows < 1200
    assert (len(seen.calibration), bool(seen.decisions)) == (curves, decides)
    for overall in seen.decisions:
        assert overall.recall[1] > overall.recall[0] + 0.1
    assert len(predicted(project)) == 4000
    assert not re.search(r"\bmae\b", project.report().partition("<details>")[0])


def test_a_kept_round_shows_which_condition_failed_and_what_to_do(project):
    project.setup().register(truth)
    result = project.promote()
    assert conditions(project.report())["Its lead is too large to be luck"] == "Failed"
    assert "Version 1 is in production now" in project.report()
    assert result.next_step.partition("`")[0] in project.report()


@pytest.mark.slow
def test_a_refresh_shows_production_over_time_and_replays(growing):
    growing.start().promote()
    for _ in range(2):
        result = growing.add().promote()
    project = growing.project
    assert re.search("Production over time.*>Refreshed<", project.report(), re.DOTALL)
    assert "The features whose importance changed most" in project.report()
    assert conditions(project.report())["It is not proven worse than version 6"] == "Passed"
    assert promotion.replay(project.path).winner == project.state.latest.parent
    assert len(predicted(project)) == result.candidates[0].observations


@pytest.mark.slow
def test_a_live_round_is_reviewed_while_it_waits(live):
    live.start(online={"min_days": 7})
    ids = live.send(500)
    assert live.look().outcome == "waiting"
    found, rows = assessed(live.project), predicted(live.project)
    assert found.behaviour.decisions[0].rows == 500
    assert found.features.candidates.keys() == {"2", "3"}
    assert (list(rows["request_id"]), set(rows["label"])) == (list(ids), {"yes", "no"})
    assert f"log_loss {metrics.log_loss(rows['label'], rows['version_2']):.4f}"[9:] in (
        live.project.report()
    )
    assert "A round awaits traffic" in live.project.dashboard


def test_drift_is_the_share_of_rows_that_moved():
    rng = np.random.default_rng(0)
    history = pd.DataFrame({"same": rng.random(5000), "gone": rng.random(5000)})
    history["kind"] = pd.Categorical(rng.choice(["a", "b"], 5000))
    traffic = history.sample(frac=1, random_state=0, ignore_index=True)
    traffic.loc[:1999, "gone"] = np.nan
    traffic["kind"] = pd.Categorical(rng.choice(["a", "b"], 5000, p=[0.8, 0.2]))
    found = {row.column: row for row in drift(history, traffic)}
    assert {name: row.share for name, row in found.items()} == pytest.approx(
        {"gone": 0.4, "kind": 0.3, "same": 0}, abs=0.02
    )
    assert (found["gone"].history, found["gone"].traffic) == ("0% empty", "40% empty")
