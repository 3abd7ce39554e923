"""What a round may risk, given the rounds before it: its alpha, and its margin.

Rows buy alpha once against each production model. A nightly round over a rolling 28-day file sees
each row 28 times, and with a whole alpha every night, luck would soon win. So a round gets alpha
times the share of its rows that are new.

Under a negative margin, what earlier promotions gave away counts against the next, until won back.
"""

import io
from dataclasses import dataclass

import numpy as np

from promotion.arrays import Ints
from promotion.config import Config
from promotion.data.overlap import NO_MARKS, Footprint
from promotion.lifecycle.records import Opened
from promotion.lifecycle.state import Round, State
from promotion.registry.runs import Runs

FILE = "rows.npy"
# The n-th round with next to no new rows still gets this share over n(n + 1). However many there
# are, they add up to this share.
REPEATS = 1 / 20
# Rows match by chance, and two files may share the day on which one ends and the other begins.
ALL_NEW = 0.95


@dataclass(frozen=True)
class Allowance:
    """A round's alpha, and the share of its rows that are new.

    `marks` identify the undated rows that have been evidence, this round's among them.
    """

    alpha: float
    new_rows: float = 1.0
    marks: Ints | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        if self.new_rows == 1:
            return ()
        return (
            f"Earlier rounds tested {1 - self.new_rows:.0%} of these rows against the same "
            f"production model, so this round's alpha is {self.alpha:.2g}.",
        )

    def save(self, runs: Runs, run_id: str) -> None:
        if self.marks is not None and len(self.marks):
            np.save(content := io.BytesIO(), self.marks)
            runs.write(run_id, FILE, content.getvalue())


def allowance(
    config: Config,
    footprint: Footprint,
    digests: dict[str, str],
    production: str | None,
    state: State,
    runs: Runs,
) -> Allowance:
    if config.live:
        return Allowance(config.online.alpha)
    rounds = state.rounds.values()
    earlier = [r.opened for r in rounds if r.opened.production == production and r.alpha_spent]
    marks = NO_MARKS
    marked = next((opened for opened in reversed(earlier) if not opened.span), None)
    if marked and not footprint.span and runs.has(marked.run_id, FILE):
        marks = np.load(io.BytesIO(runs.read(marked.run_id, FILE)))
    new = footprint.new_share(filter(None, map(_get_used_span, earlier)), marks)
    if _traffic_digest(digests, config.data.holdout) in (
        _traffic_digest(opened.digests, opened.settings.get("data", {}).get("holdout"))
        for opened in earlier
    ):
        new = 0.0
    new = 1.0 if new >= ALL_NEW else new
    n = 1 + sum(opened.new_rows < REPEATS / 2 for opened in earlier)
    share = max(new, REPEATS / (n * (n + 1)))
    return Allowance(config.online.alpha * share, new, footprint.joined(marks))


def margin_of(state: State, round: Round, margin: float) -> float:
    """The margin against the round's baseline, on files and on live traffic alike."""
    anchored = round.opened.baseline != round.opened.production
    return margin if anchored else remaining_margin(state, round.opened.production, margin)


def anchor(state: State, version: str | None) -> str | None:
    """The last model, up to `version`, that is proven to have lost nothing."""
    return _descent(state, version)[0]


def remaining_margin(state: State, production: str | None, margin: float) -> float:
    """The margin against production, for a round that cannot test against the anchor instead."""
    return margin if margin >= 0 else min(0.0, margin + _descent(state, production)[1])


def _descent(state: State, version: str | None) -> tuple[str | None, float]:
    """The anchor, and the most that `version` may have lost against it."""
    steps = []
    for round in reversed(state.rounds.values()):  # a challenger may have served before
        if not version or round.winner != version:
            continue
        lower = (
            next(c.lower for c in round.candidates if c.version in (version, round.parent)) or 0.0
        )
        # The constant predictor never served, so nothing is lost against it.
        real = round.opened.baseline or round.opened.settings.get("online", {}).get("baseline")
        steps.append((version, lower if real else 0.0))
        version = round.opened.baseline
    anchor, lost = version, 0.0
    for promoted, lower in reversed(steps):
        lost = max(0.0, lost - lower)
        anchor = anchor if anchor and lost else promoted
    return anchor, lost


def _get_used_span(opened: Opened) -> tuple[float, float] | None:
    """An earlier release let misdated rows extend a rolling round's span past the clock."""
    if opened.span and opened.rolling:
        return opened.span[0], min(opened.span[1], opened.at.timestamp())
    return opened.span


def _traffic_digest(digests: dict[str, str], holdout: object) -> tuple[str | None, ...]:
    """The same bytes are the same rows, however a change of settings has them read."""
    return (digests.get("train"), str(holdout)) if holdout else (digests.get("traffic"),)
