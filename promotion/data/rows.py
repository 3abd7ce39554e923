"""A table's labelled rows in time order, with each column in its role, and how they are split."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import union_categoricals

from promotion.arrays import Floats, Ints, Mask
from promotion.config import Config
from promotion.data.cells import GROUPED, MISSING, MISSING_FEATURE, Kind
from promotion.data.columns import Column, Times
from promotion.data.labels import read_labels
from promotion.data.tables import SVMLIGHT_LABEL, SVMLIGHT_QUERY, Table
from promotion.errors import InputError

VALIDATION_SHARE = 0.2
MISSING_ID = ("", "NaN", "nan", "NULL", "null")


@dataclass(frozen=True)
class Rows:
    """Rows in time order (file order, without a time column), each query's rows adjacent.

    `table` has the same rows, with every cell as it was read. `label_spelling` is how history
    writes the decimals of a label.
    """

    table: Table
    kinds: Mapping[str, Kind]
    features: pd.DataFrame
    labels: pd.Series
    times: Times | None
    units: pd.Series[str] | None
    queries: pd.Series[str] | None
    label_spelling: str | None = None

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        first, times = parts[0], [part.times.values for part in parts if part.times]
        return replace(
            first,
            table=Table.join(first.table.name, [part.table for part in parts]),
            features=pd.DataFrame({n: _join([p.features[n] for p in parts]) for n in first.kinds}),
            labels=_join([part.labels for part in parts]),
            times=first.times and replace(first.times, values=np.concatenate(times)),
            units=_join([part.units for part in parts]),
            queries=_join([part.queries for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Ints | Mask) -> Self:
        if len(index) == len(self) and (index if index.dtype == bool else np.diff(index) > 0).all():
            return self
        return replace(
            self,
            table=self.table[index],
            features=self.features.iloc[index].reset_index(drop=True),
            labels=self.labels.iloc[index],
            times=self.times and replace(self.times, values=self.times.values[index]),
            units=None if self.units is None else self.units.iloc[index],
            queries=None if self.queries is None else self.queries.iloc[index],
        )

    def mask_feature(self, name: str, is_masked: Mask) -> Self:
        """Return these rows with nulls in the feature `name`, where `is_masked`."""
        features = self.features.copy(deep=False)
        features[name] = features[name].mask(is_masked)
        column_name = self.table.column(name).name
        cells = self.table.cells
        values = pc.if_else(is_masked, None, cells[column_name])
        cells = cells.set_column(cells.column_names.index(column_name), column_name, values)
        return replace(self, table=replace(self.table, cells=cells), features=features)

    @cached_property
    def requests(self) -> Ints:
        """The number of the request that each row belongs to: its query, or the row alone."""
        return np.arange(len(self)) if self.queries is None else pd.factorize(self.queries)[0]

    @cached_property
    def starts(self) -> Ints:
        """The first row of each request."""
        return np.flatnonzero(np.diff(self.requests, prepend=-1))

    def weights(self, config: Config) -> Floats | None:
        """Read a weight for each request, if the config names a column of them."""
        if not config.data.weight:
            return None
        column = self.table.column(config.data.weight, f"correct data.weight in {config.path.name}")
        weights = column.numbers("a weight must be one")[self.starts]
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise column.error("every row needs a weight of 0 or more")
        return np.asarray(weights)


def read_rows(
    table: Table, config: Config, history: Rows | None = None, with_features: bool = True
) -> Rows | None:
    """Read history, deciding each column's kind; or other rows, as `history` was read.

    None if no row has a label.
    """
    rows = read_unordered_rows(table, config, history, with_features)
    return rows and in_order(rows)


def read_unordered_rows(
    table: Table, config: Config, history: Rows | None = None, with_features: bool = True
) -> Rows | None:
    """As `read_rows`, but in the order of `table`."""
    if not (labelled := has_label(table, config)).all():
        table = table[labelled]
    if not labelled.any():
        return None
    label = _role(table, "label", config)
    if history:
        kinds, spelling = history.kinds, history.label_spelling
    else:
        kinds = _decide_kinds(table, config) if with_features else {}
        if config.task == "regression":
            kinds = {**kinds, label.name: Kind("number", label.spelling())}
        kinds = _in_one_style(kinds, table)
        spelling = kinds.pop(label.name, Kind("number")).spelling
    labels = read_labels(label, config.task, spelling)
    return replace(_read(table, labels, kinds, config, history), label_spelling=spelling)


def has_label(table: Table, config: Config) -> Mask:
    label = _role(table, "label", config)
    if pa.types.is_floating(label.cells.type) or pa.types.is_integer(label.cells.type):
        return ~np.isnan(label.numbers(""))
    classes = config.task in ("binary", "multiclass")
    return np.asarray(label.text(MISSING if classes else MISSING_FEATURE).is_valid())


def read_unlabelled(table: Table, config: Config, like: Rows) -> Rows:
    """Read rows that have no label, to be scored. They are no evidence, so they need no unit."""
    config = config.model_copy(update={"data": config.data.model_copy(update={"unit": None})})
    labels = pd.Series(np.full(len(table.cells), np.nan), name=like.labels.name)
    return in_order(_read(table, labels, like.kinds, config, like))


def _read(
    table: Table, labels: pd.Series, kinds: Mapping[str, Kind], config: Config, like: Rows | None
) -> Rows:
    advice = f"{like.table.name if like else ''} has it; add it, or ignore it"
    columns = {name: table.column(name, advice).read(kind) for name, kind in kinds.items()}
    features = pd.DataFrame(columns, pd.RangeIndex(len(labels)), copy=False)
    roles = {key: _role(table, key, config) for key in _role_names(table, config)}
    times = roles["data.time"].times(like.times if like else None) if "data.time" in roles else None
    units, queries = (_ids(roles[k]) if k in roles else None for k in ("data.unit", "data.group"))
    return Rows(table, kinds, features, labels, times, units, queries)


def _role_names(table: Table, config: Config) -> dict[str, str]:
    """Name the label, time, unit and query columns, by their config keys."""
    data = config.data
    label, group = config.label, data.group
    if table.sparse:
        label, group = SVMLIGHT_LABEL, SVMLIGHT_QUERY if config.task == "ranking" else None
        if group and not table.find(group):
            raise InputError(
                f"{table.name} has neither qid:… fields nor a .group file, and ranking needs one"
            )
    if not label:
        raise InputError(f"set label in {config.path.name} to the column to predict")
    if config.task == "ranking" and not group:
        raise InputError(f"set data.group in {config.path.name} to the column of query ids")
    names = {"label": label, "data.time": data.time, "data.unit": data.unit, "data.group": group}
    return {key: name for key, name in names.items() if name}


def in_order(rows: Rows) -> Rows:
    order = np.argsort(rows.times.values, kind="stable") if rows.times else np.arange(len(rows))
    if rows.queries is not None:
        order = order[np.argsort(pd.factorize(rows.queries.iloc[order])[0], kind="stable")]
    rows = rows[order]
    if rows.queries is not None and rows.units is not None:
        units = pd.factorize(rows.units)[0]
        if len(mixed := rows.queries[units != units[rows.starts][rows.requests]]):
            raise InputError(
                f'{rows.table.name}: query "{mixed.iloc[0]}" has more than one '
                f"{rows.units.name}; give each request a query id of its own"
            )
    return rows


def _role(table: Table, key: str, config: Config) -> Column:
    return table.column(_role_names(table, config)[key], f"set {key} in {config.path.name}")


def list_feature_names(table: Table, config: Config) -> list[str]:
    """List the columns that have no role and are not ignored."""
    taken = {_role(table, key, config).name for key in _role_names(table, config)}
    taken |= {table.find(name) or "" for name in _list_unused_names(table, config)}
    return [name for name in table.cells.column_names if name not in taken]


def _list_unused_names(table: Table, config: Config) -> list[str]:
    data = config.data
    optional = (data.id, data.weight, *config.logged_columns, SVMLIGHT_QUERY * table.sparse)
    return [name for name in (*optional, *data.ignore) if name]


def _decide_kinds(table: Table, config: Config) -> dict[str, Kind]:
    data = config.data
    unused = _list_unused_names(table, config)
    for name, file in table.partial.items():
        if name.casefold() not in map(str.casefold, unused):
            raise InputError(
                f'{file} has no column "{name}", and other files of {table.name} do; add it '
                "there, or to data.ignore"
            )
    advice = f"correct data.categorical in {config.path.name}"
    categorical = {table.column(name, advice).name for name in data.categorical}
    columns = [table.column(name) for name in list_feature_names(table, config)]
    if not columns:
        raise InputError(f"{table.name} has no columns left to use as features")
    kinds = {column.name: column.kind(column.name in categorical) for column in columns}
    if config.rolling:  # every version takes the time, so no refresh changes what callers send
        kind = (time := _role(table, "data.time", config)).kind()
        if kind.name == "category":
            kind = (
                Kind("number")
                if time.is_numeric(codes=False)
                else Kind("date", time.times().format)
            )
        kinds[time.name] = kind
    return kinds


def _in_one_style(kinds: Mapping[str, Kind], table: Table) -> dict[str, Kind]:
    """Read 2.000 as 2000 where other columns have decimal commas and none has points."""
    shown = {kind.spelling for kind in kinds.values() if kind.name == "number"}
    commas = "." not in shown and shown & {",", GROUPED}
    return {
        name: Kind("number", GROUPED)
        if commas and kind == Kind("number") and table.column(name).may_group_by_points()
        else kind
        for name, kind in kinds.items()
    }


def _ids(column: Column) -> pd.Series[str]:
    text = column.text(MISSING_ID)
    if text.null_count:
        raise column.error(f"{text.null_count:,} rows have no id; fill them in or remove them")
    # One file of several may have had its whole numbers saved as floats.
    whole = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return pd.Series(whole.to_pandas(), name=column.name)


def _join(columns: Sequence[Any]) -> Any:
    if columns[0] is None:
        return None
    if isinstance(columns[0].dtype, pd.CategoricalDtype):
        text = [c.cat.set_categories(c.cat.categories.astype("str"), rename=True) for c in columns]
        return union_categoricals(text)
    return pd.concat(columns, ignore_index=True)


def split_holdout(history: Rows, share: float) -> tuple[Rows, Rows]:
    """Split off the latest `share` of history, in whole queries. A unit may be in both parts."""
    return _split(history, history.requests, share, "traffic (data.holdout)")


def unlabelled_holdout(table: Table, latest: Rows, config: Config) -> Table:
    """Pick the rows of history's `table` that have no label, and are as late as `latest`."""
    labelled = has_label(table, config)
    if latest.times is None:
        start = np.flatnonzero(labelled)[-len(latest)]
        return table[~labelled & (np.arange(len(labelled)) > start)]
    name = str(config.data.time)
    table = table[~labelled & np.asarray(table.column(name).text().is_valid())]
    if len(table.cells):
        with suppress(InputError):  # then they cannot be scored either, which is reported
            times = table.column(name).times(latest.times)
            return table[times.values >= latest.times.values.min()]
    return table


def split_validation(history: Rows, by_unit: bool = True) -> tuple[Rows, Rows]:
    """Split off a fifth of history for validation: the units or queries that appear last."""
    units = history.units if by_unit else None
    groups = history.requests if units is None else pd.factorize(units)[0]
    return _split(history, groups, VALIDATION_SHARE, "validation")


def without_shared(validation: Rows, train: Rows) -> Rows:
    """Drop the validation rows whose unit or query is also in training."""
    unseen = np.ones(len(validation), dtype=bool)
    for ours, theirs in (validation.units, train.units), (validation.queries, train.queries):
        if ours is not None and theirs is not None:
            unseen &= ~ours.isin(theirs.unique()).to_numpy()
            if not unseen.any():
                raise InputError(
                    f"every {ours.name} in {validation.table.name} is also in {train.table.name}; "
                    "validate on others, or leave data.validation out"
                )
    return validation[unseen]


def _split(rows: Rows, groups: Ints, share: float, purpose: str) -> tuple[Rows, Rows]:
    """Cut between `groups`, which are numbered in order of appearance."""
    ends = np.bincount(groups).cumsum()[:-1]
    if not len(ends):
        raise InputError(
            f"{rows.table.name} has only one row, unit or query left, too few to set some aside "
            f"for {purpose}"
        )
    earlier = groups <= np.abs(ends - (1 - share) * len(rows)).argmin()
    return rows[earlier], rows[~earlier]
