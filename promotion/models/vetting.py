"""Trying a model from the registry on the data: production, or a challenger."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from promotion.config import Config
from promotion.data.dataset import Evaluation
from promotion.data.rows import Rows
from promotion.errors import InputError
from promotion.models import packaged
from promotion.models.baseline import Baseline, best_reading
from promotion.models.features import Features, Prepared
from promotion.models.interface import Interface, answer_like
from promotion.models.readings import FALLBACKS, READINGS, Reading
from promotion.models.scorers import Packaged, Scorer

# How many rows with gaps a challenger is also given one at a time.
LONE_ROWS = 5


def registered(
    scorer: Scorer, name: str, config: Config, dataset: Evaluation, challenger: bool = False
) -> Baseline:
    """Vet a model on the data's sample, under the reading of the file that suits it best.

    A `challenger` gets the first reading that works, as choosing among them would flatter it.
    Raises InputError, which calls the model `name`, if no reading gives valid predictions.
    """
    if isinstance(scorer, Packaged):
        _refuse_other_meaning(scorer.model, name, config, dataset)
    tried: dict[Reading, pd.DataFrame] = {}

    def output(reading: Reading, rows: Rows) -> Any:
        frame = reading.frame(rows, scorer, name)
        if rows is dataset.sample:
            if any(frame.equals(other) for other in tried.values()):
                raise InputError("this reading has been tried")
            tried[reading] = frame
        return scorer.assess(Prepared(frame))

    ways, fallbacks = ([partial(output, r) for r in group] for group in (READINGS, FALLBACKS))
    if scorer.ours:
        found = best_reading(ways[:1], name, config, dataset)
    elif challenger:
        found = best_reading([], name, config, dataset, [*ways, *fallbacks], first=True)
    else:
        found = best_reading(ways, name, config, dataset, fallbacks, may_swap=True)
    answer = _answer(scorer, tried.values())
    classes = scorer.vocabulary is not None and np.ndim(answer) == 1
    gives = answer_like(answer, classes, config.task, dataset.classes)
    awkward = challenger and not scorer.ours and not _takes_json(scorer, [*tried.values()][-1])
    interface = Interface(scorer.columns, gives, scorer.positional, found.swapped, awkward)
    return replace(found, interface=interface, importances=scorer.importances)


def _takes_json(scorer: Scorer, frame: pd.DataFrame) -> bool:
    """Whether lone rows of plain values, as the gateway gets them, are scored as in the test."""
    rows = frame[:1000].reset_index(drop=True)
    chosen = {0, len(rows) - 1, *rows.isna().idxmax().drop_duplicates()[:LONE_ROWS]}
    tested = np.asarray(scorer.assess(Prepared(rows)))
    dates = dict.fromkeys(rows.select_dtypes(["datetime", "datetimetz"]), "str")
    plain = rows.astype(dates).astype(object).where(rows.notna(), None)
    try:
        for row in chosen:
            record = {str(name): cell for name, cell in plain.loc[row].items()}
            alone = np.asarray(scorer.assess(Features([record])))
            same = alone.tolist() == tested[[row]].tolist()  # which classes must be
            if not (
                same or np.allclose(alone.astype(float), tested[[row]].astype(float), 1e-4, 1e-6)
            ):
                return False
    except Exception:  # noqa: BLE001 (a model is someone else's code)
        return False
    return True


def _answer(scorer: Scorer, frames: Iterable[pd.DataFrame]) -> Any:
    """Get an example of what the model's callers get."""
    for frame in frames:
        with suppress(Exception):  # another reading suits it
            return scorer.predict(Prepared(frame[:200]))
    return np.empty(0)


def _refuse_other_meaning(
    own: packaged.Model, name: str, config: Config, dataset: Evaluation
) -> None:
    if own.task != config.task:
        raise InputError(f"{name} is a {own.task} model; use another name for {config.task}")
    positive = own.classes[1] if own.classes and own.task == "binary" else None
    if positive is not None and dataset.classes and dataset.classes.index(positive) == 0:
        raise InputError(
            f'{name} gives the probability of "{positive}", and its callers expect '
            "that; set positive to match, or use another name"
        )
