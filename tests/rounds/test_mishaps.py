"""What people do to a registry by hand must not pass for a healthy production."""

import shutil
import subprocess
import sys

import pytest
from mlflow.utils.file_utils import local_file_uri_to_path

from harness.project import customers, weak
from promotion.errors import InputError, RegistryError
from promotion.lifecycle.records import Review
from promotion.registry.loading import load_version
from promotion.registry.packaging import load_packaged
from promotion.rounds.machine import Machine
from promotion.rounds.status import status


def collect(project, *run_ids):
    for run_id in run_ids:
        project.client.delete_run(run_id)
    uri = project.store.tracking_uri
    command = ["-m", "mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri]
    subprocess.run([sys.executable, *command], check=True, cwd=project.folder)


def lose_files(project, version):
    shutil.rmtree(local_file_uri_to_path(project.versions()[version].source))


@pytest.mark.slow
def test_production_outlives_the_runs_of_its_trial_and_its_round(project):
    project.setup().register(weak)
    winner = project.promote().production
    trial = project.versions()[winner].run_id
    collect(project, trial, project.state.latest.opened.run_id)
    model = load_version(project.store, winner, project.folder / "model")
    rows = customers(5, 3).drop(columns="y")
    assert model.predict(rows) == pytest.approx(load_packaged(project.store, trial).predict(rows))
    assert project.promote().outcome == "promoted"
    assert Machine(project.config).roll_back().production == "1"
    project.write("recent.csv", customers(2000, 2))
    assert project.promote().outcome == "promoted"


@pytest.mark.slow
def test_a_live_round_outlives_its_run(live):
    collect(live.start().project, live.project.state.open.opened.run_id)
    assert live.until(lambda result: result.outcome != "waiting").outcome == "promoted"


@pytest.mark.parametrize(
    "remove",
    [
        lambda client, _: client.delete_registered_model("churn"),
        lambda client, version: client.delete_model_version("churn", version),
    ],
    ids=["model", "version"],
)
@pytest.mark.slow
def test_a_promotion_that_is_gone_is_not_reported_as_one(project, remove):
    remove(project.setup().client, project.promote().production)
    with pytest.raises(RegistryError, match=r"nothing is in production.*--again"):
        project.promote()
    assert "nothing is in production" in status(project.config).notes[-1]
    assert project.promote(again=True).production == project.promote().production is not None


def test_a_version_without_files_is_neither_reported_nor_restored(project):
    project.setup().register(weak)
    lose_files(project, winner := project.promote().production)
    with pytest.raises(RegistryError, match=f"files of version {winner} .* are gone"):
        project.promote()
    assert Machine(project.config).roll_back().production == "1"
    with pytest.raises(RegistryError, match="are gone"):
        Machine(project.config).roll_back(to=winner)
    assert project.aliases["production"] == "1"


def test_a_winner_without_files_is_not_approved(project):
    project.setup(online={"approval": True}).register(weak)
    project.promote()
    lose_files(project, project.state.open.proven.winner)
    with pytest.raises(RegistryError, match="are gone"):
        Machine(project.config).review(Review(approved=True, version=None, by="ann", why=""))
    assert project.aliases["production"] == "1"


@pytest.mark.slow
def test_a_model_that_the_first_release_packaged_in_its_run_is_read_and_staged_again(project):
    project.setup(online={"margin": 9}).register(weak)
    staged = project.promote().candidates
    for candidate in staged:
        version = project.versions()[candidate.version]
        project.client.log_artifacts(
            candidate.run_id, local_file_uri_to_path(version.source), "model"
        )
        project.client.set_tag(candidate.run_id, "promotion.packaged", '""')
        lose_files(project, candidate.version)
        assert load_packaged(project.store, candidate.run_id).task == "binary"
    project.configure()
    winner = project.promote().production
    run_id = project.versions()[winner].run_id
    assert run_id in {c.run_id for c in staged}
    collect(project, run_id)
    load_version(project.store, winner, project.folder / "model")


@pytest.mark.parametrize("aliases", [["champion"], ["prod", "challenger"]])
def test_a_model_that_is_served_under_another_alias_is_left_alone(project, aliases):
    for alias in aliases:
        project.setup().register(weak, alias)
    before = project.snapshot()
    with pytest.raises(InputError, match=f'has no alias "production".*"{aliases[0]}"'):
        project.promote()
    assert project.snapshot() == before
    Machine(project.config).roll_back(to="1")
    assert project.promote().previous == "1"
