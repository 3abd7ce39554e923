from pathlib import Path

import pytest

from harness.project import Project
from promotion_flows import demo, demo_year

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_demo_replaces_its_incumbent_through_shadow_and_a_rehearsal(tmp_path):
    project = Project(tmp_path)
    project.path.write_text((ROOT / "promotion.toml").read_text() + "[search]\ntrials = 3\n")
    for _ in range(2):
        demo.prepare(project.config)
    assert set(project.versions()) == {"1"}
    result = project.promote()
    assert (result.outcome, result.previous) == ("promoted", "1")
    assert sum(candidate.served for candidate in result.candidates) > 10_000


@pytest.mark.slow
@pytest.mark.full
def test_the_year_holds_august_and_refreshes_after_it(tmp_path):
    outcomes = demo_year.play(tmp_path, trials=3, flights=15_000)
    assert outcomes[4:6] == ["awaiting_approval", "refreshed"]
    assert outcomes.count("awaiting_approval") == 1
