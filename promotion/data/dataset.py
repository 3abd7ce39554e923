"""All the data of a round, read and checked before anything is trained."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from promotion.arrays import Floats, Ints
from promotion.config import Config
from promotion.data.columns import show_time
from promotion.data.labels import MAX_CLASSES, Classes, class_key
from promotion.data.overlap import Audit, LoneAudit
from promotion.data.parsed_rows import ParsedRows, parse_rows
from promotion.data.rows import (
    Rows,
    has_label,
    in_order,
    read_rows,
    split_holdout,
    split_validation,
    unlabelled_holdout,
    without_shared,
)
from promotion.data.schema import Schema, Segments, learn_schema
from promotion.data.scratch import Spool
from promotion.data.sources import Source, Sources
from promotion.data.tables import Table
from promotion.data.traffic import Traffic, ahead, read_traffic
from promotion.data.windows import Timeline, Window
from promotion.errors import InputError
from promotion.online.rewards import Truth, usual_range

FEW_UNITS = 20


@dataclass(frozen=True)
class Evaluation:
    """Labelled traffic, with all that it takes to judge predictions on it.

    `classes` are the ones that candidates know; `all_classes` adds those new in traffic.
    `sample` is the first part of traffic: all of it, unless it is large. `history_labels`, with
    a weight for each, give the labels' range and the constant predictor.
    """

    traffic: Traffic
    sample: Rows
    classes: Classes | None
    all_classes: Classes | None
    segments: Segments
    history_labels: Floats
    history_weights: Floats | None
    notes: tuple[str, ...] = field(default=(), kw_only=True)

    @cached_property
    def label_range(self) -> tuple[float, float]:
        return usual_range(self.history_labels)

    def labels(self, rows: Rows) -> Floats:
        return encode_labels(rows, self.all_classes)

    def truth(self, rows: Rows) -> Truth:
        return Truth(self.labels(rows), rows.starts)

    def units(self, rows: Rows) -> Ints | None:
        """Number each request's unit, in order of first appearance."""
        return None if rows.units is None else pd.factorize(rows.units.iloc[rows.starts])[0]

    def segments_of(self, rows: Rows) -> Ints | None:
        cells = [segment_cells(rows, column)[rows.starts] for column in self.segments.values]
        return self.segments.encode(cells) if cells else None


def encode_labels(rows: Rows, classes: Classes | None) -> Floats:
    return classes.encode(rows.labels) if classes else np.asarray(rows.labels)


def segment_cells(rows: Rows, name: str) -> pd.Categorical:
    text = rows.table.column(name, "correct online.segments").text(missing=("",))
    return pd.Categorical(text.dictionary_encode().to_pandas())


@dataclass(frozen=True)
class Dataset(Evaluation):
    """All the data of a round: traffic, and history split into training and validation.

    Where there is no file of traffic, validation stands in for it, to try the incumbent on.
    """

    train: Rows
    validation: Rows
    schema: Schema

    def with_traffic(self) -> Dataset:
        """This data with its traffic added to history, but for any class that history lacks."""
        new = in_order(Rows.join([part.rows for part in self.traffic]))
        if self.classes:
            new = new[self.labels(new) < len(self.classes.names)]
        validation = Rows.join([self.validation, new])
        schema = learn_schema([self.train.features, validation.features], self.train.kinds)
        return replace(self, validation=validation, schema=schema)


def load_dataset(
    config: Config,
    sources: Sources,
    window: Window | None = None,
    trained: float | None = None,
    parsed: ParsedRows | None = None,
) -> Dataset:
    """Read a round's data.

    A rolling round's `window` says which rows are history, and `parsed` has them if they have been
    read already. Traffic up to the time `trained`, which a challenger may have seen, is left out.
    """
    notes: list[str] = []
    unlabelled = Spool()
    read = partial(_labelled, config, notes)
    table = parsed.timeline.table if parsed else sources.history.table()
    batches: Iterable[Rows] = ()
    if window:
        parsed = parsed or parse_rows(Timeline.of(table, config), window)
        history, new_rows = _in_window(parsed, window, unlabelled)
        batches = [new_rows] if new_rows else []
    else:
        (history,) = read(sources.history, [table])
    if sources.traffic:
        batches = ahead(read(sources.traffic, sources.traffic.batches(), history, unlabelled))
    elif isinstance(config.data.holdout, float):
        history, latest = split_holdout(history, config.data.holdout)
        batches = [latest]
        complete = len(history) + len(latest) == len(table.cells)
        if not complete and (late := unlabelled_holdout(table, latest, config)).size:
            unlabelled.add(late, late.size)
    if batches and not window:
        batches = _later_than(trained, batches, notes)
    del table  # the rows hold their own copy
    if sources.validation:
        (given,) = read(sources.validation, [sources.validation.table()], history)
        train, validation = history, _unshared(given, history, notes)
    else:
        train, validation = split_validation(history, by_unit=not config.rolling)
    _refuse_one_value(train.labels, train.table.name, "training")

    parts = [train, validation]
    weights = _weights(config, parts)
    audit = Audit(train, validation, config) if batches else None
    traffic = read_traffic(batches or [validation], audit, config, unlabelled)
    notes += _about_traffic(config, traffic, real=bool(audit))
    sample = next(iter(traffic)).rows
    _refuse_unknown_ignored(config, train.table, sample.table)
    if audit and not window:
        _refuse_one_value(traffic.labels, sample.table.name, "traffic")
    classes, all_classes = _classes(config, parts, traffic.labels, sample.table.name, notes)
    cells = {
        name: segment_cells(sample if audit else train, name) for name in config.online.segments
    }
    learned = parts if config.search.refit else [train]
    schema = learn_schema([rows.features for rows in learned], train.kinds)
    return Dataset(
        traffic,
        sample,
        classes,
        all_classes,
        Segments.learn(cells),
        np.concatenate([encode_labels(rows, all_classes) for rows in parts]),
        weights,
        train,
        validation,
        schema,
        notes=tuple(notes),
    )


def load_traffic(
    config: Config, source: Source, trained: float | None, with_features: bool
) -> Evaluation:
    """Read the data of a round without history. The first of its traffic stands in for that."""
    notes, unlabelled = list[str](), Spool()
    batches = _labelled(config, notes, source, source.batches(), None, unlabelled, with_features)
    traffic = read_traffic(
        ahead(_later_than(trained, batches, notes)), LoneAudit(), config, unlabelled
    )
    notes += _about_traffic(config, traffic, real=True)
    sample = next(iter(traffic)).rows
    _refuse_unknown_ignored(config, sample.table, sample.table)
    _refuse_one_value(traffic.labels, source.name, "traffic")
    classes = None
    if config.task in ("binary", "multiclass"):
        classes = Classes.learn(traffic.labels.astype("str"), config, source.name)
        notes += [f'The positive class is "{classes.names[1]}".'] * (config.task == "binary")
    segments = Segments.learn(
        {name: segment_cells(sample, name) for name in config.online.segments}
    )
    weights = traffic.weights(sample)
    history = encode_labels(sample, classes), None if weights is None else weights[sample.requests]
    return Evaluation(traffic, sample, classes, classes, segments, *history, notes=tuple(notes))


def _later_than(trained: float | None, batches: Iterable[Rows], notes: list[str]) -> Iterator[Rows]:
    given = kept = 0
    for rows in batches:
        given += len(rows)
        if trained is not None and rows.times:
            until = show_time(trained, rows.times.dated)
            rows = rows[(rows.times.values[rows.starts] > trained)[rows.requests]]
        if rows:
            kept += len(rows)
            yield rows
    if not kept:
        raise InputError(
            f"a challenger was trained on rows up to {until}, and no row of traffic is later"
        )
    if kept < given:
        notes.append(
            f"{given - kept:,} traffic rows are left out, since a challenger was trained on rows "
            f"up to {until}."
        )


def _in_window(parsed: ParsedRows, window: Window, unlabelled: Spool) -> tuple[Rows, Rows]:
    timeline = parsed.timeline
    blank = timeline.table[timeline.blank((window.after, window.until))]
    if blank.size:
        unlabelled.add(blank, blank.size)
    return parsed.split(window)


def _about_traffic(config: Config, traffic: Traffic, real: bool) -> Iterator[str]:
    """What a reviewer should know. It is not `real` where validation stands in for it."""
    if real and config.data.time and traffic.kind == "slices":
        yield f'"{config.data.time}" holds no dates, so it gives an order but no days.'
    if config.data.weight and not (real and traffic.heaviest):
        yield f'Traffic has no "{config.data.weight}", so each request counts the same.'
    if traffic.repeats:
        yield f"{traffic.repeats:,} traffic rows are repeats of others, and are left out."
    if real and config.data.unit and traffic.observations < FEW_UNITS:
        yield (
            f'Traffic has only {traffic.observations} values of "{config.data.unit}". Each counts '
            "once, so little can be proven. data.unit should name a customer or a device."
        )


def _unshared(given: Rows, train: Rows, notes: list[str]) -> Rows:
    validation = without_shared(given, train)
    if shared := len(given) - len(validation):
        notes.append(
            f"{shared:,} validation rows share a unit or query with training and are left out."
        )
    return validation


def _labelled(
    config: Config,
    notes: list[str],
    source: Source,
    tables: Iterable[Table],
    like: Rows | None = None,
    unlabelled: Spool | None = None,
    with_features: bool = True,
) -> Iterator[Rows]:
    given = labelled = 0
    for table in tables:
        given += len(table.cells)
        rows = read_rows(table, config, like, with_features)
        like = like or rows
        if unlabelled is not None and len(rows or ()) < len(table.cells):
            unlabelled.add(blank := table[~has_label(table, config)], blank.size)
        if rows:
            labelled += len(rows)
            yield rows
    if not labelled:
        raise InputError(f'{source.name}, column "{config.label}": no row has a label')
    if given > labelled:
        notes.append(f"{given - labelled:,} rows of {source.name} have no label and are left out.")


def _weights(config: Config, history: list[Rows]) -> Floats | None:
    """Return a weight for each row of history, if the config names a column of them."""
    each = []
    for rows in history:
        if (weights := rows.weights(config)) is None:
            return None
        if not weights.any():
            column = rows.table.column(str(config.data.weight))
            raise column.error("training and validation each need a row of positive weight")
        each.append(weights[rows.requests])
    return np.concatenate(each)


def _refuse_unknown_ignored(config: Config, history: Table, traffic: Table) -> None:
    """Refuse a misspelled name in data.ignore, which would leave its column among the features."""
    for name in config.data.ignore:
        if not any(table.find(name) or table.lacking(name) for table in (history, traffic)):
            history.column(name, f"correct data.ignore in {config.path.name}")


def _refuse_one_value(labels: pd.Series, file: str, part: str) -> None:
    values = {class_key(value) for value in labels.unique()[:100]}
    if len(values) < 2:
        raise InputError(
            f'{file}, column "{labels.name}": all {part} rows have the one label '
            f'"{values.pop()}"; models need at least two classes or values'
        )


def _classes(
    config: Config, history: list[Rows], labels: pd.Series, file: str, notes: list[str]
) -> tuple[Classes | None, Classes | None]:
    """Learn history's classes, and a longer list that adds those only traffic's `labels` have."""
    if config.task not in ("binary", "multiclass"):
        return None, None
    known = pd.concat([rows.labels for rows in history])
    classes = Classes.learn(known, config, history[0].table.name)
    wider = classes.including(labels)
    new = wider.names[len(classes.names) :]
    unrelated = all(classes.index(label) is None for label in labels)
    if new and (config.task == "binary" or unrelated or len(wider.names) > MAX_CLASSES):
        raise InputError(
            f'{file}, column "{labels.name}": "{new[0][:60]}" is none of history\'s classes '
            f"({', '.join(classes.names[:10])}); spell labels as history does"
        )
    if config.task == "binary":
        notes.append(f'The positive class is "{classes.names[1]}".')
    elif new:
        notes.append(f"Traffic has classes that history lacks: {', '.join(new)}.")
    return classes, wider
