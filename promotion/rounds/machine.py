"""The machine that moves a model's rounds through their phases. Nothing else ends a round.

`_next_step` asks what a round should do in its phase, and `_take` writes that to the journal. A
promotion or a rollback is in the journal before the alias moves, so any run can finish what a
killed one left.
"""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from promotion.config import DAY, Config
from promotion.data.sources import Sources
from promotion.errors import InputError, LeaseLostError, quoted
from promotion.events.source import sources_of
from promotion.events.store import EventStore
from promotion.lifecycle.anomalies import Alert
from promotion.lifecycle.phases import WAITING, Action, Phase, Step, with_verdict
from promotion.lifecycle.records import Decided, Proven, Review, Routed, Settled, WatchEnded
from promotion.lifecycle.state import Round
from promotion.registry.journal import Journal
from promotion.registry.lease import lease, require_vacancy
from promotion.registry.store import Store
from promotion.registry.versions import Versions
from promotion.report.alerts import list_alerts
from promotion.report.answers import APPROVAL, PENDING
from promotion.report.publishing import Publisher
from promotion.rounds import approval, release, routings, status
from promotion.rounds.opening import LoadedRound, Request
from promotion.rounds.proposals import find_columns_to_propose
from promotion.rounds.runner import Runner
from promotion.rounds.status import Result

if TYPE_CHECKING:
    from promotion.rounds.inputs import Inputs

log = logging.getLogger(__name__)

# The phases in which a round works on its data, and what a runner calls that work.
WORK = {Phase.SEARCHING: "search", Phase.STAGED: "online"}


class Machine:
    """One config's rounds. Its stores and sources default to those that the config names.

    Modules that train or judge are slow to import, so each waits until a phase needs it.
    """

    def __init__(
        self,
        config: Config,
        store: Store | None = None,
        events: Callable[[Config], EventStore] = EventStore,
        clock: Callable[[], float] = time.time,
        runner: Runner | None = None,
        sources: Callable[[Config], Sources] | None = None,
    ) -> None:
        self.config, self.events, self.clock = config, events, clock
        self.sources = sources or (lambda config: sources_of(config, now=clock()))
        self.runner, self.journal = runner or Runner(), Journal(store or Store.of(config))
        self.state, self.versions = self.journal.state, Versions(self.journal.store)
        self.pages = Publisher(self.journal, self._list_alerts)

    def promote(self, again: bool = False, phases: Collection[Phase] = WORK) -> Result:
        """Open or resume the config's round, and move it as far as today's evidence allows.

        Work is done only in `phases`. Bad config or data raises before anything is written.
        """
        result = self._unless_busy(partial(self._promote, again, phases))
        last = self.state.latest
        if last and phases is WORK and find_columns_to_propose(self.state, last, result.production):
            result = self._unless_busy(partial(self._promote, False, phases))
        return self._remarked(result)

    def monitor(self) -> Result:
        """Move the rounds that wait for traffic or for a person. This never starts a search."""
        self.journal.read()
        return self._remarked(self._unless_busy(self._monitor))

    def review(self, answer: Review) -> Result:
        """Approve or reject, once the guardrails have had their say. A repeat changes nothing."""
        was_open = self.journal.read().open
        if answer.approved:
            self._monitor(must_act=True)
        if was_open and not self.state.open:
            pass  # a guardrail, a tag or the deadline has just ended it
        elif not (answer.approved or was_open) and (lost := self._lost_watch()):
            reason = "The watch was given up, since its event store was lost."
            self._act(lost, Step(Action.END_WATCH, reason))
        elif seen := approval.addressed(self.state, answer):
            with lease(self.journal, preempt=not answer.approved):
                self._settle()
                round = self.state.rounds[seen.id]
                if not round.ended and round.proven == seen.proven:  # what the reviewer saw
                    self._take(round, approval.answered(round, answer, self.clock()))
        return self._add_alerts(status.latest(self.journal, self.config))

    def roll_back(self, to: str | None = None, by: str = "", why: str = "") -> Result:
        """Restore version `to`, or else the one that production replaced, and end any round."""
        journal, state, alias = self.journal, self.journal.read(), self.config.alias
        self.versions.require_alias(alias)
        idle = state.settled and not state.open and not release.is_repair(journal, alias, to)
        if idle and release.rollback_to_make(journal, alias, to) is None:
            log.warning("That rollback has been made already, so nothing changes.")
            return self._add_alerts(status.latest(journal, self.config))
        with lease(journal, preempt=True):
            if to and release.is_repair(journal, alias, to):
                log.warning("That only makes the alias and the stage agree, and is not recorded.")
                self.versions.move(alias, to)
                self.pages.publish()
            else:
                self._roll_back(to, by, why)
        return self._add_alerts(status.latest(journal, self.config))

    def _next_step(self, round: Round, inputs: Inputs | None = None) -> Step:
        """What the round should do now. `inputs` are needed only in the phases of `WORK`."""
        if overtaken := release.overtaken(self.journal, round):
            return overtaken
        match round.phase:
            case Phase.SEARCHING if inputs:
                from promotion.rounds.candidates import stage
                from promotion.rounds.trials import searched

                return stage(self.journal, round, inputs, self.runner, searched)
            case Phase.STAGED if inputs and round.opened.rolling:
                from promotion.rounds.refresh import judge_new_rows

                return judge_new_rows(self.journal, round, inputs, self.runner)
            case Phase.STAGED if inputs and not inputs.config.live:
                from promotion.rounds.files import judge_files

                return judge_files(self.state, round, inputs, self.runner.progress)
            case Phase.STAGED if inputs:
                from promotion.rounds.assessing import at_live_start
                from promotion.rounds.files import terms_of

                terms = terms_of(self.state, round, inputs)
                with closing(self.events(self.config)) as events:
                    first = routings.first(round, terms, events.id, inputs.config, self.clock())
                return at_live_start(Step(Action.CONTINUE, routing=first), round, inputs)
            case Phase.SHADOW | Phase.CANARY | Phase.WATCH:
                return self._steer(round)
            case Phase.AWAITING_APPROVAL:
                step = self._steer(round) if round.routing else Step(Action.CONTINUE)
                halted = step.action is Action.KEEP
                return step if halted else approval.due(self.versions, round, self.clock()) or step
        raise AssertionError(f"a round has nothing to do in the phase {round.phase}")

    def _take(self, round: Round, step: Step) -> None:
        """Write a step to the journal, under the lease, and make the registry show it."""
        release.keep_evidence(self.journal, round, step)
        if step.action not in (Action.STAGE, Action.CONTINUE):
            # The alias may have moved, or moved back, since the step was chosen.
            still = Step(Action.CONTINUE) if step.void else step
            step = release.overtaken(self.journal, round) or still
        match step.action:
            case Action.STAGE if step.staged:
                self.journal.append(step.staged)
            case Action.CONTINUE if step.routing:
                for ended in routings.displaced(self.state, step.routing):
                    self.journal.append(ended)
                self.journal.append(Routed(plan=step.routing))
            case Action.PROMOTE if step.winner:
                self._put_forward(round, step, step.winner)
            case Action.KEEP:
                self._end(round, step)
            case Action.ROLL_BACK:
                self.journal.append(release.going_back(self.versions, round, step))
            case Action.END_WATCH:
                self.journal.append(WatchEnded(round=round.id, reason=step.reason))
        self._settle()

    def _put_forward(self, round: Round, step: Step, winner: str) -> None:
        """Promote the winner, or have it wait if it needs an approval that it lacks."""
        config, now, routing = self._config_of(round), self.clock(), round.routing
        theirs = (c.changes for c in step.candidates if c.challenger and c.version == winner)
        changes = next(theirs, round.opened.changes)
        if step.review:
            release.require_files(self.journal, winner, "run `promotion reject`")
        if step.review or not (config.online.approval or changes or step.held):
            watch = routing and routings.watch(routing, config, winner, now)
            return self._end(round, step, watch=watch)
        # Written first, so that a tag set before the proof approves nothing.
        self.versions.tag(winner, {APPROVAL: PENDING, "reviewer": None})
        if routing:
            waiting = routings.awaiting_approval(routing, config, winner, now)
            self.journal.append(Routed(plan=waiting))
        because = f" Approval is required because {'; '.join(changes)}." if changes else ""
        proven = Proven(
            round=round.id,
            reason=step.reason + because,
            winner=winner,
            candidates=with_verdict(step.candidates, winner, "held" if step.held else "proven"),
            deadline=now + config.online.max_days * DAY,
            alerts=step.alerts,
        )
        return self.journal.append(proven)

    def _end(self, round: Round, step: Step, **more: Any) -> None:
        candidates = with_verdict(step.candidates, step.winner)
        said = {"reason": step.reason, "halted": step.halted, "review": step.review, **more}
        said["alerts"] = step.alerts
        self.journal.append(
            Decided(round=round.id, winner=step.winner, candidates=candidates, **said)
        )

    def _settle(self) -> None:
        """Make the registry show all that the journal has decided."""
        if not self.state.settled:
            if (round := self.state.promoting) and (step := release.withdrawn(self.journal, round)):
                self._end(round, step)
            release.carry_out(self.journal)
            self.pages.publish(news=self.state.unsettled)
            self.journal.append(Settled())

    def _promote(self, again: bool, phases: Collection[Phase]) -> Result:
        journal, state = self.journal, self.journal.read()
        self.versions.require_alias(self.config.alias)
        waited, length = state.open is not None and state.open.blocking, journal.length
        monitored = self._monitor()
        if waited:  # such a round keeps its settings, and needs no files
            return status.with_edits_noted(monitored, state, self.config)
        request = Request.of(self.config, journal, self.sources(self.config), again, self.clock())
        if request.too_few:
            news = journal.length > length or state.open
            return monitored if news else status.waiting(request.too_few, journal, self.config)
        if (round := request.finished()) is None:
            require_vacancy(journal)
            loaded = request.load(self.runner)
            with lease(journal):
                self._settle()
                round = request.resumed() or request.finished() or self._open(request, loaded)
                if round.phase in WORK:
                    work = partial(self._work, round.id, loaded.inputs, phases)
                    return self.runner.run("round", work)
        same = round.ended and (monitored.round, monitored.outcome) == (round.id, round.outcome)
        return monitored if same else status.describe(round, journal, self.config)

    def _open(self, request: Request, loaded: LoadedRound) -> Round:
        opened = request.open(loaded)
        if stale := self.state.open:
            why = "The round was interrupted, and its settings or data changed before it resumed."
            if stale.proven and stale.proposed_columns:
                why = f"Newer rows came before anyone approved {quoted(stale.proposed_columns)}."
            elif stale.proven and (rolling := stale.opened.rolling):
                why = f"Newer rows came while it was held. Its own looked broken: {rolling.broken}."
            self._end(
                stale, Step(Action.KEEP, why, None, stale.candidates), abandoned=not stale.proven
            )
            self._settle()
        self.journal.append(opened)
        return self.state.rounds[opened.round]

    def _work(self, id: str, inputs: Inputs, phases: Collection[Phase]) -> Result:
        def advance() -> Result:
            self.journal.require_lease()
            self._take(round := self.state.rounds[id], self._next_step(round, inputs))
            self.journal.require_lease()
            return status.describe(self.state.rounds[id], self.journal, self.config)

        result = None
        for phase in phases:
            if self.state.rounds[id].phase is phase:
                result = self.runner.run(WORK[phase], partial(self._unless_busy, advance, id))
        if result and result.outcome is self.state.rounds[id].outcome:
            return result
        return status.describe(self.state.rounds[id], self.journal, self.config)

    def _monitor(self, must_act: bool = False) -> Result:
        """Take one step in each round that waits.

        If the lease is taken, a step that live traffic calls for is left to the next look, unless
        the caller depends on it.
        """
        if not self.state.settled:
            with lease(self.journal):
                self._settle()
        news = []
        steps, live = {}, self.state.routings or (self.config.live and self.state.rounds)
        for id in [id for id, round in self.state.rounds.items() if round.phase in WAITING]:
            if (round := self.state.rounds[id]).phase not in WAITING:
                continue  # the step before has ended it
            steps[id] = step = self._next_step(round)
            if step.action is Action.CONTINUE and step.routing == round.routing:
                if step.news and step.evidence:  # it takes no entry in the journal
                    release.keep_evidence(self.journal, round, step)
                    news.append(id)
                continue
            try:
                self._act(round, step)
            except LeaseLostError:
                if must_act or not step.routing:
                    raise
        if (self.journal.read() if steps else self.state).settled:  # a look can take a while
            self.pages.publish(news)
        if live or self.config.online.keep_features:
            with closing(self.events(self.config)) as events:
                routings.expire(events, self.state, self.config, self.clock())
        return status.with_live(status.latest(self.journal, self.config), self.state, steps)

    def _steer(self, round: Round) -> Step:
        from promotion.rounds.policy import look_and_steer

        with closing(self.events(self.config)) as events:
            config, now = self._config_of(round), self.clock()
            return look_and_steer(events, round, config, now, save=True, versions=self.versions)

    def _act(self, seen: Round, step: Step) -> None:
        """Take the lease for one step, unless another process has moved the round meanwhile."""
        # A harmful or rejected model must not wait for another process to finish a search.
        urgent = step.action is Action.ROLL_BACK or bool(step.review and not step.review.approved)
        with lease(self.journal, preempt=urgent):
            self._settle()
            if self.state.rounds[seen.id] is seen:
                self._take(seen, step)

    def _roll_back(self, to: str | None, by: str, why: str) -> None:
        state, contested = self.state, self.state.promoting
        try:
            intent = release.rollback_to_make(self.journal, self.config.alias, to, by, why)
        except InputError:
            if to or not state.open:
                raise
            intent = None
        if intent:
            self.journal.append(intent)
        elif state.open:
            reason = f"The round was ended with a rollback{approval.signed(by, why)}."
            self._end(state.open, Step(Action.KEEP, reason), cancelled=True)
        # A promoter that we pre-empted may yet write its alias, and die before it restores ours.
        # Leaving the intent unsettled has the next run write it once more.
        if contested and intent:
            release.carry_out(self.journal)
            self.pages.publish()
        else:
            self._settle()

    def _lost_watch(self) -> Round | None:
        with closing(self.events(self.config)) as events:
            routed = (round for round in self.state.rounds.values() if round.routing)
            return next((r for r in routed if r.routing and not events.holds(r.routing)), None)

    def _remarked(self, result: Result) -> Result:
        remarks, self.pages.remarks = self.pages.remarks, []
        return self._add_alerts(result.but(notes=(*result.notes, *remarks)))

    def _add_alerts(self, result: Result) -> Result:
        return result.but(alerts=self._list_alerts())

    def _list_alerts(self) -> tuple[Alert, ...]:
        return list_alerts(self.journal, self.config, self.clock())

    def _config_of(self, round: Round) -> Config:
        return self.config.frozen(round.opened.settings)

    def _unless_busy(self, action: Callable[[], Result], id: str | None = None) -> Result:
        """The action's result; or if another process took the lease, how the round `id` stands."""
        try:
            return action()
        except LeaseLostError as rival:
            if id and self.state.rounds[id].ended:
                return status.describe(self.state.rounds[id], self.journal, self.config)
            return status.waiting(
                f"This run stood back because {rival}.", self.journal, self.config
            )
