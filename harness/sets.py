"""The public data sets, each cut in time into history, traffic, and the rows later than both."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_files

from harness.project import Project
from promotion_flows.demo import HISTORY_ROWS, load_flights

PARTS = ("history", "traffic", "later")


def find(name: str) -> Path | None:
    """A file under the folder given as DATA. Rows that need an absent one are left out."""
    path = Path(os.environ.get("DATA", "data"), name).absolute()
    if not path.exists():
        print(f"Leaving out the rows that need {name}; pass DATA=folder")
    return path if path.exists() else None


@dataclass(frozen=True)
class Set:
    """`read` gives the three parts, with the label in "y". It takes `file`, if there is one."""

    task: str
    read: Callable[..., list[pd.DataFrame]]
    file: str | None = None
    time: str | None = None

    def project(self, folder: Path, seed: int, **search: object) -> Project:
        """A user's folder, with every other setting at its default."""
        parts = self.read(find(self.file)) if self.file else self.read()
        for name, rows in zip(PARTS, parts, strict=True):
            rows.to_parquet(folder / f"{name}.parquet", index=False)
        search = dict.fromkeys(["trials", "candidates", "workers", "space"]) | {
            "seed": seed,
            **search,
        }
        return Project(folder).configure(
            self.task,
            data={"train": "history.parquet", "time": self.time},
            search=search,
            online={"traffic": "traffic.parquet"},
        )


@cache
def _all_flights() -> list[pd.DataFrame]:
    flights = load_flights().rename(columns={"late": "y"})
    months = flights["departure"].dt.month
    return [flights[months.between(*span)] for span in ((1, 9), (10, 11), (12, 12))]


def _flights() -> list[pd.DataFrame]:
    history, *rest = _all_flights()
    history = history[history["departure"].dt.month >= 4].sample(HISTORY_ROWS, random_state=0)
    return [history.sort_values("departure", kind="stable"), *rest]


def _bank(path: Path) -> list[pd.DataFrame]:
    rows = pd.read_csv(path, sep=";").drop(columns="duration")
    return _in_fifths(rows.assign(y=(rows["y"] == "yes").astype(int)))


def _bike(path: Path) -> list[pd.DataFrame]:
    rows = pd.read_csv(path, parse_dates=["dteday"]).rename(columns={"cnt": "y"})
    return _in_fifths(rows.drop(columns=["instant", "casual", "registered"]))


def _mq2008(folder: Path) -> list[pd.DataFrame]:
    files = [folder / f"{name}.txt" for name in ("train", "vali", "test")]
    arrays = load_svmlight_files(files, query_id=True)
    return [
        pd.DataFrame(x.toarray()).add_prefix("f").assign(y=y, query=query)
        for x, y, query in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True)
    ]


def _in_fifths(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Three, one and one."""
    part = np.digitize(np.arange(len(rows)) / len(rows), [0.6, 0.8])
    return [rows[part == number] for number in range(3)]


SETS = {
    "flights": Set("binary", _flights, time="departure"),
    "bank": Set("binary", _bank, "bank_marketing/bank-additional-full.csv"),
    "mq2008": Set("ranking", _mq2008, "mq2008"),
    "bike": Set("regression", _bike, "bike_sharing/hour.csv", "dteday"),
    "all_flights": Set("binary", _all_flights, time="departure"),
}


def present(*names: str) -> list[str]:
    return [name for name in names if not SETS[name].file or find(SETS[name].file)]
