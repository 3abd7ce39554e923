"""The pages and tags in MLflow, against the journal."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.project import truth, weak
from promotion.errors import InputError
from promotion.lifecycle.records import Review
from promotion.registry.runs import NOTE, Runs
from promotion.report import notes
from promotion.rounds.machine import Machine
from tests.rolling import flipped

DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d UTC"
LINES = st.lists(st.from_regex(r"(- )?[A-Z][a-z <>]{0,20}\.", fullmatch=True), min_size=1)


@given(LINES, LINES, st.integers(0, 500), st.sampled_from(["ß\n", "\n\nß\n", "ß", " ß "]))
def test_a_note_survives_wherever_it_is_typed(old, new, place, note):
    before = notes.with_ours("", old)
    after = notes.with_ours(before[:place] + note + before[place:], new)
    assert after.count("ß") == 1
    assert after.startswith(notes.with_ours("", new))
    assert notes.with_ours(after, new) == after
    if before.rfind("<!--", 0, place + 3) <= before.rfind("-->", 0, place):  # outside the marks
        assert notes.theirs(after) == "ß"


def test_a_long_note_is_never_cut_to_make_room():
    note = "n" * (notes.LONGEST - 30)
    assert notes.with_ours(note, ["Short.", "x" * 40]).endswith(f"-->\n\n{note}")
    assert len(notes.with_ours(note, ["Short.", "x" * 40])) <= notes.LONGEST


@pytest.fixture
def twice(growing):
    """Version 3 in production, and then version 6."""
    growing.start().promote()
    return growing.add()


def test_notes_stay_on_a_version_the_model_and_a_round(twice):
    project, client = twice.project, twice.project.client
    run_id = project.state.latest.opened.run_id
    client.update_model_version("churn", "3", project.versions()["3"].description + " Ask Bo.")
    client.update_registered_model("churn", f"Owned by pricing.\n{project.dashboard}")
    client.set_tag(run_id, NOTE, client.get_run(run_id).data.tags[NOTE] + "\nSeen.")
    twice.promote()
    assert notes.theirs(project.versions()["3"].description) == "Ask Bo."
    assert notes.theirs(project.dashboard) == "Owned by pricing."
    assert notes.theirs(client.get_run(run_id).data.tags[NOTE]) == "Seen."


@pytest.mark.slow
def test_pages_follow_a_replacement_a_rollback_and_a_return(twice):
    project, first = twice.project, twice.project.state.latest
    assert 'class="verdict good"' in project.report(first)
    twice.promote()
    replaced = rf"Version 3 served (again )?from {DATE} until {DATE}, when version 6 replaced it\."
    assert re.match(rf"Replaced\. {replaced}", project.versions()["3"].description)
    assert re.search(replaced, project.report(first))
    assert 'class="verdict good"' not in project.report(first)

    code, result = project.run("rollback", "--to", "3", "--by", "ann", "--reason", "<b>slow</b>")
    assert (code, result["reason"]) == (
        0,
        "Production was rolled back from version 6 to version 3 by ann: <b>slow</b>.",
    )
    assert project.state.rollbacks[0].model_dump(include={"by", "why"}) == {
        "by": "ann",
        "why": "<b>slow</b>",
    }
    for page in project.versions()["6"].description, project.report(), project.dashboard:
        assert "by ann: &lt;b&gt;slow&lt;/b&gt;." in page

    assert "To undo this" not in project.report(first)

    Machine(project.config).roll_back("6")
    six = project.versions()["6"]
    for page in six.description, project.report():
        assert "Version 6 is in production now" in page
        assert "to version 3" not in page
    assert (six.tags["verdict"], project.versions()["3"].tags["verdict"]) == (
        "refreshed",
        "promoted",
    )
    assert re.match(rf"Replaced\. {replaced}", project.versions()["3"].description)
    assert re.findall(rf"- {DATE} \*\*(.*?)\.", project.dashboard) == [
        "Moved",
        "Rolled back",
        "Refreshed",
        "Promoted",
    ]


@pytest.mark.parametrize("restores", [True, False])
def test_a_rollback_cancels_the_round_of_a_winner_that_waits(project, restores):
    project.setup(online={"approval": True})
    project.register(truth, alias=None)
    project.register(weak)
    project.promote()
    winner = project.state.latest.chosen
    Machine(project.config).roll_back("1" if restores else None)
    version = project.versions()[winner]
    assert version.description.startswith("Cancelled. The round was cancelled")
    assert f"the pending approval of version {winner} lapsed" in version.description
    assert version.tags["approval"] == "lapsed"
    assert "Rolled back." not in version.description + project.report()


@pytest.mark.slow
@pytest.mark.full
def test_a_report_that_could_not_be_written_is_made_up_by_the_next_run(twice, monkeypatch):
    project = twice.project
    twice.promote()
    with monkeypatch.context() as patch:
        patch.setattr(Runs, "write", lambda *given: 1 / 0)
        assert Machine(project.config).roll_back().production == "3"
    assert project.versions()["6"].description.startswith("Rolled back.")
    assert "<b>Rolled back.</b>" not in project.report()
    Machine(project.config).monitor()
    assert "<b>Rolled back.</b>" in project.report()


@pytest.mark.slow
def test_a_long_history_fits_and_keeps_the_latest_move(project):
    project.setup().register(weak)
    winner = project.promote().production
    for number in range(16):
        Machine(project.config).roll_back([winner, "1"][number % 2 == 0], "ann", "why " * 100)
    assert len(project.dashboard) <= notes.LONGEST
    assert project.dashboard.startswith(f"**Version {winner} is in production now")
    assert re.search(r"- \d+ more\. `promotion history` lists all", project.dashboard)


def play(growing, rng):
    """One thing that a team might do."""
    project, machine = growing.project, Machine(growing.project.config)
    some, waiting = rng.choice(sorted(project.versions())), project.state.open
    answer = rng.choice(["approved", "rejected: no", "approved."])
    match rng.choice(
        ["round"] * 3 + ["answer", "tag"] * 3 * bool(waiting) + ["back", "to", "hand", "tag"]
    ):
        case "round":
            growing.configure(online={"approval": rng.random() < 0.5})
            growing.add(flipped if rng.random() < 0.15 else lambda rows: rows)
            growing.promote()
        case "answer":
            machine.review(Review(approved=rng.random() < 0.6, version=None, by="ann", why=""))
        case "tag":
            version = waiting.chosen if waiting and rng.random() < 0.7 else some
            project.client.set_model_version_tag("churn", version, "approval", answer)
            machine.monitor()
        case "hand":
            machine.versions.move("production", some)
            machine.monitor()
        case kind:
            try:
                machine.roll_back(some if kind == "to" else None, "bo")
            except InputError:
                return


def check(project, served):
    state, serving, versions = project.state, project.aliases["production"], project.versions()
    rounds, awaited = state.rounds.values(), state.open and state.open.chosen
    reviews = {r.chosen: r.review for r in rounds if r.proven and r.ended}
    reports = {r.id: project.report(r) for r in rounds}
    runs = {r.id: project.client.get_run(r.opened.run_id).data.tags for r in rounds}
    pages = [project.dashboard, *reports.values(), *(tags[NOTE] for tags in runs.values())]
    for page in pages + [version.description for version in versions.values()]:
        assert set(re.findall(r"Version (\d+) is in production", page)) <= {serving}
        assert set(re.findall(r"Version (\d+) needs a person", page)) <= {awaited}
    for page in project.dashboard, versions[serving].description, reports[state.latest.id]:
        assert f"Version {serving} is in production now" in page
    assert ("Awaiting a reviewer" in project.dashboard) == bool(awaited)

    for number, version in versions.items():
        title, review = version.description.partition(".")[0], reviews.get(number)
        assert (title in ("Promoted", "Refreshed", "In production")) == (number == serving)
        assert number in served or title not in ("Replaced", "Rolled back")
        assert (version.tags.get("stage") == "production") == (number == serving)
        expected = {None: "lapsed", True: "approved", False: "rejected"}[review and review.approved]
        expected = "pending" if number == awaited else expected if number in reviews else None
        given = version.tags.get("approval")  # one that agrees may stay as it was written
        assert (given and re.match(r"\w+", given)[0]) == expected
        if expected == "rejected" and number != serving:
            assert title == "Rejected"
        if version.tags["verdict"] in ("promoted", "refreshed", "rolled_back"):
            assert state.that_promoted(number)
        if state.that_promoted(number) and number != serving:
            assert f"Version {number} served" in version.description
    for round in rounds:
        assert ('class="verdict good"' in reports[round.id]) == (round.winner == serving)
        assert runs[round.id]["promotion.outcome"] == round.outcome


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_no_page_or_tag_contradicts_the_journal(growing, seed):
    rng, served = random.Random(seed), set()
    growing.start(months=3).promote()
    for _ in range(14):
        served.add(growing.project.aliases["production"])
        play(growing, rng)
        check(growing.project, served)
