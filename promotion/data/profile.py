"""What `init` infers from a table: the task, columns' roles, and which give the label away."""

import calendar
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd

from promotion.arrays import Floats
from promotion.config import DAY, Task
from promotion.data.columns import Column
from promotion.data.grouping import NOT_NOW, TIME
from promotion.data.labels import AFFIRMATIVE, MAX_RELEVANCE, class_key
from promotion.data.tables import SVMLIGHT_LABEL, SVMLIGHT_QUERY, Table
from promotion.errors import InputError

SAMPLE = 50_000
# Whole numbers with up to this many values are taken for classes.
FEW_CLASSES = 10
QUERY = re.compile(r"qid|query.*|(search|srch|list|impression)_?id", re.IGNORECASE)
UNIT = re.compile(
    r"(user|customer|client|account|member|patient|device|visitor|player)[ _]?(id|no|key)?",
    re.IGNORECASE,
)
ID = re.compile(r"(?i:(.*[ _-])?(id|uuid|key|index|instant|row|number))|.*[a-z]I[dD]")
# A lone column that explains this share of the label's variance, on unseen rows, is suspect.
GIVES_AWAY = 0.97
# Dates tie, as when a booking is cancelled on its day of arrival, so less is enough for two.
TOGETHER = 0.85
AFTERWARDS = re.compile(
    r"(?i)status|updat|modif|chang|clos|cancel|resol|complet|finish|settl|paid|return"
)
# The most dates, numbers and rows that are tried together.
MOST_DATES, MOST_NUMBERS, MOST_ROWS = 8, 30, 5000
MONTHS = {name.lower(): number for number, name in enumerate(calendar.month_abbr) if name}


@dataclass
class Profile:
    """What `init` proposes for a table: its task, its columns' roles, and which to ignore.

    `leaks` says why each of its columns is suspect. `strongest` is the best lone predictor left.
    """

    task: Task
    label: str | None
    positive: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    nested: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    leaks: dict[str, str] = field(default_factory=dict)
    strongest: str | None = None


def profile(table: Table, label: str | None, task: Task | None) -> Profile:
    if not table.sparse and not label:
        raise InputError(f"pass --label, one of: {', '.join(table.cells.column_names[:30])}")
    target = table.column(SVMLIGHT_LABEL if table.sparse else str(label), "correct --label")
    table = table[np.asarray(target.text().is_valid())]
    target = table.column(target.name)
    others = [table.column(name) for name in table.cells.column_names if name != target.name]
    nested = [column.name for column in others if column.is_nested()]
    others = [column for column in others if column.name not in nested]
    queries = (c for c in others if QUERY.fullmatch(c.name))
    query = next((c.name for c in queries if len(c.distinct()) < len(c.cells) / 2), None)
    found = Profile(task or _task(target, query is not None), None if table.sparse else target.name)
    found.nested, found.partial = nested, list(table.partial)
    if found.task == "multiclass":
        found.classes = sorted(target.text().unique().to_pylist())[:20]
    if found.task == "binary":
        found.positive = _positive(target)
    if query and not table.sparse and found.task == "ranking":
        found.roles["group"] = query
    group = SVMLIGHT_QUERY if table.sparse else found.roles.get("group")
    others = [column for column in others if column.name != group]
    clocks = [] if table.sparse else _propose_roles(found, others)

    rows = np.random.default_rng(0).permutation(len(table.cells))[:SAMPLE]
    taken = {*found.roles.values(), *found.ids}
    kinds = {c.name: c.kind() for c in others if c.name not in taken}
    columns = {name: table.column(name).read(kind) for name, kind in kinds.items()}
    columns |= {name: pd.Series(table.column(name).times().values / DAY) for name in clocks}
    features = pd.DataFrame({name: column.iloc[rows] for name, column in columns.items()})
    dates = [name for name, kind in kinds.items() if kind.name == "date" or name in clocks]
    if found.task in ("regression", "ranking"):
        outcomes = target.numbers(f"a {found.task} label must be one")[rows, None]
    else:
        classes = target.text().to_pandas().iloc[rows].map(class_key)
        common = classes.where(classes.isin(classes.value_counts().index[:20]))
        outcomes = pd.get_dummies(common).to_numpy(float)
    found.leaks, ranked = find_giveaways(features, dates, outcomes)
    if time := next((name for name in clocks if name not in found.leaks), None):
        found.roles["time"] = time
    found.strongest = next((name for name in ranked if name != time), None)
    return found


def _task(target: Column, has_queries: bool) -> Task:
    values = {class_key(value) for value in target.text().unique()[:1000].to_pylist()}
    if len(values) < 2:
        raise target.error("models need at least two different labels")
    if has_queries and values <= set(map(str, range(MAX_RELEVANCE + 1))):
        return "ranking"
    if len(values) == 2:
        return "binary"
    codes = len(values) <= FEW_CLASSES and all(re.fullmatch(r"-?\d+", value) for value in values)
    return "regression" if target.is_numeric() and not codes else "multiclass"


def _positive(target: Column) -> str:
    """Choose the positive class: the affirmative word, the larger number, or the rarer class."""
    names = [str(name) for name in target.text().to_pandas().value_counts().index]
    likely = [name for name in names if class_key(name) in AFFIRMATIVE]
    if not likely and target.is_numeric():
        return max(map(class_key, names), key=float)
    return likely[0] if likely else next(n for n in names if class_key(n) != class_key(names[0]))


def _propose_roles(found: Profile, columns: list[Column]) -> list[str]:
    """Fill in the unit and the ids, and return the columns that may be the time, best first."""
    clocks = []
    for column in columns:
        distinct, whole = len(column.distinct()), not column.text().null_count
        numbers = column.numbers("correct it") if column.is_numeric() else None
        dated = column.is_dates() or (
            numbers is not None and TIME.fullmatch(column.name) and whole and column.times().dated
        )
        unit = UNIT.fullmatch(column.name)
        if dated:
            if whole and not (NOT_NOW.search(column.name) or AFTERWARDS.search(column.name)):
                ordered = bool((np.diff(column.times().values) >= 0).all())
                clocks.append((ordered, distinct, column.name))
        elif distinct == len(column.cells):
            if numbers is None or unit or ID.fullmatch(column.name) or all(np.diff(numbers) == 1):
                found.ids.append(column.name)
        elif unit and whole and distinct >= 30:
            found.roles.setdefault("unit", column.name)
    if own := [name for name in found.ids if not UNIT.fullmatch(name)]:
        found.roles["id"] = own[0]
        found.ids.remove(own[0])
    return [name for *_, name in sorted(clocks, reverse=True)]


def find_giveaways(
    features: pd.DataFrame, dates: Collection[str], outcomes: Floats
) -> tuple[dict[str, str], list[str]]:
    """Find the columns that give the label away, each with why, and rank the rest, best first.

    The columns in `dates` count days.
    """
    shares = {str(name): _explained(column, outcomes) for name, column in features.items()}
    # A label that follows a trend is explained by the time, and rightly.
    trends = {n for n in dates if not (features[n].hasnans or AFTERWARDS.search(n))}
    lone = {name: share for name, share in shares.items() if name not in trends}
    leaks = {n: f"alone explains {s:.0%} of the label" for n, s in lone.items() if s > GIVES_AWAY}
    rest = features.drop(columns=list(leaks))
    leaks |= _late_dates(rest[:MOST_ROWS], [d for d in dates if d in rest], outcomes, shares)
    leaks |= _summands(features.drop(columns=[*{*leaks, *dates}]), outcomes)
    return leaks, sorted(shares.keys() - leaks.keys(), key=shares.__getitem__, reverse=True)


def _summands(features: pd.DataFrame, outcomes: Floats) -> dict[str, str]:
    """Find columns that add up to the label, though none of them looks suspect alone."""
    numbers = features.select_dtypes("float")
    numbers = numbers.loc[:, np.isfinite(numbers.to_numpy()).mean(axis=0) > 0.9]
    matrix = np.column_stack([numbers.to_numpy(), outcomes[:, -1]])
    matrix = matrix[np.isfinite(matrix).all(axis=1)]
    if outcomes.shape[1] != 1 or not len(matrix) > 5 * matrix.shape[1] > 5:
        return {}
    spread = matrix.std(axis=0)
    matrix = (matrix - matrix.mean(axis=0)) / np.where(spread > 0, spread, 1)
    weights = np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0]
    if np.square(matrix[:, :-1] @ weights - matrix[:, -1]).mean() >= 1e-6:
        return {}
    parts = [str(name) for name in numbers.columns[np.abs(weights) > 1e-3]]
    return dict.fromkeys(parts, f"the label follows exactly from {', '.join(parts)}")


def _late_dates(
    features: pd.DataFrame, dates: list[str], outcomes: Floats, alone: dict[str, float]
) -> dict[str, str]:
    """Find dates that are set with the outcome, and tell it by their distance from another date.

    Of two such dates, the one named for what happens afterwards is to blame, or else both.
    """
    days = {name: features[name] for name in dates[:MOST_DATES]} | dict(_dates_in_parts(features))
    numbers = [n for n in features.select_dtypes("float") if n not in dates][:MOST_NUMBERS]
    leaks: dict[str, str] = {}
    for pair in combinations(days, 2):
        gap = days[pair[0]] - days[pair[1]]
        # A lead time in days makes a third date of either.
        ways = [(gap, ()), *((gap + s * features[n], (n,)) for n in numbers for s in (1, -1))]
        for column, more in ways if not leaks.keys() & pair else ():
            share = _explained(column, outcomes[: len(column)])
            if share > TOGETHER and all(alone.get(str(n), 0) < share - 0.1 for n in (*pair, *more)):
                own = [name for name in pair if name in dates]
                for name in [name for name in own if AFTERWARDS.search(name)] or own:
                    others = " and ".join(str(n) for n in (*pair, *more) if n != name)
                    leaks[name] = f"with {others}, it explains {share:.0%} of the label"
                break
    return leaks


def _dates_in_parts(features: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    """Assemble days from columns such as arrival_year, arrival_month and arrival_day."""
    names = {str(name).lower(): name for name in features}
    for prefix in [name.removesuffix("year") for name in names if name.endswith("year")]:
        day = next((n for n in (f"{prefix}day", f"{prefix}day_of_month") if n in names), None)
        if day and f"{prefix}month" in names:
            own = [names[name] for name in (f"{prefix}year", f"{prefix}month", day)]
            parts = features[own].astype("str").set_axis(["year", "month", "day"], axis=1)
            parts["month"] = parts["month"].str[:3].str.lower().map(MONTHS).fillna(parts["month"])
            moments = pd.to_datetime(parts.apply(pd.to_numeric, errors="coerce"), errors="coerce")
            yield ", ".join(map(str, own)), (moments - pd.Timestamp(0)).dt.days.astype(float)


def _explained(column: pd.Series, outcomes: Floats) -> float:
    """Measure the share of variance that bin means from half the rows explain in the rest."""
    if column.dtype.kind == "f" and column.nunique() > 200:
        column = column.rank(pct=True).mul(min(200, len(column) // 20 + 1)).round()
    bins, half = pd.factorize(column, use_na_sentinel=False)[0], len(column) // 2
    means = pd.DataFrame(outcomes[:half]).groupby(bins[:half]).mean().reindex(bins[half:])
    errors = outcomes[half:] - np.where(means.isna(), outcomes.mean(axis=0), means)
    variation = float(outcomes[half:].var(axis=0).sum()) * len(errors)
    return 1 - float(np.square(errors).sum()) / (variation or 1.0)
