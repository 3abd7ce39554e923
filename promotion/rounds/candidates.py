"""Registering a round's candidates as staging versions, from a search or from elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from promotion.data.columns import show_time
from promotion.data.dataset import Dataset
from promotion.lifecycle.phases import Action, Step
from promotion.lifecycle.records import Candidate, Entrant, Staged
from promotion.lifecycle.state import Round, State
from promotion.models.blends import BlendError
from promotion.registry.journal import JOURNAL_TAG, Journal
from promotion.registry.packaging import Package, copy_in
from promotion.registry.runs import Runs
from promotion.registry.versions import CHALLENGER_TAG, ENDPOINT_TAG, Versions
from promotion.rounds.identity import fingerprint
from promotion.rounds.inputs import Inputs
from promotion.rounds.runner import Runner, Workers
from promotion.rounds.workshop import Workshop


@dataclass(frozen=True)
class Offer:
    """What a search found: candidates without a version yet, each with a way to get its model.

    `search` tags the trials, which were satisfactory from the offline score `threshold`.
    """

    models: list[tuple[Candidate, Callable[[], Package]]]
    search: str = ""
    threshold: float = 0.0
    notes: tuple[str, ...] = ()
    kernel: tuple[float, ...] = ()


Source = Callable[[Journal, Round, Workshop, Runner, Workers], Offer]


def stage(journal: Journal, round: Round, inputs: Inputs, runner: Runner, source: Source) -> Step:
    """Register what the source offers and then the challengers, and mark them as staging."""
    versions, offer, candidates = Versions(journal.store), Offer([]), list[Candidate]()
    notes: list[str] = []
    if shop := inputs.workshop:
        with runner.workers(shop) as workers:
            offer = source(journal, round, shop, runner, workers)
            notes += offer.notes
            tags = {"round": round.id, **training_period(shop.dataset)}
            for done, (candidate, packaged) in enumerate(offer.models):
                runner.progress("Staging", done, len(offer.models))
                try:
                    model = packaged()
                except BlendError as error:
                    notes.append(f"The blend is not staged, since {error}.")
                    continue
                notes += [model.note] if model.note else []
                version = _register(journal, model, candidate.run_id, tags)
                candidates.append(candidate.but(version=version))
            runner.progress("Staging", len(candidates), len(candidates))
    for entrant in inputs.entrants.values():
        if failure := inputs.challenger_errors.get(entrant.name):
            notes.append(f"The challenger {entrant.name} is left out, since it failed: {failure}.")
            continue
        version = entrant.version or _copy(journal, round, entrant)
        if why := _barred(journal.state, round, inputs, entrant, version):
            notes.append(f"The challenger {entrant.name} is left out, since it {why}.")
        elif version not in (candidate.version for candidate in candidates):
            candidates.append(_enter(journal, round, inputs, entrant, version))
    if not candidates:
        return Step(Action.KEEP, f"No candidate was staged. {notes[-1]}")
    versions.create_model({JOURNAL_TAG: str(journal.run_id)})
    journal.read()
    journal.require_lease()
    versions.mark_staging([candidate.version for candidate in candidates if candidate.registered])
    staged = Staged(
        round=round.id,
        metric=inputs.config.metric,
        search=offer.search,
        threshold=offer.threshold,
        candidates=tuple(candidates),
        notes=tuple(notes),
        kernel=offer.kernel,
    )
    return Step(Action.STAGE, staged=staged)


def _register(journal: Journal, model: Package, run_id: str, tags: dict[str, str]) -> str:
    journal.require_lease()
    (versions := Versions(journal.store)).create_model({JOURNAL_TAG: str(journal.run_id)})
    return versions.register(model.source, run_id, tags, model.model_id)


def _copy(journal: Journal, round: Round, entrant: Entrant) -> str:
    """The version that is a copy of a model from elsewhere. Later rounds find the same one."""
    if not (origin := entrant.uri or entrant.endpoint):
        return entrant.name
    run_id = Runs(journal.store).derived(round.opened.run_id, "challenger", fingerprint(origin))
    model = copy_in(journal.store, run_id, entrant)
    return _register(journal, model, run_id, {CHALLENGER_TAG: origin})


def _barred(
    state: State, round: Round, inputs: Inputs, entrant: Entrant, version: str
) -> str | None:
    new_times = inputs.dataset.sample.times if round.opened.rolling else None
    if version == round.opened.production:
        return f"is in production, as version {version}"
    if version in state.refused:
        return f"was rejected or rolled back, as version {version}"
    if (
        new_times
        and entrant.trained_until is not None
        and entrant.trained_until >= new_times.values.min()
    ):
        return "was trained on some of the new rows; a later round will test it"
    return None


def _enter(
    journal: Journal, round: Round, inputs: Inputs, entrant: Entrant, version: str
) -> Candidate:
    changes = inputs.changes(round.opened.production, entrant.name)
    candidate = Candidate(version=version, challenger=entrant.name, changes=changes)
    if candidate.registered:
        journal.require_lease()
        tags = {"round": round.id, CHALLENGER_TAG: str(entrant.uri or entrant.endpoint)}
        tags |= {ENDPOINT_TAG: entrant.endpoint} if entrant.endpoint else {}
        Versions(journal.store).tag(version, tags)
    return candidate


def training_period(dataset: Dataset) -> dict[str, str]:
    """The tags that say on which period a version was trained, if its rows have times."""
    known = [rows.times for rows in (dataset.train, dataset.validation) if rows.times]
    if not known:
        return {}
    times = np.concatenate([each.values for each in known])
    first, last = (show_time(time, known[0].dated) for time in (times.min(), times.max()))
    return {"trained_from": first, "trained_until": last}
