import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_absolute_error, ndcg_score

import promotion
from harness.project import customers, weak
from harness.scenarios import NULL, WINNER, dates
from promotion.errors import InputError
from promotion.registry.packaging import load_packaged


def table(rows=2800, seed=0):
    rng = np.random.default_rng(seed)
    odds = rng.normal(0, 1.5, rows)
    models = {
        "old": expit(odds / 4),
        "new": expit(odds),
        "bad": expit(odds + rng.normal(0, 3, rows)),
    }
    labels = (rng.random(rows) < expit(odds)) * 1
    return pd.DataFrame(models | {"y": labels, "day": dates([rows // 28] * 28)})


def compare(frame, **options):
    given = {"task": "binary", "label": "y", "production": "old", "challengers": ["bad", "new"]}
    return promotion.compare(frame, **given | options)


def test_it_names_the_winner_and_reports_on_every_challenger():
    result = compare(frame := table(), time="day")
    bad, new = result.candidates
    assert (result.winner, bad.verdict, new.verdict, new.name) == (
        "new",
        "worse",
        "promoted",
        "new",
    )
    assert new.advantage == pytest.approx(
        log_loss(frame.y, frame.old) - log_loss(frame.y, frame.new)
    )
    assert result.reason.startswith('"new" is proven better than "old"')


def test_it_needs_neither_mlflow_nor_xgboost():
    code = "import promotion, sys; promotion.compare; print({'mlflow', 'xgboost'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_it_finds_what_a_round_finds(project):
    traffic = customers(2000, 1).assign(
        old=weak, w=np.arange(2000) % 3, customer_id=np.arange(2000) % 500
    )
    traffic.loc[::11, "y"] = None
    project.setup(data={"weight": "w"}, online={"baseline": "old"}).write("recent.csv", traffic)
    project.write("history.csv", customers(2000, 0).assign(w=1))
    round = project.promote()
    models = {c.version: load_packaged(project.store, c.run_id) for c in round.candidates}
    frame = traffic.assign(**{version: model.predict(traffic) for version, model in models.items()})
    found = compare(frame, challengers=list(models), weight="w")
    assert found.winner == round.production
    assert [c.lower for c in found.candidates] == pytest.approx([c.lower for c in round.candidates])
    assert found.reason.split("rows (")[1] == round.reason.split("rows (")[1]


@pytest.mark.parametrize(
    "respelled",
    [
        lambda f: f.sample(frac=1, random_state=0),
        lambda f: f.assign(y=f.y.map({1: "Yes", 0: "no"})),
        lambda f: f.assign(y=f.y.astype(bool)),
        lambda f: f.assign(y=f.y.astype("category")),
        lambda f: f.convert_dtypes(),
        lambda f: f.assign(day=f.day.dt.strftime("%d/%m/%Y")),
        lambda f: f.assign(day=f.day.dt.date),
        lambda f: f.assign(day=f.day.dt.to_period("D")),
        lambda f: f.assign(day=f.day.dt.day),
        lambda f: f.assign(day=f.day.dt.tz_localize("UTC"), other=[{}, 1] * 1400),
        lambda f: f.set_index("day"),
        lambda f: f.astype(str),
        lambda f: f.assign(band=pd.cut(f.new, 4), wait=f.day - f.day.min()),
        lambda f: pd.concat([f] * 3),
    ],
)
def test_the_same_table_in_another_form_gives_the_same_result(respelled):
    assert compare(respelled(table()), time="day").reason == compare(table(), time="day").reason
    assert "spans only 28 days" in compare(respelled(table()), time="day", min_days=30).reason


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f, {"label": "Why"}, 'no column "Why"'),
        (lambda f: f, {"challengers": ["nwe"]}, 'no column "nwe" .did you mean "new"'),
        (lambda f: f, {"challengers": []}, "1 to 128 challengers"),
        (lambda f: f, {"alpah": 0.1}, 'no setting "alpah" .did you mean "alpha"'),
        (lambda f: f, {"alpha": 2}, "alpha = 2"),
        (lambda f: f, {"task": "ranking"}, "needs group"),
        (lambda f: f, {"challengers": ["y"]}, "cannot also be a prediction"),
        (lambda f: f, {"label": pd.Series([1])}, "not a Series"),
        (lambda f: f, {"challengers": ["day"]}, "is not a number"),
        (lambda f: f.assign(y=f.day - f.day.min()), {"task": "regression"}, "is not a number"),
        (lambda f: f[:0], {}, "no rows"),
        (lambda f: f.to_dict(), {}, "must be a pandas DataFrame"),
        (lambda f: f.assign(y=None), {}, "no row has a label"),
        (lambda f: f.assign(new=f.new * 100), {}, '"new": .* is not a probability'),
        (lambda f: f.assign(old=f.old.round()), {}, "hard classes"),
        (lambda f: f.assign(old=f.old.shift()), {}, "not finite"),
        (lambda f: f.assign(w=0), {"weight": "w"}, "none counts"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, options, message):
    with pytest.raises(InputError, match=message):
        compare(change(table()), **options)


def test_one_missing_prediction_blocks_its_challenger():
    result = compare(table().assign(new=lambda f: f.new.shift()), time="day")
    assert (result.winner, result.candidates[1].verdict) == (None, "blocked")


def test_multiclass_takes_a_column_for_each_class_or_a_column_of_lists():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, (2000, 3))
    old, new = softmax(odds / 5, axis=1), softmax(odds, axis=1)
    labels = np.array(list("abc"))[(odds + rng.gumbel(size=odds.shape)).argmax(axis=1)]
    frame = pd.DataFrame(np.hstack([old, new]), columns=list("ABCDEF"))
    frame = frame.assign(y=labels, old=list(old), new=list(new))
    lists = compare(frame, task="multiclass", challengers="new")
    columns = compare(
        frame, task="multiclass", production=list("ABC"), challengers={"new": list("DEF")}
    )
    assert lists.winner == columns.winner == "new"
    assert lists.candidates == columns.candidates
    assert lists.candidates[0].advantage == pytest.approx(
        log_loss(labels, old) - log_loss(labels, new)
    )


def ranked(seed=0):
    rng = np.random.default_rng(seed)
    grades, noise = rng.integers(2, size=(600, 8)), rng.normal(size=(2, 600, 8))
    scores = {"old": grades + 2 * noise[0], "new": grades + noise[1] / 2, "y": grades}
    return pd.DataFrame({k: v.ravel() for k, v in scores.items()} | {"q": np.arange(4800) // 8})


def test_ranking_counts_queries_and_leaves_unjudged_documents_out():
    frame, options = ranked(), {"task": "ranking", "challengers": "new", "group": "q"}
    new = compare(frame, **options).candidates[0]
    old, better = (
        ndcg_score(*frame[["y", m]].T.to_numpy().reshape(2, 600, 8)) for m in ("old", "new")
    )
    assert (new.verdict, new.observations) == ("promoted", 600)
    assert new.advantage == pytest.approx(better - old)
    unjudged = frame.assign(y=np.nan, old=-9.0, new=-9.0)
    assert compare(pd.concat([frame, unjudged]), **options).candidates == (new,)
    assert "sign reversed" in compare(frame.assign(old=-frame.new), **options).reason


@settings(max_examples=15)
@given(st.integers(0, 10_000))
def test_a_weight_counts_as_that_many_rows(seed):
    frame = table(280, seed).assign(w=np.random.default_rng(seed).integers(4, size=280))
    weighted = compare(frame, task="regression", weight="w").candidates[1].advantage
    copies = frame.loc[frame.index.repeat(frame.w)]
    assert weighted == pytest.approx(
        mean_absolute_error(copies.y, copies.old) - mean_absolute_error(copies.y, copies.new)
    )


@pytest.mark.parametrize(
    "columns",
    [
        lambda at: {"when": at},
        lambda at: {"event_time": at.astype("int64") // 10**6},
        lambda at: {"date": at.dt.strftime("%Y%m%d").astype(int)},
        lambda at: {"Booked": at.dt.strftime("%d/%m/%Y %H:%M")},
        lambda at: {"day": at.dt.day, "month": 3},
        lambda at: {"ts": at.astype(str).mask(at.index == 7, "unknown")},
        lambda at: {"at": at, "loaded_on": "2026-04-01", "signed_up": table().day.to_numpy()[::-1]},
    ],
)
def test_a_column_that_is_plainly_the_time_gives_the_days(columns):
    frame = table().drop(columns="day")
    at = pd.Series(dates([1400, 1400]))
    result = compare(frame.assign(**columns(at)).sample(frac=1, random_state=0))
    assert result.winner is None
    assert "spans only 2 days" in result.reason
    assert "Days are read from" in result.reason


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"birth_date": np.resize(dates([1] * 900), 2800)},
        {"time": np.resize(["08:30", "17:15"], 2800)},
        {"day": np.arange(2800) % 7},
        {"region_id": np.arange(2800) % 5, "id": np.arange(2800)},
    ],
)
def test_without_one_the_verdict_says_that_rows_are_taken_as_independent(columns):
    result = compare(table().drop(columns="day").assign(**columns))
    assert result.winner == "new"
    assert result.reason.endswith("so rows are taken as independent.")


@pytest.mark.parametrize("name", ["customer_id", "User", "householdId", "who"])
def test_a_repeating_id_counts_once_whatever_it_is_called(name):
    """150 customers are too few to prove this gain, however often each comes back."""
    few = table(168, seed=3)[:150].assign(old=lambda f: 0.7 * f.new + 0.15, bad=0.5)
    repeated = pd.concat([few] * 40).assign(day=dates([200] * 30))
    assert compare(repeated, time="day").winner == "new"
    result = compare(repeated.assign(**{name: "c" + repeated.index.astype(str)}), time="day")
    assert result.winner is None
    assert f'once rows with the same "{name}" count as one' in result.reason


def test_an_id_that_all_guests_share_does_not_stop_a_clear_winner():
    ids = np.where(np.arange(2800) % 2, 0, np.arange(2800) // 4)
    assert compare(table().assign(user_id=ids), time="day").winner == "new"


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.integers(1, 60))
def test_an_inferred_column_never_makes_the_gate_laxer(seed, days):
    rng = np.random.default_rng(seed)
    frame = table(seed=seed).drop(columns="day")
    frame["new"] = np.where(rng.random(20).repeat(140) < 0.3, frame.bad, frame.new)
    more = frame.assign(date=rng.choice(dates([1] * days), 2800), user=rng.zipf(1.3, 2800))
    assert compare(more).winner in (None, compare(frame).winner)


@pytest.mark.parametrize(
    ("name", "suspicion"),
    [
        ("negatives unlabelled", "which ones are missing depends on the predictions"),
        ("inverted incumbent", "the other class's probability"),
        ("incumbent's classes in another order", 'seem to be for "low", "mid", "high"'),
        ("incumbent in logs", "another scale"),
    ],
)
def test_a_proof_in_doubt_is_held_and_says_why(name, suspicion):
    result = NULL[name].compare(np.random.default_rng(0))
    assert (result.winner, [c.verdict for c in result.candidates].count("held")) == (None, 1)
    assert suspicion in result.reason


def test_a_baseline_far_worse_than_a_constant_is_suspect():
    frame = table().assign(y=lambda f: f.new + f.y / 10, old=lambda f: 100 * f.new)
    assert "far worse than a constant" in compare(frame, task="regression", time="day").reason


def test_labels_that_go_missing_unseen_by_weak_models_are_doubted_too():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 0.02, 28_000)
    labels = (rng.random(28_000) < expit(odds)) * 1.0
    labels[(labels == 0) & (rng.random(28_000) < 0.3)] = np.nan
    frame = pd.DataFrame({"y": labels, "old": expit(odds), "new": expit(odds + 0.3)})
    assert "one outcome going missing" in compare(frame, challengers="new").reason


def test_days_that_have_no_labels_yet_raise_no_doubt():
    frame = table()
    frame.loc[frame.day > "2026-03-20", ["y", "old", "new"]] = np.nan, 0.9, 0.99
    assert compare(frame, time="day").winner == "new"


def test_selective_gaps_too_few_to_matter_raise_no_doubt():
    assert compare(table().assign(y=lambda f: f.y.mask(f.new > 0.97)), time="day").winner == "new"


def test_history_lets_a_regressor_win_sooner_unless_it_shows_a_disaster():
    rng = np.random.default_rng(0)
    level = rng.uniform(0, 1000, 20_000)
    frame = pd.DataFrame({"y": level + rng.normal(0, 3, 20_000), "old": level + 4, "new": level})
    traffic, history = frame[:700], frame[700:].copy()
    options = {"task": "regression", "challengers": "new"}
    assert compare(traffic, **options).winner is None
    assert compare(traffic, history=history[:50], **options).winner is None
    assert compare(traffic, history=history, **options).winner == "new"
    history.iloc[::1000, 2] += 5000
    assert compare(traffic, history=history, **options).winner is None


def test_one_outlying_label_changes_no_bound():
    predictions, columns = WINNER["regression with an outlying label"].draw(
        np.random.default_rng(0)
    )
    frame = pd.DataFrame({"old": predictions[0], "new": predictions[1], "y": columns["y"]})
    lowers = [
        compare(f, task="regression", challengers="new").candidates[0].lower
        for f in (frame, frame.assign(y=frame.y.clip(upper=2000)))
    ]
    assert lowers[0] == pytest.approx(lowers[1])


def test_a_ranker_that_puts_unlabelled_documents_on_top_is_held():
    frame = ranked()
    junk = (frame.y == 0) & (frame.index % 2 == 0)
    frame = frame.assign(y=frame.y.mask(junk), new=frame.new.mask(junk, 9))
    result = compare(frame, task="ranking", challengers="new", group="q")
    assert result.winner is None
    assert "if they are irrelevant the advantage is -" in result.reason


@pytest.mark.parametrize("rows", [lambda f: f[f.y == 1], lambda f: f.assign(y=f.y.where(f.y == 1))])
def test_labels_of_one_class_prove_nothing(rows):
    result = compare(rows(table().assign(old=0.5, new=0.9)), challengers="new", time="day")
    assert (result.winner, result.candidates[0].verdict) == (None, "held")


def test_a_constant_on_the_wrong_side_of_a_half_is_not_inverted():
    assert (
        compare(table().assign(old=0.6, y=lambda f: f.y * (f.index % 5 > 0)), time="day").winner
        == "new"
    )


def test_rounded_probabilities_are_accepted_and_inflated_ones_gain_nothing():
    rng = np.random.default_rng(0)
    chances = softmax(rng.normal(size=(5000, 5)), axis=1).clip(0.02)
    chances /= chances.sum(axis=1, keepdims=True)
    labels = (np.log(chances) + rng.gumbel(size=chances.shape)).argmax(axis=1)
    frame = pd.DataFrame({"y": labels, "old": list(chances.round(2))})
    frame["new"] = frame["old"] * 1.002
    new = compare(frame, task="multiclass", challengers="new").candidates[0]
    assert new.advantage == pytest.approx(0, abs=1e-12)
