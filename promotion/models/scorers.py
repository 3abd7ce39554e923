"""`Scorer`: one interface to any model, for rounds on files and for routers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from mlflow.exceptions import MlflowException
from mlflow.types import Schema
from xgboost.core import XGBoostError

from promotion.arrays import Floats
from promotion.data.labels import Classes
from promotion.models import packaged
from promotion.models.features import Features
from promotion.models.outputs import Form, Output
from promotion.models.tasks import by_class

if TYPE_CHECKING:  # routers do not load the readers of files
    from promotion.data.rows import Rows

# Calls to spend on finding which rows of a batch make a model fail.
ISOLATION_CALLS = 32
# What libraries raise for an input that they cannot take.
REFUSALS = (ValueError, TypeError, LookupError, OverflowError)

_encoders: WeakValueDictionary[str, packaged.Encoder] = WeakValueDictionary()


class Scorer(ABC):
    """A model that is ready to predict, with as much as it tells of its input and output."""

    ours = False  # trained here, so it is quick, safe in threads, and reads raw cells itself
    signature: Schema | None = None
    columns: list[str] | None = None
    positional = False  # it is known to take its columns by position
    categorical: frozenset[str] | None = None  # the columns that it wants as pandas categories
    vocabulary: list[Any] | None = None  # its classes, if its callers get classes
    takes_params = False

    @abstractmethod
    def predict(self, features: Features) -> Output:
        """Return what its callers get."""

    def assess(self, features: Features) -> Any:
        """Return what it is judged on, which for a classifier must be probabilities."""
        return self.predict(features)

    def importances(self) -> dict[str, float]:
        """Each feature's importance by the model's own library, if it tells."""
        return {}

    def refuses(self, features: Features, error: Exception) -> bool:
        """Whether `error` is the input's fault, as far as one can tell, and not a crash."""
        if isinstance(error, MlflowException):
            return bool(error.get_http_status_code() == 400)
        # An array has none of a data frame's methods.
        return isinstance(error, REFUSALS if features.named else (*REFUSALS, AttributeError))

    def try_scores(self, features: Features, form: Form) -> tuple[Floats, Exception | None]:
        """Score without raising, and return the last error too. Only the bad rows are NaN."""
        scores, error = np.full((len(features), form.width), np.nan), None
        parts = [np.arange(len(features))]
        for _ in range(ISOLATION_CALLS):
            rows = parts.pop(0)
            try:
                scores[rows] = form.scores_or_nan(self.assess(features[rows]), len(rows))
            except Exception as failure:  # noqa: BLE001 (a model is someone else's code)
                error = failure
                if isinstance(failure, ConnectionError):  # no row is to blame
                    break
                parts += np.array_split(rows, 2) if len(rows) > 1 else []
            if not parts:
                break
        return scores, error


class Packaged(Scorer):
    """One of our own models, without MLflow's checks around it."""

    ours = True

    def __init__(self, model: packaged.Model) -> None:
        self.model, self.columns = model, model.encoder.names
        self._encoder = _encoders.setdefault(json.dumps(model.schema), model.encoder)

    def predict(self, features: Features) -> Output:
        if not features.named:
            raise ValueError("it takes columns by name")
        return self.model.respond(features.matrix(self._encoder))

    def importances(self) -> dict[str, float]:
        """XGBoost's total gain. The parts of a date count towards its column."""
        names = [*self.model.encoder.names, *(n for n, _ in self.model.schema.get("calendar", ()))]
        gains = dict.fromkeys(names, 0.0)
        for place, gain in self.model.booster.get_score(importance_type="total_gain").items():
            gains[names[int(place.removeprefix("f"))]] += float(np.sum(gain))
        return gains

    def refuses(self, features: Features, error: Exception) -> bool:
        return not isinstance(error, XGBoostError) and super().refuses(features, error)


class Unloadable(Scorer):
    """A stand-in for a version that does not load here. A candidate is pulled for the `reason`."""

    def __init__(self, problem: str, reason: str) -> None:
        self.problem, self.reason = problem, reason

    def predict(self, features: Features) -> Output:
        raise ValueError(self.problem)


def score_candidates(
    models: Sequence[packaged.Model], rows: Rows, classes: Classes | None
) -> list[Floats]:
    """Predict with one search's candidates, as rewards take it. They share one encoding."""
    matrix = models[0].encoder.pack(rows.features)
    return [by_class(model.score(matrix), classes) for model in models]
