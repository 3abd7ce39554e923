"""Whether a config calls for a new round, an open one or none, and what a new one begins with."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from promotion.config import Config
from promotion.data.sources import Sources
from promotion.errors import InputError, LeaseLostError, RegistryError, quoted
from promotion.lifecycle.records import Entrant, Opened, Rolling
from promotion.lifecycle.state import Round, State
from promotion.registry.entrants import find_entrants
from promotion.registry.journal import Journal
from promotion.registry.runs import Runs
from promotion.registry.versions import Versions
from promotion.rounds import identity
from promotion.rounds.release import require_files, vanished
from promotion.rounds.runner import Runner

if TYPE_CHECKING:
    from promotion.rounds.inputs import Inputs
    from promotion.rounds.rolling import Cut


@dataclass(frozen=True)
class LoadedRound:
    """What a round has read. A rolling one also has its record, and the notes from validation."""

    inputs: Inputs
    rolling: Rolling | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """A call for the round with this `key`, which stands for the config's settings, data and
    challengers.

    `repeats` names the finished round that `--again` was about. One that a rival finishes
    meanwhile is not repeated. A rolling config has a `cut` of its table, or `too_few` new rows.
    """

    config: Config
    journal: Journal
    sources: Sources
    key: str
    repeats: str | None
    entrants: tuple[Entrant, ...]
    cut: Cut | None = None
    too_few: str | None = None

    @classmethod
    def of(
        cls, config: Config, journal: Journal, sources: Sources, again: bool, now: float
    ) -> Self:
        if not (config.search.trials or config.challengers):
            raise InputError(
                "search.trials is 0, and there is no challenger; pass --challenger URI, or set "
                "search.challengers"
            )
        entrants = find_entrants(journal.store, config.challengers)
        key = identity.round_key(config, identity.digests(sources), entrants)
        last = _last_judged(journal.state, key)
        # The same table may hold new rows once more of its labels are final.
        repeats = last.id if last and (again or (config.rolling and last.staged)) else None
        request = cls(config, journal, sources, key, repeats, entrants)
        if not config.rolling:
            return request
        from promotion.rounds.rolling import next_cut, unchanged  # slow to import

        production = request._production() if again else request._serving()
        if not again and (same := unchanged(journal.state, key, production)):
            return replace(request, too_few=same)
        cut = next_cut(
            config, journal.state, sources.history, production, request.resumed(), again, now
        )
        return replace(request, too_few=cut) if isinstance(cut, str) else replace(request, cut=cut)

    def finished(self) -> Round | None:
        """The round that has answered this request already."""
        round = _last_judged(self.journal.state, self.key)
        if round is None or round.id == self.repeats:
            return None
        self._serving()
        return round

    def resumed(self) -> Round | None:
        """The open round, if it is this request's, or must run its course before another opens."""
        round = self.journal.state.open
        ours = round and round.opened.key == self.key and not round.proven
        return round if round and (ours or round.blocking) else None

    def load(self, runner: Runner) -> LoadedRound:
        """Check that the registry is fit for a round, and read all that the round needs."""
        config, store, versions = self.config, self.journal.store, Versions(self.journal.store)
        resuming = self.journal.state.open is not None
        production = versions.production(config.alias).version if resuming else self._production()
        if production is None:
            versions.refuse_other_aliases(config.alias)
        if production is None and config.live:
            raise InputError(
                f'live traffic needs a model in production, and "{config.name}" has none; promote '
                f'one on file traffic first, or set the alias "{config.alias}" on a version'
            )
        store.require_lasting_artifacts()
        entrants = self.entrants
        if (round := self.resumed()) and round.opened.key == self.key:
            config, entrants = config.frozen(round.opened.settings), round.opened.challengers

        warm = config.rolling and any(s.kernel for s in self.journal.state.recent_searches.values())
        runner.prepare(fits_kernel=config.search.trials > 0 and not warm)
        from promotion.rounds.inputs import load_inputs  # slow to import

        runner.progress("Reading data", 0, 1)
        if self.cut:
            loaded = self._load_rolling(self.cut, config, entrants, production)
        else:
            loaded = LoadedRound(load_inputs(config, self.sources, store, None, entrants))
        loaded.inputs.baseline(production)
        for entrant in entrants:
            loaded.inputs.challenger(entrant.name)
        runner.progress("Reading data", 1, 1)
        return loaded

    def _load_rolling(
        self, cut: Cut, config: Config, entrants: tuple[Entrant, ...], production: str | None
    ) -> LoadedRound:
        from promotion.registry.loading import read_input_columns  # slow to import
        from promotion.rounds.inputs import load_inputs
        from promotion.rounds.rolling import restore_window

        store = self.journal.store
        is_refresh = production and cut.own and config.refreshes
        columns = read_input_columns(store, str(production)) if is_refresh else None
        record, parsed, notes = cut.validate(columns)

        def load_record(rolling: Rolling) -> LoadedRound:
            window = restore_window(rolling)
            inputs = load_inputs(config, self.sources, store, window, entrants, parsed)
            inputs.baseline(production)
            return LoadedRound(inputs, rolling, notes)

        try:
            return load_record(record)
        except InputError:
            # A model from elsewhere may reject nulls. It then gets the new rows as they are.
            history_masks = tuple(mask for mask in record.masks if mask[2] <= record.after)
            if cut.own or history_masks == record.masks:
                raise
            return load_record(record.but(masks=history_masks))

    def open(self, loaded: LoadedRound) -> Opened:
        """The first entry of a new round, whose run in MLflow is made here."""
        from promotion.rounds.allowance import allowance, anchor  # slow to import

        inputs = loaded.inputs
        config, state, runs = inputs.config, self.journal.state, Runs(self.journal.store)
        baseline = production = self._production()
        if self.cut and self.cut.since is not state.last_event:
            raise LeaseLostError("another process moved the model while the data was read")
        if config.online.margin < 0 and not (config.live or config.online.baseline):
            baseline = anchor(state, production)
        maker = state.that_promoted(production)
        if maker and loaded.rolling and loaded.rolling.proposed_columns:
            baseline = maker.parent or production  # production has learned the new rows
        inputs.baseline(baseline)
        traffic, digests = inputs.dataset.traffic, identity.digests(self.sources)
        allowed = allowance(config, traffic.footprint, digests, production, state, runs)
        changes = inputs.changes(production)
        earlier = len(state.with_key(self.key))
        opened = Opened(
            format=2 if self.entrants else 1,
            round=f"{self.key}-{earlier + 1}" if earlier else self.key,
            key=self.key,
            run_id="",
            alias=config.alias,
            production=production,
            baseline=baseline,
            alpha=allowed.alpha,
            settings=config.recorded(),
            digests=digests,
            sources={role: source.name for role, source in self.sources.given.items()},
            commit=identity.git_commit(config),
            changes=changes,
            notes=_notes(loaded, production, baseline) + allowed.notes,
            span=traffic.footprint.span,
            new_rows=allowed.new_rows,
            premature=not config.live and traffic.blocks < config.online.min_days,
            rolling=loaded.rolling,
            challengers=self.entrants,
        )
        allowed.save(runs, run_id := runs.open_round(opened))
        runs.write_manifest(run_id, {role: s.manifest for role, s in self.sources.given.items()})
        return opened.but(run_id=run_id)

    def _serving(self) -> str | None:
        """The version in production. Raises if the one that was put there has been deleted."""
        production = self._production()
        if problem := vanished(self.journal, self.config.alias, production):
            raise RegistryError(problem)
        return production

    def _production(self) -> str | None:
        journal, seen = self.journal, self.journal.length
        production = Versions(journal.store).production(self.config.alias)
        if production.conflict and not (journal.read().settled and journal.length == seen):
            raise LeaseLostError("another process is moving production")
        again = "delete that version and run `promotion promote --again`"
        require_files(journal, production.agreed(), f"run `promotion rollback`, or {again}")
        return production.version


def _last_judged(state: State, key: str) -> Round | None:
    round = next(reversed(state.with_key(key)), None)
    abandoned = round and round.decided and round.decided.abandoned
    return None if not round or abandoned or not round.ended else round


def _notes(loaded: LoadedRound, production: str | None, baseline: str | None) -> tuple[str, ...]:
    inputs = loaded.inputs
    config, notes = inputs.config, inputs.dataset.notes + loaded.notes
    if config.online.baseline:
        notes += (f"The baseline is the predictions in {', '.join(config.online.baseline)}.",)
    elif production is None:
        notes += ("Nothing was in production, so the baseline is the constant predictor.",)
    elif loaded.rolling and loaded.rolling.proposed_columns:
        notes += (
            f"Production was refreshed to version {production}. This round proposes to add "
            f"{quoted(list(loaded.rolling.proposed_columns))}, and compares candidates that take "
            f"them with version {baseline}, on the same rows.",
        )
    elif baseline != production:
        notes += (
            f"The margin is measured against version {baseline}, so that losses cannot compound.",
        )
    if suspicion := inputs.suspicion(production):
        notes += (f"The baseline may be misread, since {suspicion}.",)
    return notes
