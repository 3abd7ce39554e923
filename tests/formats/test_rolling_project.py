"""A rolling project with format 2 of the journal and the model opens and carries on.

Its rounds promoted a model, held a month of flipped labels, and refreshed. The last one then
refreshed on 60 rows dated 2074, and stored that cutoff.
"""

from pathlib import Path

import pandas as pd
import pytest

from tests.formats.test_project import restore_project
from tests.rolling import month
from tests.rounds.test_rolling import model_of

ARCHIVE = Path(__file__).parent / "2" / "rolling_project.tar.xz"


def test_its_model_predicts_an_unseen_category_as_it_did(project):
    restore_project(ARCHIVE, project.folder)
    rows = pd.DataFrame(
        {"spend": 0.5, "visits": 3, "city": ["東京", "new", None], "day": "2024-07-01"}
    )
    assert model_of(project, "13").predict(rows) == pytest.approx(
        [0.28086, 0.741388, 0.741388], abs=1e-6
    )


@pytest.mark.slow
def test_its_future_cutoff_recovers_and_its_held_month_stays_out_of_training(project):
    restore_project(ARCHIVE, project.folder)
    project.write("landing/05.csv", month(5))
    result = project.promote()
    assert (result.outcome, result.previous) == ("refreshed", "13")
    assert project.versions()[result.production].tags["trained_until"] == "2024-06-28"
    assert any("up to 2024-04-29, stay out of training" in note for note in result.notes)
