"""Public data sets as tables that grow period by period, and the ways in which a period breaks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from harness.project import Project
from harness.sets import find
from promotion_flows.demo import load_flights

HISTORY, PERIODS = 0.44, 5


@dataclass(frozen=True)
class Growing:
    """A table with the label in "y" and the time in "t". Faults strike the `feature` named here,
    and the labels of the rows whose column and value are the `segment`.

    If it has more than `most` rows, a random sample of that many stands for it.
    """

    task: str
    read: Callable[..., pd.DataFrame]
    feature: str
    segment: tuple[str, object]
    file: str | None = None
    most: int | None = None

    @cache  # noqa: B019 (there are few, and they last)
    def parts(self) -> list[pd.DataFrame]:
        """History, and then each period. Rows of one time stay together."""
        rows = self.read(find(self.file)) if self.file else self.read()
        if self.most and len(rows) > self.most:
            rows = rows.sample(self.most, random_state=0)
        rows = rows.sort_values("t", kind="stable", ignore_index=True)
        starts = rows["t"][(np.linspace(HISTORY, 1, PERIODS + 1)[:-1] * len(rows)).astype(int)]
        part = starts.searchsorted(rows["t"], side="right")
        return [rows[part == number] for number in range(PERIODS + 1)]

    def project(self, folder: Path, refresh: bool | None = None, **search: object) -> Project:
        """A user's folder with a rolling config, and every other setting at its default."""
        (folder / "landing").mkdir()
        return Project(folder).configure(
            self.task,
            data={"train": "landing", "time": "t", "holdout": "new"},
            search=dict.fromkeys(["trials", "candidates", "workers", "space"]) | search,
            online={"traffic": None, "refresh": refresh},
        )

    def spoil(self, rows: pd.DataFrame, fault: str) -> pd.DataFrame:
        y, feature, rng = rows["y"], rows[self.feature], np.random.default_rng(0)
        if fault == "loaded twice":
            return pd.concat([rows, rows])
        flipped = 1 - y if self.task == "binary" else y.max() + y.min() - y
        is_in_segment = rows[self.segment[0]] == self.segment[1]
        # The feature keeps its values, and takes the order of the labels.
        label_ranks = (y + rng.normal(0, 1e-6, len(y))).rank(method="first", na_option="bottom")
        changes = {
            "flipped labels": {"y": flipped},
            "flipped labels in one segment": {"y": y.mask(is_in_segment, flipped)},
            "leaking feature": {self.feature: np.sort(feature)[label_ranks.astype(int) - 1]},
            "shuffled labels": {"y": rng.permutation(y)},
            "missing labels": {"y": y.where(rng.random(len(y)) < 0.4)},
            "changed units": {"y": y * 100}
            if self.task == "regression"
            else {self.feature: feature * 100},
            "rescaled feature": {self.feature: feature * 100},
            "empty feature": {self.feature: np.nan},
            "shifted feature": {self.feature: feature + 3 * feature.std()},
        }
        return rows.assign(**changes[fault])


FAULTS = (
    "flipped labels",
    "shuffled labels",
    "missing labels",
    "changed units",
    "empty feature",
    "shifted feature",
    "loaded twice",
    "rescaled feature",
    "leaking feature",
    "flipped labels in one segment",
)


def _flights() -> pd.DataFrame:
    return load_flights().rename(columns={"late": "y", "departure": "t"})


def _bike(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, parse_dates=["dteday"]).rename(columns={"cnt": "y", "dteday": "t"})
    return rows.drop(columns=["instant", "casual", "registered"])


def _bank(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, sep=";").drop(columns="duration")
    return rows.assign(y=(rows["y"] == "yes").astype(int), t=rows.index)


def _houses(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, parse_dates=["date"]).drop(columns="id")
    return rows.rename(columns={"price": "y", "date": "t"})


def _beijing(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path).drop(columns="No").rename(columns={"pm2.5": "y"})
    return rows.assign(t=pd.to_datetime(rows[["year", "month", "day", "hour"]]))


def _read_table(time: str, label: str, path: Path) -> pd.DataFrame:
    return pd.read_parquet(path).rename(columns={time: "t", label: "y"})


def _read_chicago_food(path: Path) -> pd.DataFrame:
    """Without the city's own history features."""
    rows = _read_table("Inspection_Date", "critical", path)
    return rows.drop(columns=rows.filter(regex="^past|timeSinceLast|firstRecord").columns)


def _read_item_panel(path: Path) -> pd.DataFrame:
    """The daily units of the 300 most often sold items, on each day with any sale."""
    sales = pd.read_parquet(path)
    sales = sales[sales["StockCode"].isin(sales["StockCode"].value_counts().index[:300])]
    days = sales["InvoiceDate"].dt.floor("D").rename("t")
    units = sales.groupby([days, "StockCode"])["Quantity"].sum().unstack(fill_value=0)
    return units.stack().rename("y").reset_index()


def _create_business_table(task: str, read: Callable, directory_name: str) -> Growing:
    return Growing(task, read, "", ("", None), f"{directory_name}/data.parquet")


# Tables with ids and text. No fault is injected into them.
BUSINESS_TABLES = {
    "football": _create_business_table(
        "multiclass", partial(_read_table, "date", "result"), "football"
    ),
    "online_retail": _create_business_table(
        "regression", partial(_read_table, "InvoiceDate", "Quantity"), "online_retail"
    ),
    "nyc_inspections": _create_business_table(
        "multiclass", partial(_read_table, "inspection_date", "band"), "nyc_inspections"
    ),
    "chicago_food": _create_business_table("binary", _read_chicago_food, "chicago_food"),
    "item_panel": _create_business_table("regression", _read_item_panel, "online_retail"),
}
GROWING = {
    "flights": Growing("binary", _flights, "sched_dep_time", ("carrier", "UA")),
    "bike": Growing("regression", _bike, "hum", ("weekday", 3), "bike_sharing/hour.csv"),
    "bank": Growing(
        "binary", _bank, "age", ("marital", "single"), "bank_marketing/bank-additional-full.csv"
    ),
    "houses": Growing(
        "regression", _houses, "sqft_living", ("bedrooms", 4), "house_sales/kc_house_data.csv"
    ),
    "beijing": Growing(
        "regression", _beijing, "PRES", ("cbwd", "cv"), "beijing_pm25/pollution.csv"
    ),
}
