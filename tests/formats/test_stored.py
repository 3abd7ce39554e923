"""What a release has stored must open in every later one. The folders here are never edited."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from mlflow.entities import Param

from promotion.errors import PromotionError
from promotion.events.store import EventStore
from promotion.models import packaged
from promotion.online.gate import decide
from promotion.registry.evidence import parse_evidence
from promotion.registry.journal import Journal
from promotion.rounds.live import take_look
from promotion.rounds.policy import look_and_steer

FORMAT_1 = Path(__file__).parent / "1"


@pytest.fixture
def round(project):
    (journal := Journal(project.configure().store)).create()
    entries = json.loads((FORMAT_1 / "journal.json").read_text())
    project.client.log_batch(journal.run_id, params=[Param(*entry) for entry in entries.items()])
    return journal.read().latest


def test_the_journal_and_the_evidence_tell_the_same_story(round):
    assert (round.outcome, round.decided.review.by) == ("rolled_back", "reviewer")
    decision = decide(*parse_evidence((FORMAT_1 / "evidence.json").read_bytes()))
    assert round.candidates[decision.winner].version == round.winner
    assert decision.bounds.lower == pytest.approx(
        [candidate.lower for candidate in round.candidates]
    )


def test_the_event_store_opens_with_its_checkpoint_and_its_requests(project, round):
    config, routing = project.config.frozen(round.opened.settings), round.routed[0].routing
    with closing(EventStore(config)) as events:
        with closing(sqlite3.connect(events.url.database)) as database:
            database.executescript((FORMAT_1 / "events.sql").read_text())
        look = take_look(events, routing, config, routing.until)
        assert look.checkpoint.ledger.tally.count[0] == round.candidates[0].observations
        assert look.reader.latest(routing.until, 100).labelled.sum() == 20
        # The round carries on: the checkpoint is judged, saved in today's format, and read again.
        reopened = replace(round, routing=routing, proven=None, decided=None, rolled_back=None)
        step = look_and_steer(events, reopened, config, routing.until, save=True)
        assert [c.lower for c in step.candidates] == pytest.approx(
            [c.lower for c in round.candidates]
        )
        again = take_look(events, routing, config, routing.until).checkpoint
        assert (again.format, again.missing.moments[0, 0].sum()) == (2, 20)
        assert again.ledger.blocks.sums.sum(axis=1) == pytest.approx(again.ledger.tally.total)


def test_evidence_from_a_later_release_is_refused():
    with pytest.raises(PromotionError, match=r"has format 99.*upgrade"):
        parse_evidence(b'{"format": 99}')


def test_the_model_predicts_as_it_did():
    model = packaged.load((FORMAT_1 / "booster.ubj").read_bytes())
    frame = pd.DataFrame({"spend": [0.5, None], "visits": [3, 1], "city": ["東京", "new"]})
    assert model.predict(frame) == pytest.approx([0.602914, 0.698625], abs=1e-6)
