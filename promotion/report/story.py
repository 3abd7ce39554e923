"""What the journal says of each round and version, in plain sentences that every page shares.

Only the latest round, and the one behind the version in production, say what serves now. So when
production moves, a few pages change, however long the history is.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from promotion.config import is_loss
from promotion.lifecycle.phases import Phase
from promotion.lifecycle.records import UNNAMED, Candidate, Decided, RolledBack
from promotion.lifecycle.state import Round, State
from promotion.lifecycle.tenures import Tenure, tenures
from promotion.report.markdown import capitalised, number, title

Tone = Literal["good", "open", "past", "bad"]
BY_HAND = "by hand, and not by a round or a rollback"
ROLLED_BACK = "Rolled back"
UNTESTED = Phase.SEARCHING, Phase.STAGED


@dataclass(frozen=True)
class Standing:
    """How a round or a version stands today: in a word or two, and in full."""

    title: str
    tone: Tone
    text: str


@dataclass(frozen=True)
class Story:
    """A model's journal, and the version that its alias names."""

    state: State
    serving: str | None

    @cached_property
    def rounds(self) -> list[Round]:
        """Those that have a page. One that is still searching has nothing to show."""
        return [round for round in self.state.rounds.values() if round.phase not in UNTESTED]

    @cached_property
    def tenures(self) -> list[Tenure]:
        return tenures(self.state, self.serving)

    @cached_property
    def homes(self) -> dict[str, Round | None]:
        """Each version that has a page, with the last round that it was in, if there is one."""
        homes: dict[str, Round | None] = dict.fromkeys(self._last_tenures)
        for round in self.rounds:
            homes |= {c.version: round for c in round.candidates if c.registered}
            homes |= {round.chosen: round} if round.chosen else {}
        return homes

    @property
    def awaited(self) -> str | None:
        """The version that awaits approval."""
        return self.state.open.chosen if self.state.open else None

    @property
    def can_be_undone(self) -> bool:
        """Whether a plain `rollback` would move production."""
        if isinstance(start := self.tenures[-1].start, RolledBack):
            return bool(start.source) and start.goes_forward
        return start is not None and self.tenures[-2].version is not None

    @property
    def now(self) -> str:
        """A sentence that says what serves, and since when."""
        if self.serving is None:
            return "Nothing is in production."
        said, start = f"Version {self.serving} is in production now", self.tenures[-1].start
        if start:
            return f"{said}, since {when(start.at)}."
        return f"{said}." + f" It was put there {BY_HAND}." * (len(self.tenures) > 2)

    def of_round(self, round: Round) -> Standing:
        current = round is self.rounds[-1] or round is self.homes.get(self.serving or "")
        if not round.winner:
            heading, tone, text = _without_promotion(round)
        elif round.winner == self.serving:
            return self._service(round.winner)
        else:
            heading, tone, text = vars(self._service(round.winner)).values()
        return Standing(heading, tone, f"{text} {self.now}" if current else text)

    def of_version(self, version: str) -> Standing:
        round = self.homes[version]
        chosen = round is not None and round.chosen == version
        if round and chosen and not round.winner and version != self.serving:
            heading, tone, text = _without_promotion(round)
            if version not in self._last_tenures:
                return Standing(heading, tone, text)
            return Standing(heading, tone, f"{text} {self._service(version).text}")
        if round is None or chosen or version == self.serving:
            return self._service(version)
        own = next(c for c in round.candidates if c.version == version)
        heading = title(own.verdict or ("untested" if round.ended else "under test"))
        text = _result(own, round)
        if version in self._last_tenures:
            text += f" {self._service(version).text}"
        return Standing(heading, "past" if round.ended else "open", text)

    def tags(self, version: str) -> dict[str, str | None]:
        """The tags that a version should have. None is one that it should not."""
        if not (round := self.homes[version]):
            return {}
        tags = {"approval": None, **self._approvals.get(version, {})}
        verdict = next((c.verdict for c in round.candidates if c.version == version), None)
        if version == round.winner and self._service(version).title != ROLLED_BACK:
            verdict = "refreshed" if round.refreshes else "promoted"
        elif round.parent and version == round.chosen:
            verdict = round.outcome.value if round.winner or not round.ended else tags["approval"]
        return tags | {"verdict": (verdict or "untested") if round.ended or round.proven else None}

    def _service(self, version: str) -> Standing:
        """How the last tenure of a version began, or ended."""
        place = self._last_tenures[version]
        start = self.tenures[place].start
        if version == self.serving:
            if isinstance(start, Decided):
                return Standing(self.promotion(start), "good", self.now)
            return Standing("In production", "good", f"{self.now} {start.reason if start else ''}")
        after = self.tenures[place + 1]
        again = any(tenure.version == version for tenure in self.tenures[:place])
        served = f"Version {version} served{' again' * again}"
        served += f" from {when(start.at)}" if start else ""
        if not (end := after.start):
            then = f"version {after.version} was put there" if after.version else "it was taken out"
            return Standing("Replaced", "past", f"{served} until {then} {BY_HAND}.")
        text = f"{served} until {when(end.at)}, when version {after.version} replaced it."
        if isinstance(end, Decided):
            return Standing("Replaced", "past", text)
        if end.goes_forward:
            return Standing("Replaced", "past", f"{text} {end.reason}")
        return Standing(ROLLED_BACK, "bad", f"{text} {end.reason}")

    def promotion(self, entry: Decided) -> str:
        return "Refreshed" if self.state.rounds[entry.round].refreshes else "Promoted"

    @cached_property
    def _last_tenures(self) -> dict[str, int]:
        return {each.version: place for place, each in enumerate(self.tenures) if each.version}

    @cached_property
    def _approvals(self) -> dict[str, dict[str, str | None]]:
        return {r.proven.winner: _approval_tags(r) for r in self.rounds if r.proven}


def when(time: datetime | float) -> str:
    moment = time if isinstance(time, datetime) else datetime.fromtimestamp(time, UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"


def baseline_name(round: Round) -> str:
    if round.opened.baseline:
        return f"version {round.opened.baseline}"
    logged = round.opened.settings.get("online", {}).get("baseline")
    return "the logged predictions" if logged else "the constant predictor"


def tested(round: Round) -> Candidate | None:
    """The candidate whose evidence stands behind the round's choice, if it made one."""
    version = round.parent or round.chosen
    return next((c for c in round.candidates if c.version == version), None)


def gain(candidate: Candidate) -> float | None:
    """The advantage, as a share of the baseline's score."""
    if candidate.advantage is None or not candidate.baseline_score:
        return None
    return candidate.advantage / abs(candidate.baseline_score)


def scores(candidate: Candidate, round: Round) -> str:
    """A sentence with both models' scores, if the journal has them."""
    if candidate.score is None or (share := gain(candidate)) is None:
        return ""
    side, name = "lower" if is_loss(round.reward) else "higher", capitalised(candidate.name)
    if candidate.verdict == "refitted":
        name = f"The recipe of version {round.chosen}, tested as {candidate.name},"
    how = f"{abs(share):.1%} {'better' if share > 0 else 'worse'} than"
    return (
        f"{name} scored {how if abs(share) >= 0.0005 else 'the same as'} {baseline_name(round)}: "
        f"{round.reward} {number(candidate.score)} against {number(candidate.baseline_score)} "
        f"({side} is better)."
    )


def ending(round: Round) -> str:
    """How a round that promoted nothing ended, in a word."""
    decided = round.decided
    if decided is None or decided.cancelled or decided.abandoned:
        return "Cancelled"
    if decided.review and not decided.review.approved:
        return "Rejected"
    return "Halted" if decided.halted else "Lapsed" if round.proven else "Kept"


def _without_promotion(round: Round) -> tuple[str, Tone, str]:
    proven = round.proven
    if not round.ended and proven:
        until = f"Version {proven.winner} needs a person's approval by {when(proven.deadline)}."
        return "Awaiting approval", "open", until
    if not round.ended:
        assert round.routing
        stage, until = round.routing.stage, when(round.routing.until)
        share = f", serving {1 - round.routing.chances[0]:.0%} of traffic" * (stage == "canary")
        return "Waiting", "open", f"The candidates are in {stage}{share}, at most until {until}."
    heading, ended = ending(round), when(round.ended)
    if heading == "Cancelled":
        text = f"The round was cancelled on {ended}"
        text += f", and the pending approval of version {proven.winner} lapsed." if proven else "."
        if isinstance(back := round.rolled_back, RolledBack):
            text += f" {back.reason}"
    elif proven:
        how = "was rejected" if heading == "Rejected" else "stopped waiting for approval"
        text = f"Version {proven.winner} {how} on {ended}, so the round did not promote it."
    else:
        text = f"The round ended on {ended}, and promoted nothing."
    return heading, "bad" if heading in ("Rejected", "Halted") else "past", text


def _result(candidate: Candidate, round: Round) -> str:
    """What became of a candidate that was not chosen."""
    name = capitalised(candidate.name)
    if candidate.verdict == "refitted":
        return f"{name} won its round. Version {round.chosen} is its recipe, refitted on all rows."
    if candidate.objection:
        return f"{name} {candidate.objection}."
    if not (round.ended or round.proven):
        return f"{name} is being tested on live traffic."
    return f"{name} was not chosen."


def _approval_tags(round: Round) -> dict[str, str | None]:
    if not round.ended:
        return {"approval": "pending"}
    if not (review := round.review):
        return {"approval": "lapsed"}
    reviewer = None if review.by == UNNAMED else review.by
    return {"approval": "approved" if review.approved else "rejected", "reviewer": reviewer}
