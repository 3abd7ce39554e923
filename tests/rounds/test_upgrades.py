"""An open round outlives edits of the config, and releases that change a default."""

import pytest

from promotion.config import Online
from promotion.rounds import identity
from promotion.rounds.machine import Machine
from promotion.rounds.runner import Runner
from promotion.rounds.status import status
from tests.live import LIVE


@pytest.mark.parametrize(
    "edit",
    [
        {"label_window": "1m", "retention": "5m"},
        {"traffic": "recent.csv", "retention": "5m"},
    ],
)
def test_a_shorter_retention_waits_for_the_round_that_needs_its_events(live, edit):
    live.start(online={"label_window": "1h"}).send(30)
    live.project.configure(online=LIVE | edit)
    assert live.look(after=1800).outcome == "waiting"
    assert live.replica().follower.routes.experiments
    assert "next round" in status(live.project.config).notes[-1]
    assert live.look().candidates[0].observations == 30


def test_a_round_records_its_defaults(live):
    project = live.start().project
    recorded = project.state.open.opened.settings["online"]
    later = {"refresh", "production_trained_until", "clicks"}  # the first release lacks these
    unrecorded = {"events", "retention", "keep_features", "challengers"}
    assert set(Online.model_fields) - set(recorded) == unrecorded | later
    assert (recorded["reward"], recorded["stages"]) == ("log_loss", ["shadow", "canary"])
    assert project.config.frozen(project.state.open.opened.settings).online.holdback == 0.15
    assert not any("changed" in note for note in status(project.config).notes)


def test_a_round_of_the_first_release_keeps_that_releases_defaults(project):
    config = project.configure(online=LIVE).config
    recorded = {"name": "churn", "task": "binary", "label": "y", "online": {"traffic": ["live"]}}
    assert config.frozen(recorded).online.holdback == 0.05


@pytest.mark.parametrize(("holdback", "in_key"), [(None, None), (0.05, None), (0.15, 0.15)])
def test_a_config_keeps_the_key_that_the_first_release_gave_it(project, holdback, in_key):
    config = project.configure(online={"traffic": "live", "holdback": holdback}).config
    assert identity.settings(config)["online"].get("holdback") == in_key


def test_an_interrupted_round_resumes_with_the_defaults_that_it_opened_with(project):
    # The two configs have one key, as one config has before and after an upgrade.
    first = Machine(project.setup(online={"holdback": 0.05}).config).promote(phases=())
    seen = []

    class Watching(Runner):
        def workers(self, inputs):
            seen.append(inputs.config.online.holdback)
            return super().workers(inputs)

    second = Machine(project.configure().config, runner=Watching()).promote()
    assert (second.round, second.outcome, seen) == (first.round, "promoted", [0.05])
