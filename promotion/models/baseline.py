"""The baseline that candidates face: vetted predictions of an incumbent, or a constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from promotion.arrays import Floats
from promotion.config import Config
from promotion.data.dataset import Evaluation
from promotion.data.rows import Rows
from promotion.errors import InputError, PromotionError, first_line, model_error
from promotion.models.outputs import Form, score_width
from promotion.models.tasks import by_class, label_reward, mean_loss, plain_reward
from promotion.online.misreading import Sample, best_constant, misreading

if TYPE_CHECKING:  # `compare` needs neither MLflow nor XGBoost
    from promotion.models.interface import Interface

CONTRACT = {
    "binary": "the positive class's probability",
    "multiclass": "one probability column per class",
    "regression": "one number per row",
    "ranking": "one score per row",
}
OTHER_WAYS = (
    "; use a model that does, or name a column of such predictions in online.baseline or "
    "online.challengers"
)


@dataclass(frozen=True)
class Baseline:
    """The vetted predictions that candidates must beat.

    `predict` gives them as rewards take them, and `sample` has those for the data's sample.
    A challenger's are vetted in the same way. `interface` is that of the model, if there is one.
    """

    predict: Callable[[Rows], Floats]
    sample: Floats
    interface: Interface | None = None
    swapped: bool = False
    importances: Callable[[], dict[str, float]] = dict


def constant(config: Config, dataset: Evaluation) -> Baseline:
    """Predict the best constant on history. In ranking that is a tie, scored as a random order."""
    best = _best_constant(config, dataset)

    def predict(rows: Rows) -> Floats:
        return np.asarray(np.multiply.outer(best, np.ones(len(rows))))

    return Baseline(predict, predict(dataset.sample))


def logged(config: Config, dataset: Evaluation, names: Sequence[str], name: str) -> Baseline:
    """Take the incumbent's own predictions from the traffic's columns with these `names`."""

    def output(rows: Rows) -> Floats:
        columns = (rows.table.column(each, f"{name} needs it") for each in names)
        return np.column_stack([column.numbers("a prediction must be one") for column in columns])

    def unrounded(rows: Rows) -> Floats:
        """Lift a probability logged as 0, which was only small, and must not cost infinity."""
        given = output(rows)
        inner = given[(given > 0) & (given < 1)]
        if not dataset.classes or not len(inner) or given.min() < 0 or given.max() > 1:
            return given
        floor = min(np.minimum(inner, 1 - inner).min() / 2, 1e-3 / given.shape[1])
        return np.asarray(given.clip(floor, 1 - floor))

    found = best_reading([output], name, config, dataset)
    if dataset.classes and config.reward != "accuracy":
        labels = dataset.labels(dataset.sample).astype(int)
        if (wrong := (found.sample[labels, np.arange(len(labels))] == 0).mean()) > 0.02:
            raise InputError(
                f"{name} rules out the true class on {wrong:.0%} of rows; if 0 stands for a "
                "prediction that was not logged, remove those rows"
            )
    return best_reading([unrounded], name, config, dataset)


def suspicion(baseline: Baseline, name: str, config: Config, dataset: Evaluation) -> str | None:
    """Say why the baseline may be misread, if it may, in a clause that begins with its `name`."""
    rows, classes = dataset.sample, dataset.all_classes
    sample = Sample(
        plain_reward(config, dataset.label_range),
        baseline.sample,
        dataset.truth(rows),
        dataset.traffic.weights(rows),
    )
    found = misreading(sample, _best_constant(config, dataset), classes.names if classes else ())
    return found and f"{name} {found}"


def _best_constant(config: Config, dataset: Evaluation) -> Floats:
    reward, classes = plain_reward(config, dataset.label_range), dataset.all_classes
    count = len(classes.names) if classes else 0
    return best_constant(reward, dataset.history_labels, dataset.history_weights, count)


def best_reading(
    ways: Sequence[Callable[[Rows], Any]],
    name: str,
    config: Config,
    dataset: Evaluation,
    fallbacks: Sequence[Callable[[Rows], Any]] = (),
    may_swap: bool = False,
    first: bool = False,
) -> Baseline:
    """Pick the way of getting outputs that does best on the sample; if none works, a fallback.

    With `first`, the first that works is taken.
    """
    classes, learned = dataset.all_classes, len(dataset.classes.names) if dataset.classes else 0
    form = Form(classes, score_width(classes, config.task), learned)
    found: list[Baseline] = []
    refusals = []
    for number, way in enumerate([*ways, *fallbacks]):
        if found and (first or number == len(ways)):
            break
        try:
            sample = _predictions(way, form, name, config, dataset.sample)
        except InputError as refusal:
            refusals.append(refusal)
            continue
        found.append(Baseline(partial(_predictions, way, form, name, config), sample))
        # An encoder numbers classes in sorted order, and a person would make the positive one 1.
        if may_swap and config.task == "binary" and classes and classes.positive_sorts_first:
            other = partial(_predictions, way, replace(form, swapped=True), name, config)
            found.append(Baseline(other, sample[::-1], swapped=True))
    if not found:
        raise refusals[0]
    if len(found) == 1:
        return found[0]
    reward, rows = label_reward(config, dataset.label_range, classes), dataset.sample
    truth, weights = dataset.truth(rows), dataset.traffic.weights(rows)
    return min(found, key=lambda baseline: mean_loss(reward, baseline.sample, truth, weights))


def probability_sums(probabilities: Floats) -> Floats:
    """Sum each row, to divide by. Raises ValueError unless rounding explains its gap from 1."""
    sums: Floats = probabilities.sum(axis=1, keepdims=True)
    if len(odd := sums[np.abs(sums - 1) > min(0.0051 * probabilities.shape[1], 0.1)]):
        raise ValueError(f"its rows do not sum to 1 (one sums to {odd[0]:.3g})")
    return sums


def _predictions(
    way: Callable[[Rows], Any], form: Form, name: str, config: Config, rows: Rows
) -> Floats:
    """Score rows, and refuse output that would make the incumbent look worse than it is."""
    try:
        output = way(rows)
    except InputError:
        raise
    except ConnectionError as error:  # no other reading would help
        raise PromotionError(f"{name} cannot be asked: {first_line(error)}") from None
    except Exception as error:
        raise InputError(f"{name} cannot score {rows.table.name}: {model_error(error)}") from error
    try:
        scores = form.scores(output, len(rows))
        if not form.valid(scores).all():
            if gaps := (~np.isfinite(scores)).sum():
                raise ValueError(f"{gaps:,} of its predictions are not finite")
            raise ValueError(f"its output runs from {scores.min():g} to {scores.max():g}")
        if form.classes and np.size(output) == len(rows):
            if config.reward != "accuracy" and ((scores == 0) | (scores == 1)).all():
                raise ValueError(
                    "it gives hard classes, against which any probability looks better"
                )
        elif form.classes:
            scores = scores / probability_sums(np.asarray(output, dtype=float))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} must give {CONTRACT[config.task]}, but {first_line(error)}"
            + OTHER_WAYS * (not config.logged_columns)
        ) from None
    return by_class(scores if form.width > 1 else scores[:, 0], form.classes)
