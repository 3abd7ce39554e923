"""Scorers for models from elsewhere, and the choice of a scorer for any loaded model."""

from collections.abc import Collection
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from mlflow.pyfunc import PyFuncModel

from promotion.config import Config
from promotion.models import endpoint, packaged
from promotion.models.features import Features, Prepared
from promotion.models.outputs import Output
from promotion.models.scorers import Packaged, Scorer

# While a caller waits, an endpoint has failed once it has taken this many times max_latency.
TIMEOUT_LATENCIES = 4


class Foreign(Scorer):
    """Any other pyfunc, called as `mlflow models serve` would call it.

    A classifier's pyfunc returns classes, so it is judged on the estimator inside.
    """

    def __init__(self, model: PyFuncModel, config: Config, folder: object) -> None:
        self._model, self._folder = model, folder  # a model may read its files at any time
        try:
            self._estimator = raw = model.get_raw_model()
        except NotImplementedError:
            self._estimator = raw = None
        self.signature = signature = model.metadata.get_input_schema()
        self.columns = _feature_names(raw)
        self.categorical = _categorical(raw, self.columns) if self.columns else None
        self._categories = _categories(raw, self.columns, self.categorical or ())
        self._wanted = None
        if signature is not None and signature.has_input_names():
            self._wanted = set(signature.input_names())
            self.columns = [str(name) for name in signature.input_names()]
        ignored_segments = set(config.online.segments) & set(config.data.ignore)
        self._hidden = set(filter(None, (config.data.unit, config.data.id, *ignored_segments)))
        self.positional = self.columns is None and (raw is not None or signature is not None)
        if hasattr(raw, "predict_proba") and hasattr(raw, "classes_"):
            self.vocabulary = np.asarray(raw.classes_).tolist()
        self.takes_params = model.metadata.get_params_schema() is not None

    def predict(self, features: Features) -> Output:
        output = self._model.predict(self._input(features), features.params)
        return output if isinstance(output, pd.DataFrame) else np.asarray(output)

    def assess(self, features: Features) -> Any:
        if self.vocabulary is None:
            return self._model.predict(self._input(features))  # without params, as it was vetted
        frame = pd.DataFrame(self._input(features))
        if self.columns and set(self.columns) <= set(frame.columns):
            frame = frame[self.columns]
        return pd.DataFrame(self._estimator.predict_proba(frame), columns=self.vocabulary)

    def importances(self) -> dict[str, float]:
        """The total gain of XGBoost or LightGBM, or else scikit-learn's `feature_importances_`."""
        booster, names = _booster(self._estimator), _feature_names(self._estimator) or []
        if hasattr(booster, "get_score"):
            gains = booster.get_score(importance_type="total_gain")
            values = [np.sum(gains.get(name, 0.0)) for name in names]
        elif hasattr(booster, "feature_importance"):
            values = booster.feature_importance("gain")
        else:
            values = getattr(booster, "feature_importances_", [])
        return dict(zip(names, map(float, values), strict=False))

    def _input(self, features: Features) -> Any:
        given = features.for_pyfunc(self._model.metadata)
        if isinstance(features, Prepared) or not (
            features.named and isinstance(given, pd.DataFrame)
        ):
            return given
        unwanted = self._hidden if self._wanted is None else set(given.columns) - self._wanted
        present = [name for name in unwanted if name in given]
        given = given.drop(columns=present) if present else given
        if self.signature is None and self.columns and set(self.columns) <= set(given.columns):
            given = given[self.columns]  # callers send what any version needs
        return self._retyped(given)

    def _retyped(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Restore what JSON loses. A lone gap becomes NaN, as it is among other values.

        A boosting library without a signature also gets its categories, and no objects.
        """
        boosted = self._categories is not None and self.signature is None
        objects = [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]
        typed: dict[str, Any] = {
            name: pd.Series(np.nan, frame.index, float if boosted else object)
            for name in objects
            if isinstance(name, str) and frame[name].isna().all()
        }
        for name, known in (self._categories or {}).items() if boosted else ():
            cells = frame[name] if known is None else frame[name].where(frame[name].isin(known))
            typed[name] = cells.astype(pd.CategoricalDtype(known))
        return frame.assign(**typed) if typed else frame


class Remote(Foreign):
    """A model at an endpoint, which may take `patience` seconds for each thousand rows."""

    def __init__(self, model: PyFuncModel, config: Config, folder: object, patience: float) -> None:
        super().__init__(model, config, folder)
        self._endpoint = endpoint.Endpoint((model.metadata.metadata or {})[endpoint.KEY])
        self._patience = patience

    def predict(self, features: Features) -> Output:
        thousands = ceil(min(len(features), endpoint.ROWS_PER_CALL) / 1000)
        frame = pd.DataFrame(self._input(features))
        output: Output = self._endpoint.ask(frame, self._patience * thousands)
        return output

    def assess(self, features: Features) -> Any:
        return self.predict(features)


def scorer_of(
    model: PyFuncModel, config: Config, folder: object = None, interactive: bool = False
) -> Scorer:
    """Wrap a loaded pyfunc, which keeps `folder` alive. If it is `interactive`, callers wait."""
    if endpoint.KEY in (model.metadata.metadata or {}):
        patience = TIMEOUT_LATENCIES * config.online.max_latency
        return Remote(model, config, folder, patience if interactive else endpoint.SECONDS)
    if packaged.ATTRIBUTE not in (model.metadata.metadata or {}):
        return Foreign(model, config, folder)
    own = packaged.Model(model.get_raw_model())
    if interactive:  # more threads only slow a small batch down
        own.booster.set_param("nthread", "1")
    return Packaged(own)


def _booster(raw: Any) -> Any:
    """What lies inside the scikit-learn wrapper of XGBoost or LightGBM; or else the model."""
    return raw.get_booster() if hasattr(raw, "get_booster") else getattr(raw, "booster_", raw)


def _feature_names(raw: Any) -> list[str] | None:
    for attribute in ("feature_names_in_", "feature_names_", "feature_names", "feature_name"):
        if (found := getattr(raw, attribute, None)) is not None:
            names = [str(name) for name in (found() if callable(found) else found)]
            # These are LightGBM's and CatBoost's words for none.
            return None if names[:1] in (["Column_0"], ["0"]) else names
    return None


def _categorical(raw: Any, names: list[str]) -> frozenset[str] | None:
    """Ask an XGBoost or a LightGBM model which of its columns are categories."""
    booster = _booster(raw)
    if types := getattr(booster, "feature_types", None):
        return frozenset(name for name, kind in zip(names, types, strict=True) if kind == "c")
    if getattr(booster, "pandas_categorical", None):
        # An ordered category is a number to the trees, and its frame must still call it one.
        places = booster.params.get("categorical_column", booster.params.get("categorical_feature"))
        if isinstance(places, list) and len(places) == len(booster.pandas_categorical):
            return frozenset(names[place] if isinstance(place, int) else place for place in places)
    return None


def _categories(
    raw: Any, names: list[str] | None, categorical: Collection[str]
) -> dict[str, pd.Index[Any] | None] | None:
    """For LightGBM or XGBoost, the columns that can safely be made categories, with their values.

    LightGBM matches categories itself. XGBoost silently mixes them up unless a frame lists exactly
    those of training, and it stores them garbled if they are not ASCII. It is better left to fail.
    """
    library = type(raw).__module__.partition(".")[0]
    if library != "xgboost" or not (names and categorical):
        return dict.fromkeys(categorical) if library in ("xgboost", "lightgbm") else None
    try:
        stored = dict(_booster(raw).get_categories(export_to_arrow=True).to_arrow())
        known = {name: stored[name].to_pylist() for name in categorical}
    except ValueError, TypeError, AttributeError, KeyError, pa.ArrowException:
        return {}
    return {n: pd.Index(own) for n, own in known.items() if all(str(v).isascii() for v in own)}
