import pandas as pd
import pytest

from promotion.errors import InputError
from promotion.models.training import Trainer
from promotion.rounds.backtest import backtest
from promotion.rounds.runner import Runner
from tests.rolling import flipped


def replay(project, every="30d"):
    return backtest(project.config, every, Runner(), lambda *_: None)


@pytest.mark.slow
def test_it_refuses_a_bad_month_that_ruins_retraining_and_writes_nothing(growing):
    project = growing.start(months=7).add(flipped, rows=2700).add().project
    before = project.snapshot()
    status, found = project.run("backtest", "--every", "30d")
    outcomes = [period["outcome"] for period in found["periods"]]
    assert (status, outcomes[0], outcomes[1]) == (0, "promoted", "refreshed")
    assert "awaiting_approval" in outcomes
    assert found["periods"][-1]["loss"] < 0.9 * found["periods"][-1]["retrained"]
    assert "This config" in (project.folder / "churn-backtest.svg").read_text()
    assert project.snapshot() == before


@pytest.mark.slow
def test_no_row_from_the_future_reaches_any_training(growing, monkeypatch):
    latest, make = [], Trainer.__init__

    def spy(self, config, dataset, threads):
        latest.append(max(rows.times.values.max() for rows in (dataset.validation, dataset.sample)))
        make(self, config, dataset, threads)

    monkeypatch.setattr(Trainer, "__init__", spy)
    periods = replay(growing.start("regression", months=5).project).periods
    starts = [pd.Timestamp(period.start) for period in periods]
    last_days = sorted({pd.Timestamp(time, unit="s") for time in latest})
    assert len(starts) == 3
    assert last_days == [start - pd.Timedelta(days=1) for start in starts]


@pytest.mark.parametrize(
    ("data", "every", "message"),
    [
        ({}, "monthly", 'write a duration such as "30d"'),
        ({"holdout": 0.2}, "30d", 'set data.holdout = "new"'),
    ],
)
def test_what_cannot_be_replayed_is_refused(growing, data, every, message):
    with pytest.raises(InputError, match=message):
        replay(growing.start(data=data).project, every)
