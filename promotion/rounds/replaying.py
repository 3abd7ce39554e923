"""`promotion.replay`: today's gate, applied to the evidence that a round has stored."""

from dataclasses import dataclass
from pathlib import Path

from promotion.config import load_config
from promotion.errors import InputError
from promotion.lifecycle.records import Candidate
from promotion.registry.evidence import load_evidence
from promotion.registry.journal import Journal
from promotion.registry.runs import Runs
from promotion.registry.store import Store
from promotion.rounds.choice import chosen
from promotion.rounds.judge import Judgement


@dataclass(frozen=True)
class Replay:
    """What the gate says of a round today.

    `winner` is the version that it chooses, before any approval or refit, or None.
    """

    round: str
    winner: str | None
    reason: str
    candidates: tuple[Candidate, ...]


def replay(config: str | Path = "promotion.toml", round: str | None = None) -> Replay:
    """Decide a round again from its stored evidence. This reads no data, and changes nothing.

    `round` is the id of a round or of its run in MLflow. By default it is the latest one.
    """
    settings = load_config(config)
    found = (
        Journal(store := Store.of(settings)).read().tested(None if round is None else str(round))
    )
    if not (stored := load_evidence(Runs(store), found.opened.run_id)):
        raise InputError(f"round {found.id} has no stored evidence")
    judgement = Judgement.of(found, settings.frozen(found.opened.settings), *stored)
    step = chosen(found, judgement)
    return Replay(found.id, step.winner, step.reason, step.candidates)
