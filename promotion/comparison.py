"""`promotion.compare`: the gate, on a table of labels and predictions."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from promotion.arrays import Floats
from promotion.config import Config, Task, Value, validated
from promotion.data.dataset import Evaluation, encode_labels, segment_cells
from promotion.data.formats import plain
from promotion.data.labels import Classes, class_key, read_labels
from promotion.data.overlap import copies, row_and_label_hashes
from promotion.data.rows import Rows, has_label, read_rows
from promotion.data.schema import Segments
from promotion.data.scratch import Spool
from promotion.data.tables import Table
from promotion.data.traffic import read_traffic
from promotion.errors import InputError, did_you_mean, quoted
from promotion.models.baseline import logged, probability_sums, suspicion
from promotion.models.tasks import by_class
from promotion.online.findings import Finding
from promotion.online.gate import Rules
from promotion.rounds.contest import Contest
from promotion.rounds.judge import Judgement

# A model's column. For multiclass: a column of lists, or a list of columns, in sorted class order.
Columns = str | Sequence[str]

SETTINGS = (
    "alpha",
    "approval",
    "decision",
    "margin",
    "min_days",
    "policy",
    "quantile",
    "reward",
    "reward_range",
    "segments",
    "stages",
)
MOST_CHALLENGERS = 128


@dataclass(frozen=True)
class Challenger(Finding):
    """What the evidence says of the challenger with this `name`."""

    name: Any


@dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    `winner` is the challenger that a round would promote, or None. `reason` says why.
    """

    winner: Any
    reason: str
    candidates: tuple[Challenger, ...]
    notes: tuple[str, ...]


def compare(
    frame: pd.DataFrame,
    *,
    task: Task,
    label: str,
    production: Columns,
    challengers: str | Sequence[Columns] | Mapping[str, Columns],
    time: str | None = None,
    unit: str | None = None,
    group: str | None = None,
    weight: str | None = None,
    positive: Value | None = None,
    history: pd.DataFrame | None = None,
    **settings: Any,
) -> Comparison:
    """Decide whether any challenger is proven better than production, as a round would.

    `frame` has a row for each prediction, and the other arguments name its columns. `history`
    has the same models' predictions on earlier rows, which lets a regressor win sooner.
    `settings` are those of a config's `[online]` table, such as `alpha` and `margin`.

    >>> rng = np.random.default_rng(0)
    >>> chance = rng.uniform(0.1, 0.9, 2800)
    >>> frame = pd.DataFrame({"y": rng.random(2800) < chance, "old": 0.5, "new": chance})
    >>> frame["day"] = pd.date_range("2026-05-01", periods=28).repeat(100)
    >>> compare(
    ...     frame, task="binary", label="y", production="old", challengers=["new"], time="day"
    ... ).winner
    'new'
    """
    names, models = _models(production, challengers)
    roles = {"time": time, "unit": unit, "group": group, "weight": weight}
    table, columns = _table("the table", frame, models)
    for role, name in (roles | {"label": label}).items():
        if name is not None:
            table.column(_name(name), f"correct {role}")
    if any(table.find(str(label)) in own for own in columns):
        raise InputError(f'"{label}" is the label, and cannot also be a prediction')
    config = _config(task, label, positive, roles, columns, settings)
    earlier = None if history is None else _table("history", history, models)[0]
    given, table = len(table.cells), _without_copies(table, config)
    evaluation = _evaluation(table, earlier, config, len(columns[0]))

    called = [quoted([_spelled(name)]) for name in (production, *names)]
    baseline = logged(config, evaluation, columns[0], f"production ({called[0]})")

    def predict(rows: Rows) -> Floats:
        theirs = (_predictions(rows.table, own, evaluation) for own in columns[1:])
        return np.stack([baseline.predict(rows), *theirs])

    contest = Contest(config, evaluation, predict)
    doubt = suspicion(baseline, called[0], config, evaluation)
    if evaluation.classes and np.ptp(evaluation.history_labels) == 0:
        doubt = f'every label is "{evaluation.sample.labels.iloc[0]}"'
    contest = replace(contest, suspicion=doubt)
    if earlier is not None and task == "regression":
        contest = _with_history(contest, earlier, columns)
    rules = Rules(config.online.alpha, config.online.margin, config.online.min_days)
    evidence = contest.evidence(rules, config.stages, snapshots=1 + ("canary" in config.stages))
    found = Judgement(config, evidence, rules, called[1:], called[0])
    winner = found.decision.winner
    return Comparison(
        None if winner is None else names[winner],
        found.reason,
        tuple(Challenger(name=n, **asdict(f)) for n, f in zip(names, found.findings, strict=True)),
        _notes(given, table, evaluation, config, found.decision.best != winner),
    )


def _models(production: Any, challengers: Any) -> tuple[list[Any], list[Any]]:
    """The challengers' names, and every model's columns as they were given."""
    if isinstance(challengers, Mapping):
        names, models = list(challengers), list(challengers.values())
    else:
        names = models = [challengers] if isinstance(challengers, str) else list(challengers)
    if not 1 <= len(names) <= MOST_CHALLENGERS:
        raise InputError(f"name 1 to {MOST_CHALLENGERS} challengers, not {len(names)}")
    if twice := [name for number, name in enumerate(names) if name in names[:number]]:
        raise InputError(f'challengers has "{_spelled(twice[0])}" twice')
    return names, [production, *models]


def _name(column: Any) -> str:
    if not isinstance(column, Hashable):
        raise InputError(f"pass the name of a column, and not a {type(column).__name__}")
    return str(column)


def _spelled(model: Any) -> str:
    return ", ".join(map(str, model)) if isinstance(model, list | tuple) else str(model)


def _table(name: str, frame: Any, models: list[Any]) -> tuple[Table, list[tuple[str, ...]]]:
    """The frame's cells, and each model's columns. A column of lists becomes several."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"{name} must be a pandas DataFrame, not {type(frame).__name__}")
    if frame.empty:
        raise InputError(f"{name} has no rows")
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise InputError(f'{name} has two columns named "{twice[0]}"; rename one')
    index: dict[Hashable, Any] = {
        key or "index": frame.index.get_level_values(level)
        for level, key in enumerate(frame.index.names)
        if key or isinstance(frame.index, pd.DatetimeIndex)
    }
    cells = {str(key): _array(column) for key, column in (index | dict(frame.items())).items()}
    table, columns = Table(name, pa.table(cells)), []
    for model in models:
        given = model if isinstance(model, list | tuple) else [model]
        own = [table.column(_name(each), "correct production or challengers") for each in given]
        if len(own) == 1 and own[0].cells.type.num_fields:
            lists = pd.DataFrame([row or [] for row in own[0].cells.to_pylist()])
            parts = {f"{own[0].name}[{place}]": _array(part) for place, part in lists.items()}
            cells |= parts
        columns.append(tuple(parts if own[0].cells.type.num_fields else (c.name for c in own)))
    return Table(name, pa.table(cells)), columns


def _array(column: pd.Series | pd.Index[Any]) -> pa.Array:
    try:
        return plain(
            pa.array(column.astype("str") if column.dtype.name[:6] == "period" else column)
        )
    except pa.ArrowException, OverflowError:  # cells of several types, say
        return pa.array(column.astype("str"))


def _config(
    task: Task,
    label: str,
    positive: Value | None,
    roles: dict[str, str | None],
    columns: list[tuple[str, ...]],
    settings: dict[str, Any],
) -> Config:
    for key in settings.keys() - SETTINGS:
        hint = did_you_mean(key, [*SETTINGS, *roles, "history", "positive"])
        raise InputError(f'compare has no setting "{key}"{hint}; it has {", ".join(SETTINGS)}')
    if task == "ranking" and roles["group"] is None:
        raise InputError("ranking needs group, the column of query ids")
    data = {role: str(name) for role, name in roles.items() if name is not None}
    predictions = [name for model in columns for name in model]
    given = {
        "name": "compare",
        "task": task,
        "label": str(label),
        "positive": positive,
        "data": data | {"train": "history"},
        "online": settings | {"traffic": "table", "baseline": predictions},
    }
    return validated(given, "compare")


def _without_copies(table: Table, config: Config) -> Table:
    """Rows that a join has multiplied count once, as in a round."""
    first, label = table.column(config.online.baseline[0], ""), table.column(str(config.label), "")
    if config.data.group or config.data.unit or len(first.cells.unique()) > 0.99 * len(table.cells):
        return table
    return table[~copies(*row_and_label_hashes(table, label.name))]


def _evaluation(table: Table, history: Table | None, config: Config, width: int) -> Evaluation:
    if (rows := read_rows(table, config, with_features=False)) is None:
        raise InputError(f'{table.name}, column "{config.label}": no row has a label')
    unlabelled = Spool()
    if len(rows) < len(table.cells):
        unlabelled.add(blank := table[~has_label(table, config)], blank.size)
    traffic = read_traffic([rows], None, config, unlabelled)
    rows, classes = next(iter(traffic)).rows, _classes(rows, config, width)
    labels, weights = encode_labels(rows, classes), traffic.weights(rows)
    if weights is not None:
        weights = weights[rows.requests]
    elif history and config.task == "regression" and history.find(str(config.label)):
        earlier = read_labels(history.column(str(config.label), ""), config.task)
        labels = np.append(earlier.dropna(), labels)
    segments = Segments.learn({name: segment_cells(rows, name) for name in config.online.segments})
    return Evaluation(traffic, rows, classes, classes, segments, labels, weights)


def _classes(rows: Rows, config: Config, width: int) -> Classes | None:
    """A class may happen to be absent, which does no harm where the classes are 0, 1, …"""
    if config.task not in ("binary", "multiclass"):
        return None
    count, labels = 2 if config.task == "binary" else width, rows.labels
    seen = {class_key(name) for name in labels.unique()[:1000]}
    for usual in ([*map(str, range(count))], ["false", "true"], ["no", "yes"]):
        if seen < set(usual) and len(usual) == count:
            labels = pd.Series(usual, name=labels.name)
    classes = Classes.learn(labels, config, rows.table.name)
    if len(classes.names) < 2:
        raise InputError(f'every row has the label "{classes.names[0]}"; two classes are needed')
    if config.task == "multiclass" and width != len(classes.names):
        raise InputError(
            f"the classes are {quoted(classes.names)}, so each model needs {len(classes.names)} "
            f"columns of probabilities in that order, and production has {width}"
        )
    return classes


def _predictions(table: Table, names: Sequence[str], evaluation: Evaluation) -> Floats:
    """A challenger's. One that is missing blocks it, as in a round."""
    columns = [table.column(name, "") for name in names]
    scores = np.column_stack([column.numbers("a prediction must be one") for column in columns])
    classes = evaluation.classes
    width = len(classes.names) if classes and len(classes.names) > 2 else 1
    if len(names) not in (width, len(classes.names) if classes else 1):
        raise columns[0].error(f"this model has {len(names)} columns, and needs {width}")
    if classes and len(odd := scores[(scores < 0) | (scores > 1)]):
        raise columns[0].error(f"{odd[0]:g} is not a probability")
    if len(names) > 1:
        try:
            scores = scores / probability_sums(scores)
        except ValueError as problem:
            raise InputError(f"the challenger {quoted(names)} is unusable: {problem}") from None
    return by_class(scores if len(names) > 1 else scores[:, 0], classes)


def _with_history(contest: Contest, history: Table, columns: list[tuple[str, ...]]) -> Contest:
    """Add the rows of history that every model has scored, which show how rare a wide gap is."""
    predictions = np.stack([_predictions(history, own, contest.evaluation) for own in columns])
    vetted = np.isfinite(predictions).all(axis=0)
    count = int(vetted.sum())
    with suppress(InputError):
        units = history.column(contest.config.data.unit or "", "").text()
        count = len(units.filter(vetted).unique())
    return replace(contest, history=[predictions], vetted=count)


def _notes(
    given: int, table: Table, evaluation: Evaluation, config: Config, held: bool
) -> tuple[str, ...]:
    notes = []
    if repeats := given - len(table.cells):
        notes.append(f"{repeats:,} rows are repeats of others, and are left out.")
    if unlabelled := len(table.cells) - len(evaluation.sample):
        notes.append(f"{unlabelled:,} rows have no label and are left out.")
    if config.task == "binary" and evaluation.classes:
        notes.append(f'The positive class is "{evaluation.classes.names[1]}".')
    if held:
        notes.append('A round would ask for approval. If the doubt is unfounded, "held" has won.')
    return tuple(notes)
