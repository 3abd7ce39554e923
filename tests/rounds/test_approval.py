import time

import numpy as np
import pytest

from harness.project import customers, truth, weak
from promotion.config import DAY
from promotion.errors import InputError
from promotion.lifecycle.records import Review
from promotion.rounds.machine import Machine
from promotion.rounds.status import history


def answer(project, approved, version=None):
    return Machine(project.config).review(
        Review(approved=approved, version=version, by="ann", why="ticket 7")
    )


@pytest.fixture
def winner(project):
    project.setup(online={"approval": True}).register(weak)
    result = project.promote()
    assert (result.outcome, result.production) == ("awaiting_approval", "1")
    return next(
        candidate.version for candidate in result.candidates if candidate.verdict == "proven"
    )


@pytest.mark.slow
def test_approval_promotes_once_and_records_who_and_why(project, winner):
    project.write("recent.csv", customers(500, 2))
    assert project.promote().outcome == "awaiting_approval"
    with pytest.raises(InputError, match=f"version {winner} awaits approval"):
        answer(project, True, version="1")
    result = answer(project, True, winner)
    assert (result.outcome, result.production) == ("promoted", winner)
    assert result.reason.endswith("It was approved by ann: ticket 7.")
    assert (
        history(project.config).rounds[0].review.by
        == project.versions()[winner].tags["reviewer"]
        == "ann"
    )
    assert answer(project, True) == result
    with pytest.raises(InputError, match="nothing to reject"):
        answer(project, False)


@pytest.mark.slow
def test_a_rejected_trial_is_not_staged_again(project, winner):
    assert (answer(project, False).outcome, project.aliases["production"]) == ("kept", "1")
    project.write("recent.csv", customers(2000, 2))
    assert project.versions()[winner].run_id not in {c.run_id for c in project.promote().candidates}
    overruled = Machine(project.config).roll_back(winner)
    assert overruled.reason.endswith("That overrules its rejection by ann.")


@pytest.mark.parametrize(
    ("tag", "outcome"),
    [
        ("Approved: looks right", "promoted"),
        ("rejected", "kept"),
        ("not approved", "awaiting_approval"),
    ],
)
def test_a_tag_on_the_winner_answers_and_one_on_another_version_does_not(
    project, winner, tag, outcome
):
    project.client.set_model_version_tag(
        "churn", ({"2", "3"} - {winner}).pop(), "approval", "approved"
    )
    assert Machine(project.config).monitor().outcome == "awaiting_approval"
    project.client.set_model_version_tag("churn", winner, "approval", tag)
    assert Machine(project.config).monitor().outcome == outcome


def test_approval_binds_to_the_baseline(project, winner):
    other = project.register(truth)
    result = answer(project, True)
    assert (result.outcome, result.production) == ("kept", other)


def test_a_late_approval_promotes_nothing(project, winner):
    project.client.set_model_version_tag("churn", winner, "approval", "approved")
    result = Machine(project.config, clock=lambda: time.time() + 29 * DAY).monitor()
    assert (result.outcome, result.production) == ("kept", "1")


def test_a_winner_that_is_worse_in_one_segment_is_blocked(project):
    project.setup(rows=6000, online={"segments": ["city"]})
    traffic = customers(6000, 1)
    upturned = traffic["y"].map({"yes": "no", "no": "yes"})
    project.write(
        "recent.csv", traffic.assign(y=upturned.where(traffic["city"].isna(), traffic["y"]))
    )
    project.register(lambda frame: np.full(len(frame), 0.5))
    result = project.promote()
    assert result.outcome == "kept"
    assert min(candidate.lower for candidate in result.candidates) > 0
    assert "is proven worse where city is anything else" in result.reason
