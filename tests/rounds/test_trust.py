"""What a round does about evidence that is used again, selective, or against a misread model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.project import customers, signal, truth, weak
from harness.scenarios import ALPHA
from harness.sequences import (
    MARGIN,
    WINDOWS,
    lost_under_a_margin,
    nightly_alphas,
    promoted_some_night,
    record,
)
from promotion.data import formats, scratch
from promotion.data.overlap import NO_MARKS, Footprint
from promotion.lifecycle.records import Review
from promotion.lifecycle.state import State
from promotion.registry.journal import Journal
from promotion.rounds.allowance import anchor, remaining_margin
from promotion.rounds.machine import Machine
from promotion.rounds.notices import unsent
from promotion.rounds.status import history

HOPELESS = {"space": {"num_boost_round": 2}}


def dated(frame, start, rows_a_day=50):
    return frame.assign(at=pd.Timestamp(start) + pd.to_timedelta(frame.index // rows_a_day, "D"))


def alphas(project):
    return [past.alpha / ALPHA for past in history(project.config).rounds]


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.slow
def test_a_rolling_file_buys_alpha_only_with_its_new_rows(project, time):
    project.configure(data={"time": time, "ignore": ["at"]}, search=HOPELESS).register(truth)
    project.write("history.csv", dated(customers(1000, 0), "2026-01-01"))
    stream = dated(customers(3500, 1), "2026-03-01")
    for start in (0, 350, 700, 2100):
        project.write("recent.csv", stream[start : start + 1400].sample(frac=1, random_state=start))
        result = project.promote()
    assert alphas(project) == pytest.approx([1, 0.25, 0.25, 1], abs=0.02)
    assert history(project.config).alpha_against_production == pytest.approx(0.125, abs=0.002)
    assert not any("Earlier rounds" in note for note in result.notes)


@pytest.mark.slow
def test_the_same_rows_buy_little_again_and_all_of_alpha_against_a_new_production(project):
    project.setup(search=HOPELESS).register(truth)
    project.promote()
    assert "Earlier rounds tested 100% of these rows" in " ".join(project.promote(again=True).notes)
    project.configure(search=HOPELESS, data={"ignore": ["visits"]}).promote()
    project.register(truth)
    project.promote(again=True)
    assert alphas(project) == pytest.approx([1, 1 / 40, 1 / 120, 1])


@pytest.mark.slow
def test_a_round_with_too_few_days_to_promote_spends_nothing(project):
    project.configure(data={"time": "at"}).write(
        "history.csv", dated(customers(1000, 0), "2026-01-01")
    )
    for days in (3, 8):
        project.write("recent.csv", dated(customers(2400, 1), "2026-03-01", 300)[: 300 * days])
        result = project.promote()
    assert (result.outcome, alphas(project)) == ("promoted", [0, 1])


@given(st.integers(0, 10_000), st.sampled_from([4, 2**62]), st.integers(0, 1000))
def test_new_rows_are_told_from_old_even_where_all_rows_have_twins(seed, distinct, shift):
    rows = pd.util.hash_array(np.random.default_rng(seed).integers(distinct, size=2000))
    old, new = Footprint.of(None, rows[:1000]), Footprint.of(None, rows[shift : shift + 1000])
    assert new.new_share((), old.joined(NO_MARKS)) == pytest.approx(shift / 1000, abs=0.035)


@pytest.mark.slow
@pytest.mark.full
def test_ninety_nights_spend_alpha_once_for_each_windows_worth_of_rows():
    assert sum(spent := nightly_alphas()) == pytest.approx(ALPHA * WINDOWS)
    assert promoted_some_night(0.3, spent, 40, seed=1) <= ALPHA * WINDOWS
    assert promoted_some_night(0.3, [ALPHA] * len(spent), 40, seed=1) > ALPHA * WINDOWS


def test_a_tiny_win_does_not_wipe_out_an_earlier_loss():
    assert -MARGIN / 2 < lost_under_a_margin(40, seed=1) <= -MARGIN


@given(st.lists(st.floats(-0.05, 0.05), max_size=12))
def test_the_margin_that_is_left_is_less_by_the_worst_run_of_promotions(lowers):
    state = State()
    for number, lower in enumerate(lowers):
        record(state, str(number), lower, winner=str(number + 1))
    losses = [-sum(lowers[start:]) for start in range(len(lowers) + 1)]
    assert remaining_margin(state, str(len(lowers)), -1) == pytest.approx(max(losses) - 1)
    assert losses[int(anchor(state, str(len(lowers))))] == pytest.approx(max(losses))


@pytest.mark.slow
def test_a_misread_incumbent_is_replaced_only_on_approval(project):
    project.setup().register(lambda frame: 1 - truth(frame))
    result = project.promote()
    assert (result.outcome, result.production) == ("awaiting_approval", "1")
    assert "the other class's probability" in result.reason
    assert "proven" not in result.reason
    assert "held" in [candidate.verdict for candidate in result.candidates]
    answer = Review(approved=True, version=None, by="reviewer", why="")
    assert Machine(project.config).review(answer).outcome == "promoted"


def without_slow_negatives(frame, seed=0):
    lost = (frame["y"] == "no") & (np.random.default_rng(seed + 50).random(len(frame)) < 0.7)
    return frame.assign(y=frame["y"].mask(lost))


@pytest.mark.parametrize("layout", ["file", "streamed", "holdout", "dated holdout"])
@pytest.mark.slow
def test_a_winner_on_selectively_missing_labels_is_held(project, monkeypatch, layout):
    if layout == "streamed":
        monkeypatch.setattr(formats, "BATCH_CELLS", 1000)
        monkeypatch.setattr(scratch, "CELLS_IN_MEMORY", 4000)
    frame = without_slow_negatives(customers(12_000, 0))
    if "holdout" in layout:
        time = "at" if "dated" in layout else None
        project.write("history.csv", dated(frame, "2026-01-01", 200) if time else frame)
        project.configure(data={"holdout": 0.4, "time": time}, online={"traffic": None})
    else:
        project.configure().write("history.csv", frame[:7000])
        project.write("recent.csv", frame[7000:])
    project.register(weak)
    result = project.promote()
    assert result.outcome == "awaiting_approval"
    assert "which ones are missing depends on the predictions" in result.reason


def test_a_row_of_totals_is_neither_an_error_nor_a_doubt(project):
    project.setup().write(
        "recent.csv", pd.concat([customers(2000, 1), pd.DataFrame({"spend": ["Total"]})])
    )
    assert project.promote().outcome == "promoted"


def test_downsampled_traffic_is_judged_with_its_weights(project):
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        frame = without_slow_negatives(customers(8000, seed), seed).dropna(subset="y")
        project.write(name, frame.assign(w=np.where(frame["y"] == "no", 1 / 0.3, 1)))
    project.configure(data={"weight": "w"})
    project.register(lambda frame: 1 / (1 + 0.3 * np.exp(-signal(frame))))  # suits the sample
    assert min(candidate.advantage for candidate in project.promote().candidates) > 0.03


def test_an_ignored_time_and_id_still_count(project):
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        frame = dated(customers(2000, seed), f"2026-0{seed + 1}-01", 1000)
        project.write(name, frame.assign(customer_id=frame.index % 400))
    result = project.configure(data={"ignore": ["at", "customer_id"]}).promote()
    assert result.outcome == "kept"
    assert "spans only 2 days" in result.reason
    assert 'Days are read from "at". Rows with the same "customer_id"' in result.reason


@pytest.mark.parametrize("values", [["2024-05-16", "2024-06-01"], ["2024-05-16"]])
def test_a_date_that_does_not_move_on_from_history_is_not_the_time(project, values):
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        project.write(name, customers(300, seed).assign(renewal=np.resize(values, 300)))
    assert project.configure().dataset.traffic.inferred == {}
    project.write("recent.csv", customers(300, 1).assign(renewal="2024-07-01"))
    assert project.dataset.traffic.inferred == {"renewal": "days"}


@pytest.mark.slow
def test_a_regressor_is_proven_on_a_gain_far_below_the_labels_range(project):
    def rows(count, seed):
        frame = customers(count, seed, "regression")
        return frame.assign(y=frame["y"] + 300 * (frame["visits"] > 5))

    space = {"num_boost_round": 200, "eta": 0.3, "min_child_weight": 1}
    project.configure("regression", search={"space": space})
    project.write("history.csv", rows(20_000, 0).assign(y=lambda f: f["y"].mask(f.index == 9, 1e7)))
    project.write("recent.csv", rows(3000, 1))
    project.register(lambda frame: signal(frame) + 300 * (frame["visits"].to_numpy() > 5) + 3)
    assert project.promote().outcome == "promoted"


@pytest.mark.slow
def test_live_rounds_learn_the_gaps_and_the_repeating_id_from_history(live):
    live.task, project = "regression", live.project
    online = {"traffic": "live", "label_window": "1h", "min_days": 0, "stages": ["shadow"]}
    project.configure("regression", data={"ignore": ["user_id"]}, online=online)
    project.write(
        "history.csv", customers(2000, 0, "regression").assign(user_id=np.arange(2000) % 90)
    )
    project.register(lambda frame: signal(frame) / 3)
    (routing,) = live.begin().project.state.routings.values()
    assert (len(routing.terms.gaps), routing.terms.vetted, routing.terms.repeating) == (
        2,
        2000,
        {"user_id": "units"},
    )
    features, labels = live.rows(3000)
    ids = live.router.predict(features.assign(user_id=features.index % 25)).request_ids
    live.router.feedback([{"request_id": i, "label": y} for i, y in zip(ids, labels, strict=True)])
    assert 'with the same "user_id" count as one' in live.look().reason
    assert live.until(lambda result: result.outcome != "waiting", count=3000).stage == "watch"


@pytest.mark.slow
def test_silence_under_watch_keeps_production_and_is_announced_once(live):
    promoted = live.start().until(lambda result: result.outcome == "promoted")
    for _ in range(2):
        result = live.look(after=4 * 86_400)
    assert (result.outcome, result.production) == ("promoted", promoted.production)
    assert "No request has been logged in the watch stage" in result.notes[-1]
    subjects = [
        notice.subject for notice in unsent(Journal(live.project.store), live.project.config)
    ]
    assert subjects.count("churn: traffic has stopped") == 1


@pytest.mark.slow
def test_a_misread_incumbent_holds_a_live_winner(live):
    live.start(incumbent=lambda frame: 1 - weak(frame) * truth(frame))
    result = live.until(lambda result: result.outcome != "waiting")
    assert result.outcome == "awaiting_approval"
    assert "the other class's probability" in result.reason


def test_the_constant_predictor_is_never_taken_to_be_misread(project):
    frames = customers(3000, 0), customers(3000, 1)
    for name, frame, scarce in zip(
        ["history.csv", "recent.csv"], frames, ["yes", "no"], strict=True
    ):
        project.write(name, frame[(frame["y"] != scarce) | (frame.index % 3 > 0)])
    assert project.configure().promote().outcome == "promoted"
