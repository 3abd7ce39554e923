"""Trials screen parameters on a sample, and candidates then learn from all of history."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.file_utils import local_file_uri_to_path

from harness.project import customers
from promotion.config import Config
from promotion.models import packaged, screening
from promotion.models.training import Fit, Trainer
from promotion.registry.packaging import load_packaged
from promotion.registry.runs import MODEL_FILE, Runs

NEW_CITY = pd.DataFrame({"spend": [0.0], "visits": [3], "city": ["Lima"]})


def shipped(project, candidate):
    return load_packaged(project.store, candidate.run_id)


def is_its_trial(project, candidate):
    folder = Path(local_file_uri_to_path(project.versions()[candidate.version].source))
    trial = Runs(project.store).read(candidate.run_id, MODEL_FILE)
    return (folder / "data" / MODEL_FILE).read_bytes() == trial


def with_a_new_city(project, **config):
    """Everyone in Lima churns, and Lima appears only in the last fifth of history."""
    history = customers(2000, 0)
    history.loc[1700:, ["city", "y"]] = "Lima", "yes"
    project.setup(**config).write("history.csv", history)
    return project


def test_a_candidate_learns_from_the_rows_that_validated_its_trial(project):
    best = with_a_new_city(project).promote().candidates[0]
    assert shipped(project, best).predict(NEW_CITY) > 0.8
    assert project.client.get_run(best.run_id).data.metrics["refit/trees"] >= 1


def test_without_refit_a_trial_ships_as_it_was_scored(project):
    best = with_a_new_city(project, search={"refit": False}).promote().candidates[0]
    assert is_its_trial(project, best)
    assert shipped(project, best).predict(NEW_CITY) < 0.7


def test_a_refit_keeps_the_weights_of_validation_in_proportion(project):
    history = customers(2000, 0).assign(w=1.0)
    history.loc[1600:, ["y", "w"]] = "yes", 50.0
    history.loc[1999, "y"] = "no"
    project.setup(data={"weight": "w"}).write("history.csv", history)
    best = project.promote().candidates[0]
    assert shipped(project, best).predict(customers(500, 2)).mean() > 0.9


@pytest.mark.slow
def test_a_trial_whose_refit_fails_is_staged_as_it_is(project, monkeypatch):
    monkeypatch.setattr(Trainer, "refit", lambda *_: Fit(0, 0, error="out of memory"))
    result = project.setup().promote()
    assert all(is_its_trial(project, candidate) for candidate in result.candidates)
    assert "is staged as it is, since its refit failed: out of memory" in result.notes[-1]
    project.write("recent.csv", customers(2000, 2))
    assert any("is staged as it is" in note for note in project.promote().notes)


@pytest.mark.slow
def test_what_ships_meets_the_limits_on_size(project):
    limits = {"size_mb": 0.03, "trees": 25}
    result = project.setup(search={"trials": 24, "candidates": 4, "constraints": limits}).promote()
    boosters = [shipped(project, candidate).booster for candidate in result.candidates]
    assert boosters
    assert max(booster.num_boosted_rounds() for booster in boosters) <= 25
    assert max(len(booster.save_raw("ubj")) for booster in boosters) <= 30_000


@pytest.mark.slow
def test_a_trial_that_is_staged_again_keeps_the_files_of_its_first_version(project, monkeypatch):
    first = project.setup(search={"trials": 2}).promote()
    monkeypatch.setattr(Trainer, "refit", lambda *_: pytest.fail("it was trained again"))
    project.write("recent.csv", customers(2000, 2))
    (again,) = project.promote().candidates
    (before,) = (c for c in first.candidates if c.run_id == again.run_id)
    assert project.versions()[again.version].source == project.versions()[before.version].source


@pytest.mark.parametrize(
    ("positives", "least", "most"), [(0.5, 3700, 4300), (0.01, 32_000, 32_000)]
)
def test_a_sample_never_starves_trials_of_a_rare_class(project, positives, least, most):
    rows = project.setup(rows=40_000).dataset.train
    labels = (np.random.default_rng(0).random(len(rows)) < positives) * 1.0
    assert least <= screening.sample(rows, labels, seed=1).sum() <= most


def test_a_sample_has_whole_queries(project):
    dataset = project.setup("ranking", rows=40_000).dataset
    chosen = screening.sample(dataset.train, dataset.labels(dataset.train), seed=1).reshape(-1, 8)
    assert 0 < chosen.mean() < 0.5
    assert (chosen.all(axis=1) == chosen.any(axis=1)).all()


@pytest.mark.parametrize(
    "search", [{"threshold": 0.5}, {"constraints": {"auc": 0.8}}, {"refit": False}]
)
def test_scores_that_face_a_stated_level_come_from_all_rows(project, search):
    assert project.configure().config.screens
    assert not project.configure(search=search).config.screens


@given(st.integers(1, 500), st.integers(2, 6), st.floats(1, 10), st.booleans())
def test_a_refit_stays_within_the_space(trees, depth, factor, fixed):
    space = {"max_depth": depth if fixed else {"low": 2, "high": 6, "integer": True}}
    settings = {"name": "m", "task": "binary", "data": {"train": "t", "holdout": 0.2}}
    config = Config.model_validate(settings | {"search": {"space": space}})
    grown = screening.grown({"num_boost_round": 500, "max_depth": depth}, trees, factor, config)
    assert trees <= grown["num_boost_round"] <= 500
    assert depth <= grown["max_depth"] <= (depth if fixed else 6)


@pytest.mark.parametrize(("columns", "most"), [(3, 256), (1100, 59)])
@pytest.mark.slow
def test_a_wide_and_short_table_gets_fewer_bins(project, columns, most):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, columns))).add_prefix("f")
    frame.assign(y=np.sin(20 * frame["f0"]) + frame["f0"]).to_parquet(project.folder / "wide")
    project.configure(
        "regression", data={"train": "wide", "holdout": 0.1}, online={"traffic": None}
    )
    parameters = {"num_boost_round": 6, "early_stopping_rounds": 0, "max_depth": 8}
    fit = Trainer(project.config, project.dataset, 1).train(parameters | {"label_scale": "linear"})
    splits = packaged.load(fit.model).booster.trees_to_dataframe().query("Feature == 'f0'")
    assert most / 4 < splits["Split"].nunique() <= most


@pytest.mark.parametrize("scale", packaged.SCALES)
def test_one_mistyped_label_spoils_no_model_that_is_judged_on_absolute_error(project, scale):
    history, later = customers(5000, 0, "regression"), customers(2000, 1, "regression")
    project.setup("regression").write(
        "history.csv", history.assign(y=lambda f: f["y"].mask(f.index == 9, 1e7))
    )
    parameters = {"num_boost_round": 30, "early_stopping_rounds": 0, "max_depth": 4}
    fit = Trainer(project.config, project.dataset, 1).train(parameters | {"label_scale": scale})
    assert np.abs(packaged.load(fit.model).predict(later) - later["y"]).mean() < 1.55
