"""An anomalous period is told from one that is merely new."""

import numpy as np
import pandas as pd
import pytest

from promotion.lifecycle.anomalies import Check
from tests.data_quality.validating import get_span, list_messages, make_months, validate
from tests.rolling import START, flipped, month


def shuffle_labels(frame):
    return frame.assign(y=np.random.default_rng(0).permutation(frame["y"]))


def in_oslo(change):
    return lambda frame: frame.mask(frame["city"] == "Oslo", change(frame), axis=0)


def clear_last_week(frame):
    is_last_week = frame["day"] > frame["day"].max() - pd.Timedelta(days=7)
    return frame.assign(y=frame["y"].mask(is_last_week, 0.0 if frame["y"].dtype == float else "no"))


def rescale_visits(frame):
    return frame.assign(visits=frame["visits"] * 1000)


def leak_into_spend(frame):
    return frame.assign(spend=frame["spend"].abs() * np.where(frame["y"] == "yes", 1, -1))


@pytest.mark.parametrize(
    ("task", "inject_fault", "expected"),
    [
        ("binary", flipped, '"y" no longer follows from the features'),
        ("binary", lambda f: pd.concat([f[:600], flipped(f[600:])]), '"y" no longer follows'),
        ("multiclass", shuffle_labels, '"y" no longer follows'),
        ("regression", shuffle_labels, '"y" no longer follows'),
        ("binary", lambda f: f.assign(y="no"), "% of rows, against"),
        ("binary", lambda f: f.assign(y=f["y"].where(f.index % 2 == 0)), '"y" is empty in 50%'),
        ("regression", lambda f: f.assign(y=f["y"] + 10), '"y" has its middle half at'),
        ("regression", lambda f: f.assign(y=f["y"] * 100), '"y" is typically'),
        ("binary", clear_last_week, "% of rows"),
        ("regression", clear_last_week, '"y" is '),
        ("binary", in_oslo(flipped), 'where "city" is "oslo"'),
        ("binary", in_oslo(lambda f: f.assign(y="no")), 'where "city" is "oslo"'),
        ("regression", in_oslo(lambda f: f.assign(y=f["y"] * 100)), 'where "city" is "oslo"'),
        ("regression", in_oslo(lambda f: f.assign(y=-f["y"])), 'where "city" is "oslo"'),
    ],
)
def test_a_label_fault_holds_the_period(task, inject_fault, expected):
    months = make_months(5, task)
    assert list_messages(validate(months, task)[0]) == []
    report, _ = validate([*months[:4], inject_fault(months[4])], task)
    assert expected in report.label_anomaly


@pytest.mark.parametrize("day_count", [3, 7])
def test_last_days_without_a_rare_class_hold_the_period(day_count):
    def make_rare(frame):
        draws = np.random.default_rng(frame["visits"].sum()).random(len(frame))
        return frame.assign(y=np.where(draws < 0.08, "yes", "no"))

    months = [make_rare(month(index, rows=2700)) for index in range(5)]
    assert validate(months)[0].label_anomaly is None
    is_last = months[4]["day"] > months[4]["day"].max() - pd.Timedelta(days=day_count)
    months[4].loc[is_last, "y"] = "no"
    assert validate(months)[0].label_anomaly


@pytest.mark.parametrize(
    ("inject_fault", "column", "check", "expected"),
    [
        (rescale_visits, "visits", Check.RESCALED, "is typically 3000"),
        (lambda f: f.assign(spend=f["spend"] / 100), "spend", Check.RESCALED, "is typically 0.00"),
        (lambda f: f.assign(spend=f["spend"] + 2), "spend", Check.SHIFTED, "its middle half at"),
        (lambda f: f.assign(spend=0.0), "spend", Check.SHIFTED, "is 0 in 100% of rows"),
        (lambda f: f.assign(spend=np.nan), "spend", Check.EMPTY, "is empty in 100% of rows"),
        (lambda f: f.assign(city="EU-" + f["city"]), "city", Check.RECODED, "never seen"),
        (lambda f: f.replace({"city": {"Oslo": "OSL"}}), "city", Check.RECODED, "never seen"),
        (lambda f: f.assign(city="Oslo"), "city", Check.RECODED, 'is "oslo" in 100%'),
        (leak_into_spend, "spend", Check.LEAK, "has started to leak the label"),
        (lambda f: f.assign(spend=f["spend"].where(f["y"] == "no")), "spend", Check.LEAK, "leak"),
        (lambda f: f.assign(city=np.where(f["y"] == "no", "Oslo", "東京")), "city", Check.LEAK, ""),
    ],
)
def test_a_feature_fault_is_masked_and_holds_nothing(inject_fault, column, check, expected):
    months = make_months(5)
    report, parsed = validate([*months[:4], inject_fault(months[4])])
    (anomaly,) = report.anomalies
    assert (anomaly.column, anomaly.check) == (column, check)
    assert expected in anomaly.message
    history, new_rows = parsed.split(report.window)
    assert history.features[column].notna().mean() > 0.9
    assert new_rows.features[column].isna().all()
    assert new_rows.table.cells[column].null_count == len(new_rows)


def test_only_the_rows_from_about_the_onset_are_masked():
    months = make_months(5)
    months[4] = pd.concat([months[4][:690], rescale_visits(months[4][690:])])
    report, parsed = validate(months)
    visits = parsed.split(report.window)[1].features["visits"]
    assert visits[690:].isna().all()
    assert visits[:400].notna().all()


@pytest.mark.parametrize("nonzero_share", [0.2, 0.02])
def test_a_sparse_signed_feature_is_checked_for_its_units(nonzero_share):
    def add_fee(index, factor):
        generator = np.random.default_rng(index)
        fees = generator.gamma(4, 10, 900) * generator.choice([1, -1], 900, p=[0.98, 0.02])
        return month(index).assign(fee=factor * fees * (generator.random(900) < nonzero_share))

    history = [add_fee(index, 1) for index in range(4)]
    assert validate([*history, add_fee(4, 1)])[0].anomalies == ()
    assert [a.column for a in validate([*history, add_fee(4, 100)])[0].anomalies] == ["fee"]


def test_trends_seasons_and_calendar_columns_are_not_anomalies():
    def make_drifting_month(index):
        frame = month(index, "regression")
        days = (frame["day"] - START).dt.days
        season = 10 * np.sin(days / 58) + np.random.default_rng(index).normal(size=len(frame))
        dates = frame["day"].dt
        calendar = {"month": dates.month_name(), "year": dates.year, "ordinal": dates.day_of_year}
        return frame.assign(y=frame["y"] + days / 60, warmth=season, number=dates.month, **calendar)

    months = [make_drifting_month(index) for index in range(15)]
    for count in range(4, 16):
        assert list_messages(validate(months[:count], "regression")[0]) == []


@pytest.mark.parametrize(("day_count", "is_masked"), [(25, False), (0.1, True)])
def test_a_new_season_comes_gradually_and_a_fault_at_once(day_count, is_masked):
    def add_warmth(index):
        frame = month(index)
        days = (frame["day"] - START).dt.days - 120
        weather = np.sin(days / 1.5) + np.random.default_rng(index).normal(0, 0.3, len(frame))
        return frame.assign(warmth=weather + 4 * (days / day_count).clip(0, 1))

    assert bool(validate([add_warmth(index) for index in range(5)])[0].anomalies) == is_masked


def test_a_campaign_and_new_stores_are_not_anomalies():
    months = [frame.assign(store=frame.index % 20) for frame in make_months(5)]
    campaign = month(14, rows=3000, days=7).assign(city="Lima", store=lambda f: 20 + f.index % 40)
    campaign["day"] -= pd.Timedelta(days=30 * 10 - 23)
    months[4] = pd.concat([months[4], campaign])
    assert list_messages(validate(months)[0]) == []


def validate_in_turn(months, first_index):
    """Validate each month from `first_index` on, as consecutive rounds do."""
    anomalies = ()
    for count in range(first_index + 1, len(months) + 1):
        report, parsed = validate(months[:count], stored=anomalies)
        anomalies = report.anomalies
    return report, parsed


def test_a_change_that_persists_masks_the_older_rows_instead():
    months = make_months(9)
    months[5:] = map(rescale_visits, months[5:])
    assert len(validate_in_turn(months[:7], 5)[0].window.masks) == 2
    for count in (8, 9):
        report, parsed = validate_in_turn(months[:count], 5)
        history, new_rows = parsed.split(report.window)
        assert new_rows.features["visits"].notna().all()
        assert history.features["visits"].count() == 900 * (count - 7)
        assert history.features["visits"].median() == 3000
    assert list_messages(report) == []


def test_a_leak_and_a_label_fault_never_become_normal():
    months = make_months(9)
    report, _ = validate_in_turn([*months[:5], *map(leak_into_spend, months[5:])], 5)
    assert [mask.until for mask in report.window.masks] == [get_span(i)[1] for i in range(5, 9)]
    report, _ = validate_in_turn([*months[:5], *map(flipped, months[5:])], 5)
    assert report.window.left_out == tuple(map(get_span, range(5, 8)))
    assert report.label_anomaly


@pytest.mark.parametrize("inject_fault", [flipped, rescale_visits])
@pytest.mark.parametrize("first_row_count", [0, 400])
def test_a_stored_anomaly_outlasts_its_reference_and_ends_with_a_correction(
    inject_fault, first_row_count
):
    months = make_months(7)
    faulty = inject_fault(months[3])
    stored = validate([*months[:3], faulty])[0].anomalies
    assert stored
    # Retention has deleted the earlier rows, and a late row has changed the period's digest.
    retained = [months[2][:first_row_count], faulty, faulty[:1].assign(spend=0.123), *months[4:]]
    assert validate(retained, stored=stored, new_index=6)[0].anomalies == stored
    assert validate(months, stored=stored)[0].anomalies == ()
