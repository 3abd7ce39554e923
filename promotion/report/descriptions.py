"""The Markdown lines that MLflow shows on the pages of the model, its versions and its rounds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import shorten
from urllib.parse import quote

from promotion.lifecycle.anomalies import Alert
from promotion.lifecycle.records import Candidate, Decided, RolledBack
from promotion.lifecycle.state import Round
from promotion.report import notes
from promotion.report.advice import how_to_answer, next_step
from promotion.report.markdown import capitalised, escape, format_alert, number, title, with_code
from promotion.report.story import Story, ending, scores, tested, when

REPORT = "report.html"
# Opens a run in the UI's view for model training, and not the one for agents.
VIEW = "?workflowType=machine_learning"
LONGEST_REASON, LONGEST_IN_HISTORY = 1200, 260
MOST_CANDIDATES = 16
MAX_ALERT_COUNT = 5
# So many of the latest events are listed before any older change of production.
RECENT = 3


@dataclass(frozen=True)
class Descriptions:
    """Those of the model with this `name`, whose runs are in that `experiment`."""

    story: Story
    name: str
    experiment: str

    def of_model(self, room: int, remarks: Sequence[str], alerts: Sequence[Alert]) -> list[str]:
        """The dashboard: what serves, alerts, what waits, and as much history as fits."""
        story = self.story
        lines = [f"**{escape(story.now)}**"]
        if story.serving:
            lines[0] += f" {self._version(story.serving)}"
        lines += map(format_alert, alerts[:MAX_ALERT_COUNT])
        if len(alerts) > MAX_ALERT_COUNT:
            lines.append(f"`promotion status` lists {len(alerts) - MAX_ALERT_COUNT} more alerts.")
        lines += [*self._waiting(), *map(with_code, remarks), "**History**, the latest first:"]
        history = [*self._history()][::-1]
        rest = f"- {{}} more. `promotion history` lists all, and so do [the runs]({self._runs})."
        room -= sum(map(notes.length, [*lines, rest])) + 8
        shown = []
        for place in sorted(range(len(history)), key=lambda n: n >= RECENT and not history[n][1]):
            if (room := room - notes.length(history[place][0])) < 0:
                break
            shown.append(place)
        lines += [history[place][0] for place in sorted(shown)]
        return lines + [rest.format(len(history) - len(shown))] * (len(shown) < len(history))

    def of_round(self, round: Round) -> list[str]:
        standing, story = self.story.of_round(round), self.story
        lines = [f"**{standing.title}.** {escape(standing.text)} {self._report(round)}"]
        lines += [_finding(round, tested(round))]
        lines += [f"Next: {with_code(next_step(round, story))}"]
        # MLflow draws a table's cells without any space between them, so this is a list.
        listed = list(round.candidates[:MOST_CANDIDATES])
        if (winner := tested(round)) and winner not in listed:
            listed[-1] = winner
        lines += [f"- {escape(_figures(candidate))}" for candidate in listed]
        return [*filter(None, lines)]

    def of_version(self, version: str, remark: str | None) -> list[str]:
        """It begins without emphasis, which the list of versions would show as asterisks."""
        standing, round = self.story.of_version(version), self.story.homes[version]
        lines = [escape(f"{standing.title}. {standing.text}"), with_code(remark or "")]
        model = f"[the model's history](#/models/{quote(self.name)})"
        if round is None:
            return [*filter(None, lines), f"See {model}."]
        own = next((c for c in round.candidates if c.version == version), tested(round))
        run = f"[the round]({self._run(round)}{VIEW})"
        lines += [_finding(round, own), f"{self._report(round)}, {run} or {model}."]
        if round.chosen == version and not round.ended:
            steps = how_to_answer(round)
            lines += ["To answer:", *(f"{n}. {with_code(s)}" for n, s in enumerate(steps, 1))]
        return [*filter(None, lines)]

    def _waiting(self) -> Iterator[str]:
        story = self.story
        for round in story.rounds:
            if round.proven and not round.ended:
                text, winner = escape(story.of_version(round.proven.winner).text), round.chosen
                yield f"**Awaiting a reviewer.** {text} {self._version(str(winner))} to answer."
            elif not round.ended:
                text = escape(story.of_round(round).text.removesuffix(story.now))
                yield f"**A round awaits traffic.** {text} {self._report(round)}"
            elif round.routing:
                yield f"Version {round.winner} is watched until {when(round.routing.until)}."
        if all(round.ended for round in story.rounds):
            yield "Nothing awaits approval."

    def _history(self) -> Iterator[tuple[str, bool]]:
        """Each event's line, and whether it moved production."""
        rounds = self.story.state.rounds
        cancelled = {id(r.rolled_back): r for r in rounds.values() if not r.winner}
        for event in self.story.state.events:
            if isinstance(event, RolledBack) and not event.is_repair:
                heading = "Moved" if event.goes_forward else "Rolled back"
                text, round = _short(event.reason), cancelled.get(id(event))
                text += " That cancelled a round." * bool(round)
            elif isinstance(event, Decided) and (round := rounds[event.round]).decided is event:
                heading, text = ending(round), _short(event.reason)
                if event.winner:
                    heading, text = self.story.promotion(event), _promotion(round)
            else:
                continue
            line = f"- {when(event.at)} **{heading}.** {escape(text)}"
            moved = isinstance(event, RolledBack) or bool(event.winner)
            yield f"{line} {self._report(round, 'Report')}" if round else line, moved

    @property
    def _runs(self) -> str:
        return f"#/experiments/{self.experiment}/runs"

    def _run(self, round: Round) -> str:
        return f"{self._runs}/{round.opened.run_id}"

    def _report(self, round: Round, text: str = "Open the report") -> str:
        return f"[{text}]({self._run(round)}/artifacts/{REPORT}{VIEW})"

    def _version(self, version: str) -> str:
        return f"[Open version {version}](#/models/{quote(self.name)}/versions/{version})"


def _finding(round: Round, candidate: Candidate | None) -> str:
    said = scores(candidate, round) if candidate else ""
    said += f" The round's verdict: {round.finding[:LONGEST_REASON]}" * bool(round.finding)
    return escape(said)


def _promotion(round: Round) -> str:
    replaced, own = round.opened.production, tested(round)
    said = f"Version {round.winner} " + (
        f"replaced version {replaced}." if replaced else "was the first."
    )
    said += f" {(own and scores(own, round)) or _short(round.finding)}"
    if review := round.review:
        said += " " + _short(f"Approved by {review.by}: {review.why}".rstrip(":. ") + ".")
    return said


def _short(text: str) -> str:
    return shorten(text, LONGEST_IN_HISTORY, placeholder=" …")


def _figures(c: Candidate) -> str:
    text = f"{capitalised(c.name)}: {title(c.verdict or 'staged').lower()}"
    if c.objection:
        text += f"; it {c.objection}"
    if c.advantage is not None:
        advantage, lower, upper = map(number, (c.advantage, c.lower, c.upper))
        text += f"; advantage {advantage} ({lower} to {upper}) over {c.observations:,} observations"
    return f"{text}."
