"""The candidates that a search offers: its trials in MLflow, and the models made from them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from operator import methodcaller

import numpy as np

from promotion.config import SIZES, direction
from promotion.lifecycle.records import Candidate
from promotion.lifecycle.state import Round, State
from promotion.models import blends
from promotion.models.recipes import Parameters
from promotion.models.screening import GROWTH
from promotion.models.training import meets, sizes_of
from promotion.registry.journal import Journal
from promotion.registry.packaging import (
    Package,
    load_packaged,
    package,
    read_packaged,
    reuse_package,
)
from promotion.registry.runs import MODEL_FILE, Runs
from promotion.registry.versions import Versions
from promotion.rounds import identity
from promotion.rounds.candidates import Offer
from promotion.rounds.runner import Future, Runner, Workers
from promotion.rounds.workshop import Workshop
from promotion.search.kernel import Kernel
from promotion.search.space import Trial
from promotion.search.trials import Earlier, Search

log = logging.getLogger(__name__)


def searched(
    journal: Journal, round: Round, shop: Workshop, runner: Runner, workers: Workers
) -> Offer:
    """Search. This logs each trial, reuses earlier ones, and refits the chosen."""
    runs, key = Runs(journal.store), _search_key(shop)
    search = Search(shop.config, shop.space, workers.fit_kernel, _earlier(journal, shop))

    def finish(trial: Trial, training: Future) -> Trial:
        trial = runs.log_trial(round.opened.run_id, key, trial, training.result())
        if trial.error:
            log.warning("Trial %d failed: %s", trial.number, trial.error)
        return trial

    def start(trial: Trial) -> Callable[[], Trial]:
        job = methodcaller("fit", trial.parameters)
        return partial(finish, trial, workers.submit(f"trial-{trial.number}", job))

    def progress(done: int, total: int) -> None:
        runner.progress("Searching", done, total)
        journal.require_lease()

    done = {n: trial for n, trial in runs.trials(key, tidy=True).items() if n < search.total}
    trials, spent = search.run(done, start, workers.count, progress), _spent(journal.state, round)
    chosen = search.select(trials, [trial.number for trial in trials if trial.run_id in spent])
    reused = [f"An earlier run on the same history supplied {len(done)} of the trials."]
    packager = _Packager(journal, round, shop, workers)
    blend = packager.blend(chosen.trials, key)
    blend = blend if blend and blend.run_id not in spent else None
    singles = chosen.trials[: shop.config.search.candidates - bool(blend)]
    models = [*map(packager.single, singles, cycle(GROWTH))]
    if blend:
        models.append((blend, partial(packager.merged, blend, singles)))
    if recipe := _recipe_in_production(journal, round):
        models += packager.retrained(recipe)
    kernel = search.learned.numbers if search.learned and shop.config.rolling else ()
    return Offer(models, key, chosen.threshold, (*reused * bool(done), *chosen.notes), kernel)


@dataclass(frozen=True)
class _Packager:
    """Makes the models that ship from the trials that were chosen."""

    journal: Journal
    round: Round
    shop: Workshop
    workers: Workers

    def single(self, trial: Trial, power: float) -> tuple[Candidate, Callable[[], Package]]:
        """A trial as a candidate. Its refit starts at once, unless it has a model already."""
        candidate = Candidate(
            version="", trial=trial.number, run_id=trial.run_id, offline=trial.offline
        )
        if found := reuse_package(self.journal.store, trial.run_id):
            return candidate, lambda: found
        job = methodcaller("refit", self._parameters(trial), int(trial.measures["trees"]), power)
        refits = self.shop.config.search.refit
        refit = self.workers.submit(f"refit-{trial.number}", job) if refits else None
        return candidate, partial(self._package, trial, refit)

    def blend(self, trials: list[Trial], search: str) -> Candidate | None:
        """The blend of the best three trials, or else two, if it meets the constraints."""
        settings = self.shop.config.search
        wanted = settings.blend and settings.candidates >= blends.FEWEST_CANDIDATES
        for count in range(min(len(trials), blends.MEMBERS) if wanted else 0, 1, -1):
            job = methodcaller("try_blend", [*map(self._parameters, trials[:count])])
            fit = self.workers.submit(f"blend-{count}", job).result()
            sizes = {name: sum(trial.measures[name] for trial in trials[:count]) for name in SIZES}
            if meets(settings.constraints, fit.measures | sizes):
                members = tuple(trial.number for trial in trials[:count])
                run_id = Runs(self.journal.store).derived(
                    self.round.opened.run_id, "blend", identity.fingerprint(search, members)
                )
                return Candidate(
                    version="", trial=members[0], run_id=run_id, offline=fit.offline, blend=members
                )
        return None

    def merged(self, blend: Candidate, trials: list[Trial]) -> Package:
        """A blend of its members' models; or of their trials' own, if those are too large."""
        store, members = self.journal.store, trials[: len(blend.blend)]
        if found := reuse_package(store, blend.run_id):
            return found
        features = self.shop.dataset.validation.features
        model, note = blends.merge([read_packaged(store, t.run_id) for t in members], features), ""
        if not meets(self.shop.config.search.constraints, sizes_of(model)):
            model = blends.merge(
                [Runs(store).read(t.run_id, MODEL_FILE) for t in members], features
            )
            note = "The blend merges trials as they are, since their refits exceed the constraints."
        return package(store, blend.run_id, model, note)

    def retrained(self, recipe: list[Parameters]) -> list[tuple[Candidate, Callable[[], Package]]]:
        """That recipe as a candidate, trained on today's history, unless that fails."""
        store, submit = self.journal.store, self.workers.submit
        tried = submit("production", methodcaller("try_blend", recipe))
        jobs = [submit(f"production-{n}", methodcaller("train", p)) for n, p in enumerate(recipe)]
        if any(job.result().error for job in jobs):
            return []
        members = [job.result().model for job in jobs]
        features = self.shop.dataset.validation.features
        run_id = Runs(store).derived(self.round.opened.run_id, "production's recipe", self.round.id)
        candidate = Candidate(version="", run_id=run_id, offline=tried.result().offline)

        def log_model() -> Package:
            logged = reuse_package(store, run_id)
            return logged or package(store, run_id, blends.merge(members, features))

        return [(candidate, log_model)]

    def _package(self, trial: Trial, refit: Future | None) -> Package:
        """The refitted model ships, unless it failed or is too large. Then the trial's own does."""
        store, fit = self.journal.store, refit and refit.result()
        runs, limit = Runs(store), self.shop.config.search.constraints.get("size_mb", np.inf)
        self.journal.require_lease()
        if fit and not fit.error and fit.measures["size_mb"] <= limit:
            runs.log_refit(trial.run_id, fit)
            return package(store, trial.run_id, fit.model)
        note = ""
        if fit:
            problem = f"failed: {fit.error}" if fit.error else "exceeds search.constraints.size_mb"
            note = f"Trial {trial.number} is staged as it is, since its refit {problem}."
        return package(store, trial.run_id, runs.read(trial.run_id, MODEL_FILE), note)

    def _parameters(self, trial: Trial) -> Parameters:
        return self.shop.space.decode(np.array(trial.point))


def _recipe_in_production(journal: Journal, round: Round) -> list[Parameters]:
    """Production's recipe, if the last period was held and it must therefore compete.

    Candidates have then learned nothing that production has not. If it beat them all by luck, it
    would stay for another period, although it is already the stalest that it has ever been.
    """
    rolling, maker = round.opened.rolling, journal.state.that_promoted(round.opened.production)
    if not (rolling and rolling.refresh and maker and not rolling.broken):
        return []
    held = any(end == rolling.after for _, end in rolling.left_out)
    version = Versions(journal.store).get(str(maker.winner))
    if not (
        held and version and maker.opened.settings["search"] == round.opened.settings["search"]
    ):
        return []
    return load_packaged(journal.store, str(version.run_id)).recipe


def _earlier(journal: Journal, shop: Workshop) -> list[Earlier]:
    """The latest searches of rolling rounds that had this space, for a warm start."""
    config, space, searches = shop.config, shop.space, []

    def in_space(trial: Trial) -> bool:
        if len(trial.point) != max(1, len(space.axes)) or trial.error:
            return False
        return trial.parameters == {
            k: str(v) for k, v in space.decode(np.array(trial.point)).items()
        }

    for id, staged in journal.state.recent_searches.items() if config.rolling else ():
        label = journal.state.rounds[id].opened.settings.get("label")
        if (staged.metric, label) == (config.metric, config.label):
            favourites, sign = {c.trial for c in staged.candidates}, direction(config.metric)
            trials = sorted(
                filter(in_space, Runs(journal.store).trials(staged.search).values()),
                key=lambda t: (t.number not in favourites, -sign * t.offline),
            )
            searches.append(Earlier(trials, Kernel.of(staged.kernel) if staged.kernel else None))
    return [search for search in searches if search.trials]


def _spent(state: State, round: Round) -> set[str]:
    """The runs of the trials that are in production, or were rejected or rolled back."""
    versions = {round.opened.production, round.opened.baseline} | state.refused
    staged = (candidate for past in state.rounds.values() for candidate in past.candidates)
    return {candidate.run_id for candidate in staged if candidate.version in versions}


def _search_key(shop: Workshop) -> str:
    """Equal for any two rounds that would train the same trials."""
    config = shop.config
    history = {k: v for k, v in identity.digests(shop.sources).items() if k != "traffic"}
    return identity.fingerprint(
        history,
        config.label,
        identity.settings(config).get("data"),
        shop.trainer.description,
        shop.trainer.objective,
        config.metric,
        config.search.constraints,
        shop.space.parameters,
        config.search.seed,
        config.search.threshold,
        config.search.refit,
        config.screens,
        *[shop.window] if shop.window else [],
    )
