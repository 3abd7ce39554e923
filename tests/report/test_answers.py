"""The tag `approval`, as people write it."""

import pytest

from harness.project import weak
from promotion.report.answers import answer_in
from promotion.rounds.machine import Machine
from promotion.rounds.status import status


@pytest.mark.parametrize(
    ("tag", "approved", "why"),
    [
        ("approved.", True, ""),
        (" APPROVE! ", True, ""),
        ('"approved"', True, ""),
        ("approved: not bad, if slow", True, "not bad, if slow"),
        ("Approved, looks good", True, "looks good"),
        ("approved (ticket 7)", True, "ticket 7"),
        ("rejected - too slow", False, "too slow"),
        ("Rejected. Not yet", False, "Not yet"),
        ("reject—too slow", False, "too slow"),
    ],
)
def test_plain_variants_are_answers(tag, approved, why):
    found = answer_in({"approval": tag})
    assert (found.approved, found.why) == (approved, why)


@pytest.mark.parametrize(
    "tag",
    [
        "aproved: fine",
        "not approved",
        "approved?",
        "approved, but wait for legal",
        "approved - if latency holds",
        "approved by nobody until Monday",
        "approved: not yet, wait for legal",
        "approved: only if legal agrees",
        "approved-ish",
        "yes",
        "pending",
    ],
)
def test_anything_else_is_none(tag):
    assert answer_in({"approval": tag}) is None


def test_the_reviewer_is_named_by_either_tag_in_any_letter_case():
    assert answer_in({"approval": "pending", "Approval": "approved", "Reviewer": "bo"}).by == "bo"
    assert answer_in({"approval": "approved by Ann Lee: fine"}).by == "Ann Lee"


@pytest.fixture
def waiting(project):
    """The winner and a loser."""
    project.setup(online={"approval": True}).register(weak)
    project.promote()
    winner = project.state.latest.chosen
    return winner, ({"2", "3"} - {winner}).pop()


def tag(project, version, value, key="approval"):
    project.client.set_model_version_tag("churn", version, key, value)


@pytest.mark.slow
def test_a_mistake_is_reported_until_it_is_corrected(project, waiting):
    winner, _ = waiting
    tag(project, winner, "aproved: fine")
    for result in status(project.config), project.promote(), project.promote():
        assert result.outcome == "awaiting_approval"
        assert sum('"aproved: fine"' in note for note in result.notes) == 1
    assert 'did you mean "approved"?' in project.versions()[winner].description
    assert "aproved" in project.dashboard

    tag(project, winner, "approved.")
    assert "takes effect" in status(project.config).notes[-1]
    result = project.promote()
    assert result.production == winner
    assert "aproved" not in f"{result.notes} {project.versions()[winner].description}"


def test_an_approval_of_a_loser_is_set_aside_and_reported(project, waiting):
    _, loser = waiting
    tag(project, loser, "approved: I like it")
    result, version = project.promote(), project.versions()[loser]
    assert result.outcome == "awaiting_approval"
    assert "approval" not in version.tags
    assert version.tags["approval_ignored"] == "approved: I like it"
    for text in " ".join(result.notes), version.description:
        assert f"The version to answer for is {waiting[0]}" in text
        assert f'version {loser} to "approved: I like it". That had no effect' in text


@pytest.mark.slow
def test_a_rejection_after_the_promotion_points_to_rollback(project, waiting):
    winner, _ = waiting
    tag(project, winner, "approved")
    project.promote()
    assert "reviewer" not in project.versions()[winner].tags
    tag(project, winner, "rejected")
    result = Machine(project.config).monitor()
    assert (result.production, project.versions()[winner].tags["approval"]) == (winner, "approved")
    assert "promotion rollback" in result.notes[-1]


@pytest.mark.slow
def test_the_pages_say_how_to_answer_and_following_them_works(project, waiting):
    winner, _ = waiting
    for page in project.versions()[winner].description, project.report():
        for words in "reviewer", "approved: your reason", "takes effect", "Promote model":
            assert words in page
    assert f"Awaiting a reviewer.** Version {winner}" in project.dashboard

    tag(project, winner, "ann", key="reviewer")
    tag(project, winner, "rejected - too slow")
    assert project.promote().reason == f"Version {winner} was rejected by ann: too slow."
    assert project.versions()[winner].description.startswith("Rejected.")
    assert "<b>Rejected.</b>" in project.report()
    assert "To answer" not in project.versions()[winner].description
