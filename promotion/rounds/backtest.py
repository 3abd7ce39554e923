"""`promotion backtest`: a rolling config replayed over its own history, on a scratch registry.

At each period's start, the real machine is shown the rows before it and no others. Whatever is
then in production is scored on the period, beside two habits that a team might have instead.
"""

import time
from functools import partial
from itertools import pairwise

import numpy as np

from promotion.arrays import Floats
from promotion.config import DAY, Config
from promotion.config.sections import duration
from promotion.data.dataset import encode_labels, load_dataset
from promotion.data.labels import Classes
from promotion.data.parsed_rows import parse_rows
from promotion.data.rows import Rows, in_order
from promotion.data.scratch import scratch_folder
from promotion.data.sources import InMemory, Sources
from promotion.data.windows import Timeline, Window
from promotion.errors import InputError
from promotion.events.source import sources_of
from promotion.lifecycle.frozen_model import Record
from promotion.lifecycle.records import Period
from promotion.models import packaged
from promotion.models.readings import Reading
from promotion.models.recipes import Parameters
from promotion.models.scorers import Packaged
from promotion.models.tasks import by_class, label_reward, mean_loss
from promotion.models.training import Trainer
from promotion.online.rewards import Truth
from promotion.registry.addresses import sqlite_uri
from promotion.registry.packaging import load_packaged
from promotion.registry.store import Store
from promotion.rounds.machine import Machine
from promotion.rounds.runner import Progress, Runner

# The replay begins once this share of the rows has come.
FIRST_HISTORY = 0.4
MOST_PERIODS = 200
DEFAULT_XGBOOST: Parameters = {
    "num_boost_round": 100,
    "early_stopping_rounds": 0,
    "max_depth": 6,
    "time_steps": 1,
    "calendar": False,
}


class Backtest(Record):
    """Every period, and each policy's loss over those that had a model in production."""

    metric: str
    periods: tuple[Period, ...]
    loss: float | None
    retrained: float | None
    never_retrained: float | None


def backtest(config: Config, every: str, runner: Runner, progress: Progress) -> Backtest:
    if not (config.rolling and config.search.trials):
        raise InputError(
            'a backtest replays rolling rounds that search; set data.holdout = "new" in '
            f"{config.path.name}, and leave search.trials above 0"
        )
    # Nobody is there to approve, and a scratch registry has no challenger and no other alias.
    online = config.online.model_copy(update={"approval": False, "challengers": ()})
    search = config.search.model_copy(update={"challengers": ()})
    config = config.model_copy(update={"online": online, "search": search, "alias": "production"})
    timeline = Timeline.of(sources_of(config).history.table(), config)
    edges, periods = _edges(timeline, every), list[Period]()
    parsed = parse_rows(timeline, Window(np.nextafter(edges[0], -np.inf), edges[-1]))
    uri = sqlite_uri(scratch_folder() / "mlflow.db")
    store, first = Store(config.name, uri, uri), None
    for done, (start, end) in enumerate(pairwise(edges)):
        progress("Replaying periods", done, len(edges) - 1)
        before = timeline.table[timeline.times < start]
        past = Sources(InMemory(f"{len(before.cells)} rows", before))
        machine = Machine(config, store, runner=runner, sources=partial(_always, past))
        result = machine.promote()
        retrained = _default_xgboost(config, past)
        first, serving = (
            first or retrained,
            result.production and machine.versions.get(result.production),
        )
        models = [
            retrained,
            first,
            *([load_packaged(store, str(serving.run_id))] if serving else []),
        ]
        if rows := in_order(parsed.rows[(parsed.times >= start) & (parsed.times < end)]):
            losses = [_loss(model, rows, config) for model in models]
            periods.append(
                Period(
                    start=timeline.show(start),
                    rows=len(rows),
                    outcome=result.outcome,
                    reason=result.reason,
                    loss=losses[2] if serving else None,
                    retrained=losses[0],
                    never_retrained=losses[1],
                )
            )
    progress("Replaying periods", len(edges) - 1, len(edges) - 1)
    served = [period for period in periods if period.loss is not None]
    means = {
        name: float(
            np.average([getattr(p, name) for p in served], weights=[p.rows for p in served])
        )
        if served
        else None
        for name in ("loss", "retrained", "never_retrained")
    }
    metric = (
        f"1 − {config.reward}"
        if config.task == "ranking" or config.reward == "accuracy"
        else config.reward
    )
    return Backtest(metric=metric, periods=tuple(periods), **means)


def _always(sources: Sources, config: Config) -> Sources:
    return sources


def _edges(timeline: Timeline, every: str) -> Floats:
    """The start of each period that has labelled rows, and then a time after the last of them.

    Rows that are dated in the future are in no period.
    """
    is_past = timeline.times <= (time.time() if timeline.dated else np.inf)
    times = np.sort(timeline.times[timeline.labelled & is_past])
    if not len(times):
        raise InputError(f"every labelled row of {timeline.table.name} is dated in the future")
    try:
        step = duration(every) if timeline.dated else float(every)
    except ValueError:
        step = 0.0
    if not step > 0:
        how = (
            'a duration such as "30d"'
            if timeline.dated
            else "a number, since the times are no dates"
        )
        raise InputError(f'--every cannot be "{every[:40]}"; write {how}')
    start = times[int(FIRST_HISTORY * len(times))]
    start -= start % DAY if timeline.dated and step >= DAY else 0
    starts = np.unique((times[times >= start] - start) // step) * step + start
    if len(starts) > MOST_PERIODS:
        raise InputError(
            f"--every {every} makes {len(starts):,} periods, and the limit is {MOST_PERIODS}"
        )
    return np.append(starts, np.nextafter(times[-1], np.inf))


def _default_xgboost(config: Config, sources: Sources) -> packaged.Model:
    """XGBoost at its defaults, under the task's objective, on all rows whose labels are final."""
    unhurried = config.model_copy(
        update={"online": config.online.model_copy(update={"min_days": 0})}
    )
    window = Timeline.of(sources.history.table(), unhurried).next_window(None, -np.inf, np.inf)
    if isinstance(window, str):
        raise InputError(f"{sources.history.name} has too little history for a backtest: {window}")
    fit = Trainer(config, load_dataset(config, sources, window).with_traffic(), 0).train(
        DEFAULT_XGBOOST
    )
    if fit.error:
        raise InputError(f"XGBoost cannot be trained on {sources.history.name}: {fit.error}")
    return packaged.load(fit.model)


def _loss(model: packaged.Model, rows: Rows, config: Config) -> float:
    classes = Classes(tuple(model.classes)).including(rows.labels) if model.classes else None
    matrix = model.encoder.pack(Reading().frame(rows, Packaged(model), "the model"))
    labels = encode_labels(rows, classes)
    reward = label_reward(config, (float(labels.min()), float(labels.max())), classes)
    predictions, truth = by_class(model.score(matrix), classes), Truth(labels, rows.starts)
    return mean_loss(reward, predictions, truth, rows.weights(config))
