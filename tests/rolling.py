"""A table that grows month by month, under a rolling config."""

import numpy as np
import pandas as pd

from harness.project import customers

START = pd.Timestamp("2024-01-01")
SMALL = {
    "trials": 2,
    "candidates": 2,
    "space": {"num_boost_round": 20, "eta": 0.25, "max_depth": 3},
}


def month(number, task="binary", rows=900, days=30):
    frame = customers(rows, 10 + number, task)
    day = 30 * number + np.arange(rows) // 8 * 8 * days // rows
    return frame.assign(day=START + pd.to_timedelta(day, "D"))


def flipped(frame):
    return frame.assign(y=frame["y"].map({"yes": "no", "no": "yes"}))


class Growing:
    def __init__(self, project):
        self.project = project
        (project.folder / "landing").mkdir()

    def start(self, task="binary", months=4, data=(), search=(), online=()):
        self.task, self.months = task, 0
        for _ in range(months):
            self.add()
        return self.configure(data, search, online)

    def configure(self, data=(), search=(), online=()):
        self.project.configure(
            self.task,
            data={"train": "landing", "time": "day", "holdout": "new", **dict(data)},
            search=SMALL | dict(search),
            online={"traffic": None, **dict(online)},
        )
        return self

    def add(self, change=lambda frame: frame, **options):
        self.months += 1
        return self.rewrite(self.months - 1, change, **options)

    def rewrite(self, number, change=lambda frame: frame, **options):
        self.project.write(f"landing/{number:02}.csv", change(month(number, self.task, **options)))
        return self

    def promote(self, **options):
        return self.project.promote(**options)

    def tags(self, version):
        return self.project.versions()[version].tags
