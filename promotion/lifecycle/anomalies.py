"""What data validation stores in the journal, and the alerts that commands report."""

from enum import StrEnum

from promotion.lifecycle.frozen_model import Record


class AlertKind(StrEnum):
    """What an alert is about."""

    DATA_QUALITY = "data_quality"  # rows were excluded, a feature was masked, or a label is held
    SCHEMA_CHANGE = "schema_change"  # a column was added or has disappeared
    DRIFT = "drift"  # a refit's predictions diverged from its tested parent's
    STALE_DATA = "stale_data"  # no round has had new rows for too long
    STALE_MODEL = "stale_model"  # production is older than monitor.max_model_age


class Alert(Record):
    """Something that a person should look at. `column` is None unless one column is its cause."""

    kind: AlertKind
    column: str | None
    message: str


class Check(StrEnum):
    """The check that a column failed."""

    LABEL = "label"
    EMPTY = "empty"
    RESCALED = "rescaled"
    SHIFTED = "shifted"
    RECODED = "recoded"
    LEAK = "leak"
    SUPERSEDED = "superseded"  # the values from before a change that has persisted


class Anomaly(Record):
    """The stored status of a column in the period after `after`, up to and including `until`.

    A label anomaly holds the period's rows. Any other masks the column in the rows after `onset`.
    The period is validated again only when the `digest` of its rows changes.
    """

    column: str
    check: Check
    message: str
    after: float
    until: float
    onset: float
    digest: str = ""

    @property
    def span(self) -> tuple[float, float]:
        return self.after, self.until

    @property
    def description(self) -> str:
        return f'"{self.column}" {self.message}'


class Finding(Record):
    """An alert with a `key` that names its cause. It `is_new` unless the last round had it."""

    key: str
    alert: Alert
    is_new: bool = True
    affects_feature: bool = False  # in the round's new rows
