import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.project import customers
from promotion.models import blends, packaged
from promotion.models.training import Trainer
from promotion.registry.packaging import load_packaged

RECIPES = [
    {"max_depth": 2, "num_boost_round": 7, "half_life": 0.1},
    {"max_depth": 5, "num_boost_round": 12, "subsample": 0.6},
    {"max_depth": 3, "num_boost_round": 1, "half_life": 0.02},
]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "ranking"])
def test_a_merged_booster_gives_the_average_of_its_members(project, task):
    project.setup(task)
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        project.write(name, customers(2000, seed, task).replace({"Oslo": 'Os\x1a\\u"lo'}))
    dataset = project.dataset
    trainer = Trainer(project.config, dataset, threads=1)
    scales = ["plain", "sqrt", "log"] if task == "regression" else ["plain"] * 3
    members = [
        trainer.train(recipe | {"early_stopping_rounds": 0, "label_scale": scale}).model
        for recipe, scale in zip(RECIPES, scales, strict=True)
    ]
    merged = packaged.load(blends.merge(members, dataset.sample.features))
    matrix = merged.encoder.pack(dataset.sample.features)
    each = [packaged.load(member).score(matrix) for member in members]
    assert np.abs(each[0] - each[1]).mean() > 0.02
    assert merged.score(matrix) == pytest.approx(blends.average(each, task), abs=1e-5)
    assert merged.score(matrix[:1]) == pytest.approx(merged.score(matrix)[:1])
    assert (merged.booster.num_boosted_rounds(), len(merged.recipe)) == (20, 3)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [("multiclass", {"multi_strategy": "multi_output_tree"}), ("binary", {"skip_drop": 0.5})],
)
def test_a_blend_is_the_average_of_its_members_or_is_not_staged(project, task, parameters):
    space = {"num_boost_round": 12, "early_stopping_rounds": 0, **parameters}
    result = project.setup(task, search={"candidates": 4, "space": space}).promote()
    rows = project.dataset.sample.features
    models = [load_packaged(project.store, candidate.run_id) for candidate in result.candidates]
    scores = [model.score(model.encoder.pack(rows)) for model in models]
    if result.candidates[-1].blend:
        assert scores[-1] == pytest.approx(blends.average(scores[:3], task), abs=1e-4)
    else:
        assert any("The blend is not staged" in note for note in result.notes)


@given(st.sampled_from(list(packaged.SCALES)), st.floats(-1e12, 1e12))
def test_a_label_comes_back_from_any_scale(scale, label):
    there, back = packaged.SCALES[scale]
    assert back(there(np.array(label))) == pytest.approx(label, rel=1e-9, abs=1e-12)


@given(st.lists(st.none() | st.datetimes().map(lambda t: t.replace(microsecond=0)), min_size=1))
def test_the_calendar_is_that_of_pythons_own_dates(moments):
    parts = ["weekday", "time of day", "day of the month", "day of the year"]
    feature = {"name": "at", "kind": {"name": "date"}, "categories": None}
    schema = {"features": [feature], "missing": [], "calendar": [("at", part) for part in parts]}
    expected = [
        [t.weekday(), t.hour * 3600 + t.minute * 60 + t.second, t.day, t.timetuple().tm_yday]
        if t
        else [np.nan] * 4
        for t in moments
    ]
    frame = pd.DataFrame({"at": [t and t.isoformat() for t in moments]})
    np.testing.assert_array_equal(packaged.Encoder(schema).encode(frame)[:, 1:], expected)
