"""Training a trial, and refitting a candidate. Any number of threads may do so at once."""

import json
import re
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import starmap
from statistics import fmean
from typing import Any

import numpy as np
import xgboost as xgb

from promotion.arrays import Floats
from promotion.config import SIZES, Config, Task, direction
from promotion.config.sections import MONOTONE
from promotion.data.dataset import Dataset
from promotion.data.labels import Classes
from promotion.data.rows import Rows
from promotion.data.schema import Schema
from promotion.errors import InputError, did_you_mean, first_line
from promotion.models import blends, packaged, screening
from promotion.models.metrics import metric
from promotion.models.recipes import Habits, Parameters
from promotion.models.tasks import TREES, by_class, objective
from promotion.models.unseen_categories import mask_categories
from promotion.online.rewards import Truth

# Changing these would change what the model returns, or how it reads a row.
RESERVED = (
    *("objective", "num_class", "quantile_alpha", "booster", "device", "nthread", "n_jobs"),
    *("rate_drop", "one_drop"),  # dropout gives each tree a weight, which a blend would lose
)
BINS = 256
# A split costs its columns times its bins, however few its rows. So a table that is wider than this
# allows gets fewer bins, unless its rows fill them.
MOST_CELLS, FEWEST_BINS, ROWS_PER_BIN = 256 * BINS, 32, 40
# Of each thread: three periods, and six choices of the columns that a recipe sees.
KEPT_MATRICES = 24
# A trial's scores are kept for blending, unless there are more than this many.
REMEMBERED_SCORES = 200_000

# The arguments of an XGBoost matrix, by name.
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Fit:
    """A model file with its measures, or else why it failed. A refit has no offline metric."""

    started: float
    seconds: float
    offline: float = float("nan")
    measures: dict[str, float] = field(default_factory=dict)
    model: bytes = b""
    error: str | None = None


@dataclass(frozen=True)
class _Period:
    """Rows to train on, and the later ones that score the result."""

    train: Arrays
    validation: Arrays
    truth: Truth


class Trainer:
    """Trains models on one dataset, which it encodes once, and bins once for each thread."""

    def __init__(self, config: Config, dataset: Dataset, threads: int) -> None:
        self._config, self._dataset = config, dataset
        names = {config.metric, *config.search.constraints} - {*SIZES}
        self._metrics = {name: metric(name, config) for name in names}
        stop_on = self._metrics[config.metric].stop_on
        self.objective = objective(config, dataset.classes) | {"eval_metric": stop_on}
        self._label_range = None
        if config.task == "regression":
            labels = np.concatenate([dataset.train.labels, dataset.validation.labels])
            self._label_range = float(labels.min()), float(labels.max())
        self.description = describe_model(
            config.task, dataset.classes, dataset.schema, self._label_range
        )
        self._encoder = packaged.Encoder(asdict(dataset.schema))
        self._settings = {"seed": config.search.seed, "nthread": threads}
        self._periods = [
            _Period(self._arrays([train]), self._arrays([later]), dataset.truth(later))
            for train, later in screening.periods(dataset, config)
        ]
        self._local, self._lock = threading.local(), threading.Lock()
        self._whole: Arrays = {}
        self._scores: dict[str, list[Floats]] = {}

    def fit(self, parameters: Parameters) -> Fit:
        """Train and score a trial on each period. A failure is a result, so the search goes on."""
        started = time.time()
        try:
            booster, scores = self._try(parameters)
            return self._finished(booster, parameters, started, self._measures(scores))
        except (ValueError, MemoryError) as error:  # XGBoostError is a ValueError
            return Fit(started, time.time() - started, error=_gist(error))

    def try_blend(self, members: list[Parameters]) -> Fit:
        """The offline measures that a blend of these trials has. The result holds no model."""
        started = time.time()
        each = [self._scores.get(_key(member)) or self._try(member)[1] for member in members]
        blended = [blends.average(own, self._config.task) for own in zip(*each, strict=True)]
        measures = self._measures(blended)
        return Fit(started, time.time() - started, measures[self._config.metric], measures)

    def refit(self, parameters: Parameters, trees: int, power: float) -> Fit:
        """Train a trial on all of history. The model grows with the rows, to that `power`."""
        rows = len(self._dataset.train) + len(self._dataset.validation)
        growth = (rows / len(self._periods[-1].train["label"])) ** power
        trees *= screening.haste(parameters, self._config)
        return self.train(screening.grown(parameters, trees, growth, self._config))

    def train(self, parameters: Parameters) -> Fit:
        """Train on all of history, with exactly these parameters."""
        started = time.time()
        with self._lock:
            parts = self._dataset.train, self._dataset.validation
            self._whole = self._whole or self._arrays([*map(screening.shuffle_queries, parts)])
        try:
            given = {"max_bin": _bins(self._whole, BINS)} | parameters
            booster = self._boost(given, self._binned(self._whole, given))
        except (ValueError, MemoryError) as error:
            return Fit(started, time.time() - started, error=_gist(error))
        return self._finished(
            booster, parameters, started, {"max_depth": float(parameters["max_depth"])}
        )

    def check(self, samples: list[Parameters]) -> None:
        """Refuse a space with a name that XGBoost ignores, or in which no sample is valid."""
        if taken := [name for name in RESERVED if name in samples[0]]:
            raise InputError(f"search.space.{taken[0]} follows from the task and cannot be set")
        for sample in samples:
            Habits.split(sample)
        errors, rows = [], {"data": self._periods[0].train["data"][:2]}
        for sample in samples:
            with warnings.catch_warnings(record=True, action="always") as caught:
                try:
                    once = sample | {"num_boost_round": min(1, _rounds(sample))}
                    # A label that came with the rows would be copied by a thread on every core.
                    (matrix := self._matrix(rows, sample)).set_label([0, 0])
                    self._boost(once, matrix)
                except ValueError as error:
                    errors.append(_gist(error))
            for warning in caught:
                if unused := re.search(r'Parameters: \{ "(.*?)"', str(warning.message)):
                    hint = did_you_mean(unused[1], [*TREES, "gamma", "max_delta_step"])
                    raise InputError(f'search.space: XGBoost has no parameter "{unused[1]}"{hint}')
        if len(errors) == len(samples):
            raise InputError(f"search.space: {errors[0]}")

    def _try(self, parameters: Parameters) -> tuple[xgb.Booster, list[Floats]]:
        """The trial's model of the last period, and its scores on every period."""
        most = screening.BINS if self._config.screens else BINS
        given = {"max_bin": _bins(self._periods[-1].train, most)} | parameters
        if (haste := screening.haste(given, self._config)) > 1:
            given |= {
                "eta": float(given["eta"]) * haste,
                "num_boost_round": _rounds(given) // haste,
            }
        back, scores = packaged.SCALES[Habits.split(given)[0].label_scale][1], []
        for period in self._periods:
            matrices = [self._binned(period.train, given)]
            if given["early_stopping_rounds"]:
                matrices.append(self._binned(period.validation, given, trains=False))
            booster = self._boost(given, *matrices)
            predictions = back(booster.inplace_predict(period.validation["data"]).astype(float))
            scores.append(predictions.clip(*self._label_range or (None, None)))
        if sum(own.size for own in scores) <= REMEMBERED_SCORES:
            self._scores[_key(parameters)] = scores
        return booster, scores

    def _measures(self, scores: list[Floats]) -> dict[str, float]:
        """Each metric's mean over the periods."""
        given = [
            (by_class(own, self._dataset.classes), period.truth, period.validation["weight"])
            for own, period in zip(scores, self._periods, strict=True)
        ]
        measures = {name: fmean(starmap(m.measure, given)) for name, m in self._metrics.items()}
        if not np.isfinite(offline := measures[self._config.metric]):
            raise ValueError(f"its {self._config.metric} is {offline}")
        return measures

    def _boost(self, parameters: Parameters, *matrices: xgb.DMatrix) -> xgb.Booster:
        """Train on the first matrix, and stop early on the last."""
        habits, theirs = Habits.split(parameters)
        settings = {**self.objective, **self._settings, **theirs}
        if habits.label_scale != "plain":
            settings["objective"] = "reg:squarederror"
        rounds, patience = _rounds(settings), int(settings.pop("early_stopping_rounds"))
        del settings["num_boost_round"]
        if str(by_name := settings.get(MONOTONE, "")).startswith("{"):
            settings[MONOTONE] = self._by_position(json.loads(str(by_name)))
        booster = xgb.train(
            settings,
            matrices[0],
            rounds,
            evals=[(matrices[-1], "validation")] if patience else [],
            early_stopping_rounds=patience or None,
            verbose_eval=False,
        )
        # A booster predicts with all its trees, even those after the best iteration.
        return booster[: booster.best_iteration + 1] if patience else booster

    def _by_position(self, directions: dict[str, int]) -> str:
        kinds = self._encoder.kinds
        for name in directions:
            if name not in kinds:
                hint = did_you_mean(name, kinds)
                raise InputError(f'search.space.{MONOTONE}: "{name}" is not a feature{hint}')
            if kinds[name].name == "category":
                raise InputError(f'search.space.{MONOTONE}: "{name}" is a category, with no order')
        columns = [*kinds, *[""] * (len(self._encoder.feature_types) - len(kinds))]
        return f"({','.join(str(directions.get(name, 0)) for name in columns)})"

    def _finished(
        self,
        booster: xgb.Booster,
        parameters: Parameters,
        started: float,
        measures: dict[str, float],
    ) -> Fit:
        description = json.loads(self.description) | {"recipe": [parameters]}
        booster.set_attr(**{packaged.ATTRIBUTE: json.dumps(description)})
        model = bytes(booster.save_raw("ubj"))
        offline = measures.get(self._config.metric, float("nan"))
        return Fit(
            started, time.time() - started, offline, measures | sizes_of(model, booster), model
        )

    def _arrays(self, parts: list[Rows]) -> Arrays:
        def joined(column: Callable[[Rows], Any]) -> Any:
            arrays = list(map(column, parts))
            return None if arrays[0] is None else np.concatenate(arrays)

        weights = joined(lambda rows: rows.weights(self._config))
        sizes = joined(lambda rows: np.bincount(rows.requests))
        return {
            "data": joined(lambda rows: self._encoder.pack(rows.features)),
            "label": joined(self._dataset.labels),
            "weight": None if weights is None else weights / weights.mean(),
            "qid": None if parts[0].queries is None else np.arange(len(sizes)).repeat(sizes),
        }

    def _binned(self, arrays: Arrays, parameters: Parameters, trains: bool = True) -> xgb.DMatrix:
        """This thread's matrix of those rows, with the columns, label and weights of a recipe."""
        habits, kept = Habits.split(parameters)[0], vars(self._local)
        sight = (habits.time_steps, habits.calendar) if trains else None
        bins = (parameters.get("max_bin"), parameters.get("tree_method")) if trains else None
        if (key := f"{id(arrays)} {sight} {bins}") not in kept:
            if arrays is self._whole or len(kept) >= KEPT_MATRICES:
                kept.clear()
            data = self._as_seen(arrays["data"], habits) if trains else arrays["data"]
            kept[key] = self._matrix(arrays | {"data": data}, parameters if trains else None)
        matrix: xgb.DMatrix = kept[key]
        matrix.set_label(habits.targets(arrays["label"]))
        if trains and (habits.half_life or len(matrix.get_weight())):
            requests = len(arrays["label"]) if arrays["qid"] is None else arrays["qid"][-1] + 1
            given = 1.0 if arrays["weight"] is None else arrays["weight"]
            matrix.set_weight((weights := given * habits.weights(requests)) / weights.mean())
        return matrix

    def _as_seen(self, data: Floats, habits: Habits) -> Floats:
        """The columns as a recipe sees them. One that is empty in training, no tree asks about."""
        named = len(self._encoder.names)
        unseen_codes = self._encoder.unseen_codes
        if self._config.rolling or unseen_codes or not habits.calendar:
            data = data.copy()
        mask_categories(data, unseen_codes)
        if self._config.rolling:
            data[:, named - 1] = habits.coarse(data[:, named - 1])
        if not habits.calendar:
            data[:, named:] = np.nan
        return data

    def _matrix(self, arrays: Arrays, parameters: Parameters | None) -> xgb.DMatrix:
        """XGBoost's matrix: binned, if it is to be trained on by a tree method that takes bins."""
        common: dict[str, Any] = {
            "feature_types": self._encoder.feature_types,
            "enable_categorical": True,
            "nthread": self._settings["nthread"],
        }
        if parameters is None or parameters.get("tree_method", "hist") not in ("hist", "auto"):
            return xgb.DMatrix(**arrays, **common)
        return xgb.QuantileDMatrix(**arrays, **common, max_bin=int(parameters.get("max_bin", BINS)))


def sizes_of(model: bytes, booster: xgb.Booster | None = None) -> dict[str, float]:
    rounds = (packaged.load(model).booster if booster is None else booster).num_boosted_rounds()
    return {"trees": rounds, "size_mb": len(model) / 1e6}


def meets(constraints: dict[str, float], measures: dict[str, float]) -> bool:
    """Whether each of these measures that has a constraint meets it."""
    limited = constraints.keys() & measures.keys()
    return all(direction(name) * (measures[name] - constraints[name]) >= 0 for name in limited)


def describe_model(
    task: Task,
    classes: Classes | None,
    schema: Schema,
    label_range: tuple[float, float] | None = None,
) -> str:
    """What a booster must carry to be loaded as a packaged model.

    A regressor's predictions are clipped to `label_range`.
    """
    return json.dumps(
        {
            "format": packaged.FORMAT,
            "task": task,
            "classes": classes and classes.names,
            "schema": asdict(schema),
            "label_range": label_range,
        }
    )


def _bins(arrays: Arrays, most: int) -> int:
    rows, columns = arrays["data"].shape
    return int(min(most, max(FEWEST_BINS, MOST_CELLS // columns, rows // ROWS_PER_BIN)))


def _rounds(parameters: Parameters) -> int:
    if (rounds := int(parameters["num_boost_round"])) < 1:
        raise ValueError(f"num_boost_round must be at least 1, not {rounds}")
    return rounds


def _key(parameters: Parameters) -> str:
    return json.dumps(parameters, sort_keys=True)


def _gist(error: Exception) -> str:
    return re.sub(r"^\[[\d:]+\] \S+: ", "", first_line(error))
