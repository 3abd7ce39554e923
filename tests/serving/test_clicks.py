"""A ranker's live round, where feedback names the items that were clicked."""

import numpy as np
import pandas as pd
import pytest

from harness.clicking import CLICK_MODELS
from harness.project import customers
from promotion.errors import InputError
from promotion.events.export import export
from promotion.events.feedback import load_feedback

CLICKS = {"reward": "feedback", "decision": {"top_k": 4}, "clicks": True}


def backwards(frame):
    return -frame["visits"].to_numpy(float)


def search(live, queries, seed):
    rng, records = np.random.default_rng(seed), []
    for _, query in customers(8 * queries, seed, "ranking").groupby("query"):
        served = live.router.predict(query.drop(columns=["y", "query"]))
        shown = np.argsort(-served.predictions, kind="stable")[:4]
        clicks = CLICK_MODELS["position"].clicks(query["y"].to_numpy()[shown], rng)
        records.append({"request_id": served.request_ids[0], "clicks": shown[clicks > 0].tolist()})
    return records


@pytest.mark.slow
def test_a_ranker_is_promoted_on_its_clicked_items(live):
    live.start("ranking", backwards, CLICKS | {"ramp": [0.5]}, search={"candidates": 1})
    for seed in range(10, 20):
        live.router.feedback(search(live, 150, seed))
        if (result := live.look()).outcome != "waiting":
            break
    assert result.outcome == "promoted"
    assert "in weighted clicks" in result.reason


def test_clicks_load_from_a_file_and_wrong_ones_are_refused(live, monkeypatch):
    live.start("ranking", backwards, CLICKS | {"keep_features": True})
    ids, folder = [record["request_id"] for record in search(live, 2, 10)], live.project.folder
    live.router.dispatcher.recorder.flush()
    live.project.write("clicks.csv", pd.DataFrame({"request_id": ids[0], "clicks": [5, 1]}))
    assert load_feedback(live.project.config, folder / "clicks.csv").accepted == 1
    export(live.project.config, str(folder / "out.csv"))
    assert np.flatnonzero(pd.read_csv(folder / "out.csv")["clicks"]).tolist() == [1, 5]
    for wrong in {"clicks": [-1]}, {"clicks": 2}, {"clicks": [0.5]}, {"reward": 1}:
        with pytest.raises(InputError, match="clicks"):
            live.router.feedback([{"request_id": ids[1], **wrong}])


@pytest.mark.parametrize(
    ("online", "problem"),
    [({"decision": None}, "top_k"), ({"policy": "alexp"}, "alexp"), ({"margin": -0.1}, "margin")],
)
def test_settings_that_clicks_cannot_honour_are_refused(project, online, problem):
    with pytest.raises(InputError, match=problem):
        _ = project.configure("ranking", online={"traffic": "live"} | CLICKS | online).config
