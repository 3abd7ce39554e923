import numpy as np
import pandas as pd
import pytest

from harness.project import customers
from tests.flows.test_cli import invoke


def init(project, frame, *options):
    project.write("export.csv", frame)
    done = invoke(project, "init", str(project.folder / "export.csv"), *options)
    assert done.exit_code == 0, done.output
    return project.config


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
@pytest.mark.slow
def test_the_config_it_writes_is_enough_for_a_round(project, task):
    config = init(project, customers(3000, 0, task), "--label", "y")
    assert (config.task, config.data.holdout, config.data.ignore) == (task, 0.2, ())
    project.path.write_text(project.path.read_text() + "[search]\ntrials = 2\n")
    assert project.promote().outcome == "promoted"


def test_proposes_time_unit_and_id_columns_and_the_rarer_class(project):
    frame = customers(1000, 0).assign(
        y=lambda f: np.where(f["spend"].fillna(0) + f["visits"] > 5, 'le"ft', "stayed"),
        row=range(1000),
        customer_id=np.arange(1000) % 100,
        birth_date="1980-01-31",
        seen=pd.date_range("2024-01-01", periods=1000, freq="h"),
    )
    config = init(project, frame, "--label", "Y")
    assert (config.data.time, config.data.unit, config.data.id) == ("seen", "customer_id", "row")
    assert config.rolling
    assert (config.label, config.positive) == ("y", 'le"ft')


def test_a_few_invalid_values_hide_neither_the_time_nor_a_number(project):
    frame = customers(1000, 0).assign(day=pd.date_range("2024-01-01", periods=1000)).astype(str)
    frame.loc[[3, 4], "day"] = ["", "pending"]
    frame.loc[5, "spend"] = "#VALUE!"
    config = init(project, frame, "--label", "y")
    assert (config.rolling, config.data.time) == (True, "day")


def test_points_out_columns_that_give_the_label_away(project):
    frame = customers(1000, 0)
    refund = np.where(frame["y"] == "yes", np.random.default_rng(0).random(1000), np.nan)
    assert init(project, frame.assign(refund=refund), "--label", "y").data.ignore == ("refund",)
    project.path.unlink()
    parts = frame.assign(a=frame["visits"] ** 2, b=np.random.default_rng(0).poisson(90, 1000))
    assert init(project, parts.assign(y=parts["a"] + parts["b"]), "--label", "y").data.ignore == (
        "a",
        "b",
    )


def test_never_overwrites_and_names_a_wrong_label(project):
    before = project.setup().path.read_text()
    history = str(project.folder / "history.csv")
    assert "exists already" in invoke(project, "init", history, "--label", "y").stderr
    assert project.path.read_text() == before
    project.path.unlink()
    assert 'did you mean "spend"' in invoke(project, "init", history, "--label", "spent").stderr
    assert not project.path.exists()


def bookings(rows=3000):
    rng = np.random.default_rng(0)
    lead, nights = rng.integers(5, 200, rows), rng.integers(1, 9, rows)
    arrival = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(600, size=rows), "D")
    cancelled = rng.random(rows) < 0.37
    changed = arrival + pd.to_timedelta(np.where(cancelled, -rng.integers(1, lead), nights), "D")
    return pd.DataFrame({"lead": lead, "nights": nights, "y": cancelled * 1}), arrival, changed


@pytest.mark.parametrize(
    ("others", "time"),
    [
        (lambda at, lead: {"arrival": at}, "arrival"),
        (lambda at, lead: {"booked": at - pd.to_timedelta(lead, "D")}, "booked"),
        (lambda at, lead: {"a_year": at.year, "a_month": at.month_name(), "a_day": at.day}, None),
    ],
)
def test_a_date_that_is_set_with_the_outcome_is_neither_the_time_nor_a_feature(
    project, others, time
):
    frame, arrival, changed = bookings()
    frame = frame.assign(**others(arrival, frame["lead"].to_numpy()), status_date=changed)
    config = init(project, frame.sort_values("status_date"), "--label", "y")
    assert (config.data.time, config.data.ignore) == (time, ("status_date",))


def test_where_no_name_tells_which_date_is_to_blame_both_are_flagged(project):
    frame, arrival, changed = bookings()
    config = init(project, frame.assign(a=arrival, b=changed), "--label", "y")
    assert (config.data.time, config.data.ignore) == (None, ("a", "b"))


def test_a_trend_does_not_make_the_time_a_giveaway(project):
    days = pd.date_range("2024-01-01", periods=1000)
    frame = pd.DataFrame({"date": days.strftime("%Y%m%dT000000"), "x": np.arange(1000) % 7})
    config = init(project, frame.assign(y=np.arange(1000) + frame["x"] / 2), "--label", "y")
    assert (config.data.time, config.data.ignore) == ("date", ())
