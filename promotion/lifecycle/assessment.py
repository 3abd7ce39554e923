"""What a risk review asks of a round. This is a stored format, and holds no row of the data."""

from promotion.lifecycle.frozen_model import Record

FORMAT = 1
# Of the baseline, and of the candidate.
Both = tuple[float | None, float | None]


class Calibration(Record):
    """One model's mean prediction in each tenth of the rows, and the mean outcome there."""

    predicted: tuple[float, ...]
    observed: tuple[float, ...]


class Decisions(Record):
    """What callers would decide in one segment, or in all the traffic if `segment` is empty."""

    segment: str
    rows: int
    flips: int
    precision: Both
    recall: Both


class Behaviour(Record):
    """How a candidate and the baseline predict on a sample of the traffic. The baseline is first.

    `rule` says how a prediction becomes a decision, and `declared` whether the config says so.
    """

    version: str
    rows: int
    calibration: tuple[Calibration, ...]
    rule: str | None
    declared: bool
    decisions: tuple[Decisions, ...]


class Drift(Record):
    """The `share` of a column's rows that would have to change for traffic to look like history."""

    column: str
    share: float
    history: str
    traffic: str


class Features(Record):
    """Each feature's share of a model's importance, and the columns that have drifted most.

    `candidates` is by version. A model that tells no importances has none.
    """

    baseline: dict[str, float]
    candidates: dict[str, dict[str, float]]
    drift: tuple[Drift, ...]


class Assessment(Record):
    """A live round learns its `features` when it starts, and its `behaviour` from its traffic."""

    features: Features | None = None
    behaviour: Behaviour | None = None
    format: int = FORMAT
