"""Validation of monthly tables, without a registry."""

import numpy as np
import pandas as pd
import pyarrow as pa

from promotion.config import DAY, Config
from promotion.data.tables import Table
from promotion.data.windows import Timeline, Window
from promotion.data_quality.validation import validate_rows
from tests.rolling import START, month


def get_span(month_index):
    return tuple(START.timestamp() + DAY * (30 * end - 1) for end in (month_index, month_index + 1))


def make_config(task="binary", **data):
    data = {"train": "unused", "time": "day", "holdout": "new", **data}
    return Config.model_validate({"name": "m", "task": task, "label": "y", "data": data})


def make_months(count, task="binary"):
    return [month(index, task) for index in range(count)]


def validate(months, task="binary", stored=(), new_index=None, **data):
    """Validate the last of `months`. Returns the report and the parsed rows."""
    table = Table("landing", pa.Table.from_pandas(pd.concat(months), preserve_index=False))
    timeline = Timeline.of(table, make_config(task, **data))
    window = Window(*get_span(len(months) - 1 if new_index is None else new_index))
    return validate_rows(timeline, window, np.inf, stored)


def list_messages(report):
    return [finding.alert.message for finding in report.findings]
