"""Making MLflow's pages and tags say what the journal says. This can be repeated at any time.

The journal's run keeps a digest of what each round's pages were last made to say. So only the
pages whose story has changed are written, and one that a crash or an outage skipped is made up.
"""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from mlflow.entities.model_registry import ModelVersion

from promotion.errors import first_line
from promotion.lifecycle.anomalies import Alert
from promotion.lifecycle.state import Round
from promotion.registry.journal import Journal
from promotion.registry.runs import NOTE, Runs
from promotion.registry.versions import Versions
from promotion.report import answers, notes
from promotion.report.descriptions import Descriptions
from promotion.report.story import Story

log = logging.getLogger(__name__)

SHOWN_TAG = "promotion.shown."
# The versions that served, and were in no round.
OTHERS = "others"
# After an upgrade every page is due. What is not written in this time is left to the next run.
SECONDS = 15

Tags = dict[str, str | None]
# A version's tags, and the lines of its description.
Page = tuple[Tags, list[str]]
UNRECORDED: Page = {"verdict": "untested"}, []


@dataclass
class Publisher:
    """Writes one model's pages. `remarks` gathers what it has to say about people's tags."""

    journal: Journal
    list_alerts: Callable[[], Sequence[Alert]] = tuple
    remarks: list[str] = field(default_factory=list)
    _written: dict[str, str] = field(default_factory=dict)
    _failed: set[str] = field(default_factory=set)

    def publish(self, news: Collection[str] = ()) -> None:
        """Bring all pages up to date. The rounds in `news` have evidence that is new."""
        deadline, journal = time.monotonic() + SECONDS, self.journal
        self._written, self._failed = {}, set()
        # Writes are last-wins, so look again until nobody has changed the story meanwhile.
        while journal.state.events and self._write(set(news), deadline):
            news, length = (), journal.length
            journal.read()
            if length == journal.length:
                break

    def _write(self, news: set[str], deadline: float) -> bool:
        """Whether anything was due."""
        journal, story = self.journal, story_of(self.journal)
        said = Descriptions(story, journal.store.name, journal.experiment_id)
        remarks, due = self._remarks(story), False
        owned: dict[str, list[str]] = defaultdict(list)
        for version, home in story.homes.items():
            owned[home.id if home else OTHERS].append(version)

        self._describe_model(said, remarks.get(story.awaited or ""))
        for round in (*reversed(story.rounds), None):
            key = round.id if round else OTHERS
            pages = {v: (story.tags(v), said.of_version(v, remarks.get(v))) for v in owned[key]}
            lines = said.of_round(round) if round else []
            digest = hashlib.sha256(repr((pages, lines)).encode()).hexdigest()[:16]
            shown = self._written.get(key, journal.tags.get(SHOWN_TAG + key))
            if key in news or (digest != shown and time.monotonic() < deadline):
                due, whole = True, self._update_versions(story, key, pages)
                whole &= self._update_run(story, round, lines) if round else True
                self._written[key] = digest = digest * whole
                journal.store.client.set_tag(str(journal.run_id), SHOWN_TAG + key, digest)
        return due

    def _update_versions(self, story: Story, round: str, pages: dict[str, Page]) -> bool:
        versions, whole = Versions(self.journal.store), True
        staged = {str(version.version): version for version in versions.tagged("round", round)}
        if round in story.state.rounds and story.state.rounds[round].ended:
            # A round that was cut short may have registered versions that it never recorded.
            pages = dict.fromkeys(staged.keys() - story.homes.keys(), UNRECORDED) | pages
        for number, (tags, lines) in pages.items():
            if version := staged.get(number) or versions.get(number):
                versions.tag(number, _changes(version, tags))
                write = partial(versions.describe, number)
                whole &= self._describe(version.description or "", lines, write)
        return whole

    def _remarks(self, story: Story) -> dict[str, str]:
        """Set aside the answers on versions that await none, and say so on their pages."""
        versions, found = Versions(self.journal.store), remarks_on_tags(self.journal, story)
        self.remarks += [said for said, _ in found.values() if said not in self.remarks]
        for number, (_, stray) in found.items():
            if stray:
                restored = story.tags(number)[answers.APPROVAL]
                versions.tag(number, {answers.IGNORED: stray, answers.APPROVAL: restored})
        awaited = story.awaited
        aside = {str(v.version): v.tags[answers.IGNORED] for v in versions.having(answers.IGNORED)}
        remarks = {n: answers.ignored(n, v, awaited) for n, v in aside.items() if n != awaited}
        return remarks | {number: said for number, (said, _) in found.items()}

    def _describe_model(self, said: Descriptions, remark: str | None) -> None:
        versions = Versions(self.journal.store)
        if (before := versions.model_description()) is not None:
            lines = said.of_model(
                notes.room(before), [remark] if remark else [], self.list_alerts()
            )
            self._describe(before, lines, versions.describe_model)

    def _update_run(self, story: Story, round: Round, lines: list[str]) -> bool:
        store, run_id = self.journal.store, round.opened.run_id
        run = Runs(store).find(run_id)
        if not run or run.info.lifecycle_stage != "active":
            return True
        if run.data.tags.get("promotion.outcome") != round.outcome.value:
            store.client.set_tag(run_id, "promotion.outcome", round.outcome.value)
        if round.ended and run.info.status != "FINISHED":
            store.client.update_run(run_id, status="FINISHED")
        from promotion.report.page import write_report  # slow to import

        note = partial(store.client.set_tag, run_id, NOTE)
        described = self._describe(run.data.tags.get(NOTE, ""), lines, note)
        return self._attempt("report", partial(write_report, store, story, round, run)) & described

    def _describe(self, before: str, lines: list[str], write: Callable[[str], object]) -> bool:
        text = notes.with_ours(before, lines)
        return text == before or self._attempt("description", partial(write, text))

    def _attempt(self, kind: str, write: Callable[[], object]) -> bool:
        """No outcome depends on a page. After one failure, its kind waits for the next run."""
        try:
            if kind not in self._failed:
                write()
        except Exception as error:  # noqa: BLE001 (a rollback must work without the artifact store)
            log.warning("A %s in MLflow was not updated: %s", kind, first_line(error))
            self._failed.add(kind)
        return kind not in self._failed


def story_of(journal: Journal) -> Story:
    return Story(journal.state, Versions(journal.store).production(journal.state.alias).version)


def remarks_on_tags(journal: Journal, story: Story) -> dict[str, tuple[str, str | None]]:
    """What to say of each approval tag that has no effect, with its value if it is out of place."""
    versions, found = Versions(journal.store), dict[str, tuple[str, str | None]]()
    awaited = story.awaited
    for version in versions.having(answers.APPROVAL):
        number = str(version.version)
        if number == awaited:
            if said := answers.unclear(number, version.tags):
                found[number] = said, None
        elif story.homes.get(number):
            tag = {answers.APPROVAL: version.tags[answers.APPROVAL]}
            if answers.is_stray(tag, story.tags(number)[answers.APPROVAL]):
                found[number] = (
                    answers.ignored(number, value := answers.written(tag), awaited),
                    value,
                )
    length = journal.length
    if found:  # another process may have recorded what made these tags right
        journal.read()
    return found if journal.length == length else {}


def _changes(version: ModelVersion, tags: Tags) -> Tags:
    """While a version waits, its tag is the reviewer's to write."""
    theirs = tags.get(answers.APPROVAL) == answers.PENDING and answers.APPROVAL in version.tags
    changes = {key: value for key, value in tags.items() if version.tags.get(key) != value}
    return {k: v for k, v in changes.items() if not (theirs and k == answers.APPROVAL)}
