"""A rolling round's verdict on its new rows, and the refit on all rows that then ships.

Someone else's model is replaced only on proof. Our own is replaced unless it is proven better: a
model that is merely fresher can seldom be proven, and waiting for that costs more than it saves.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from promotion.data.dataset import Dataset
from promotion.errors import InputError, PromotionError
from promotion.lifecycle.anomalies import Alert, AlertKind
from promotion.lifecycle.phases import Action, Step, with_verdict
from promotion.lifecycle.records import Candidate
from promotion.lifecycle.state import Round
from promotion.models import blends, packaged
from promotion.models.recipes import Parameters
from promotion.models.refit_check import check_refit
from promotion.models.training import Trainer, meets, sizes_of
from promotion.online.gate import decide, proven_worse
from promotion.registry.journal import Journal
from promotion.registry.packaging import load_packaged, package, reuse_package
from promotion.registry.runs import Runs
from promotion.registry.versions import Versions
from promotion.rounds.assessing import Sampler, on_files
from promotion.rounds.candidates import training_period
from promotion.rounds.choice import chosen
from promotion.rounds.files import judge
from promotion.rounds.inputs import Inputs
from promotion.rounds.judge import Judgement
from promotion.rounds.runner import Runner
from promotion.rounds.workshop import Workshop


def judge_new_rows(journal: Journal, round: Round, inputs: Inputs, runner: Runner) -> Step:
    """Test the staged candidates on the new rows, and make the version that should ship."""
    rolling, config = round.opened.rolling, inputs.config
    assert rolling
    sampler = Sampler(inputs.dataset.traffic.rows)
    step = chosen(round, judge(journal.state, round, inputs, runner.progress, sampler))
    # Rows that failed validation are no evidence for a rollback.
    is_evidence = not (rolling.broken or rolling.anomalous_features or rolling.proposed_columns)
    if rolling.refresh and is_evidence and (back := _going_back(journal, round, inputs, step)):
        return back
    step = on_files(step, round, inputs, sampler)
    if step.winner and config.refreshes and not _winner(step).challenger:
        runner.progress("Refitting on all rows", 0, 1)
        step = _refitted(journal, round, inputs, step)
        runner.progress("Refitting on all rows", 1, 1)
    if rolling.broken:
        reason = f"The new rows look broken: {rolling.broken}. {step.reason}"
        step = replace(step, reason=reason, held=bool(step.winner))
    return step


def _going_back(journal: Journal, round: Round, inputs: Inputs, step: Step) -> Step | None:
    """The rollback to the version that production replaced, if that is proven to be better.

    None is needed if the step's winner, which replaces production anyway, can match it.
    """
    production, versions = round.opened.production, Versions(journal.store)
    maker = journal.state.that_promoted(production)
    before = maker.opened.production if maker and maker.parent else None
    if not (before and step.evidence and versions.get(before)) or versions.lost_files(before):
        return None
    rules = replace(step.evidence[1], margin=0.0, auc_slack=0.0)
    try:
        evidence = inputs.duel(before, production).evidence(rules, ["shadow"], snapshots=1)
    except InputError:  # it may no longer load here, or not take today's columns
        return None
    if decide(evidence, rules).best is None:
        return None
    if step.winner:
        second = inputs.contest([_winner(step)], before).evidence(rules, ["shadow"], snapshots=1)
        if not proven_worse(second, rules)[0]:
            return None
    names = [f"version {before}"], f"version {production}"
    proof = Judgement(inputs.config, replace(evidence, doubts=()), rules, *names).reason
    return Step(
        Action.ROLL_BACK,
        f"Back to version {before}. {proof}",
        winner=before,
        evidence=step.evidence,
    )


def _refitted(journal: Journal, round: Round, inputs: Inputs, step: Step) -> Step:
    """The step with a new winner: a version of the tested one's recipe, trained on all rows."""
    shop = inputs.workshop
    assert shop
    store, parent, dataset = journal.store, _winner(step), shop.dataset.with_traffic()
    run_id = Runs(store).derived(round.opened.run_id, "refit", f"{round.id}-{parent.version}")
    if not (model := reuse_package(store, run_id)):
        parent_model = load_packaged(store, parent.run_id)
        try:
            content = _train_refit(parent_model.recipe, shop, dataset)
        except PromotionError as error:
            reason = (
                f"{step.reason} It ships as tested, since its refit on all rows failed: {error}."
            )
            return replace(step, reason=reason)
        if divergence := _compare_with_parent(content, parent_model, round, shop.dataset):
            message = (
                f"The refit on all rows diverges from {parent.name}, which was tested: "
                f"{divergence}. The tested version ships instead."
            )
            alert = Alert(kind=AlertKind.DRIFT, column=None, message=message)
            return replace(step, reason=f"{step.reason} {message}", alerts=(alert,))
        journal.require_lease()
        model = package(store, run_id, content)
    tags = {"round": round.id, "parent": parent.version, **training_period(dataset)}
    version = Versions(store).register(model.source, run_id, tags, model.model_id)
    reason = (
        f"{step.reason} Version {version} is its recipe, refitted on the rows up to "
        f"{tags['trained_until']}, and is not itself tested."
    )
    candidates = with_verdict(step.candidates, parent.version, "refitted")
    return replace(step, winner=version, candidates=candidates, reason=reason)


def _train_refit(recipe: list[Parameters], shop: Workshop, dataset: Dataset) -> bytes:
    """Train `recipe` on `dataset`. Raises PromotionError if the result must not ship."""
    workers = min(shop.workers, len(recipe))
    trainer = Trainer(shop.config, dataset, shop.threads * shop.workers // workers)
    with ThreadPoolExecutor(workers) as pool:
        fits = list(pool.map(trainer.train, recipe))
    if error := next((fit.error for fit in fits if fit.error), None):
        raise PromotionError(error)
    content = blends.merge([fit.model for fit in fits], dataset.sample.features)
    model = packaged.load(content)
    if not np.isfinite(model.score(model.encoder.pack(dataset.sample.features))).all():
        raise PromotionError("its predictions are not finite")
    if not meets(shop.config.search.constraints, sizes_of(content, model.booster)):
        raise PromotionError("it exceeds search.constraints")
    return content


def _compare_with_parent(
    content: bytes, parent: packaged.Model, round: Round, dataset: Dataset
) -> str | None:
    rows = dataset.sample
    if dataset.classes:
        rows = rows[dataset.labels(rows) < len(dataset.classes.names)]
    time_column = rows.table.column(round.opened.settings["data"]["time"]).name
    period = float(
        rows.features[time_column].max() - dataset.validation.features[time_column].max()
    )
    if rows.kinds[time_column].name == "date":
        period = 7 * np.ceil(period / 7)  # so that each row keeps its weekday
    refit = packaged.load(content)
    return check_refit(refit, parent, rows.features, dataset.labels(rows), time_column, period)


def _winner(step: Step) -> Candidate:
    return next(candidate for candidate in step.candidates if candidate.version == step.winner)
