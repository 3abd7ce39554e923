"""The sections of a config file, the values they hold, and the checks within each section."""

import json
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from promotion.config.tasks import Task
from promotion.errors import did_you_mean, without_secrets

Value = bool | int | float | str

DAY = 86_400.0
LONGEST_DURATION = 3650 * DAY
SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": DAY, "w": 7 * DAY}
MONOTONE = "monotone_constraints"
ENDPOINT = r"https?://[^\s/]+(/\S*)?/(invocations|v2/models/\S+/infer(#\S+)?)"


def listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def duration(value: object) -> float:
    """The seconds in a text such as "7d"."""
    found = re.fullmatch(r"([\d.]+(?:e-?\d+)?) ?(ms|s|m|h|d|w)", str(value).strip().lower())
    if not found:
        raise ValueError(f'"{value}" is not a duration; write "7d", "12h", "90m", "2s" or "250ms"')
    return float(found[1]) * SECONDS[found[2]]


def _holdout(value: object) -> object:
    share = isinstance(value, int | float) and 0 < value < 1
    if not (share or lowered(value) in (None, "new")):
        raise ValueError(f'write a share between 0 and 1, such as 0.2, or "new", and not {value}')
    return lowered(value)


def moment(value: object) -> object:
    """A time as the data's column has it: seconds since 1970, or a number. A date lasts all day."""
    if isinstance(value, str):
        value = (date if len(value) <= 10 else datetime).fromisoformat(value)
    if isinstance(value, date):
        exact = value if isinstance(value, datetime) else datetime.combine(value, time.max)
        return exact.replace(tzinfo=exact.tzinfo or UTC).timestamp()
    return value


def explain(error: ValidationError) -> str:
    """The first problem, with its key."""
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part[:1] != "<")
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    given = without_secrets(str(problem["input"]))[:80]
    return f"{key} = {given}: {problem['msg'].replace('Input', 'it', 1)}"


Duration = Annotated[
    float,
    BeforeValidator(duration),
    Field(gt=0, le=LONGEST_DURATION),
    PlainSerializer(lambda seconds: f"{seconds}s", return_type=str),
]
Share = Annotated[float, Field(gt=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Moment = Annotated[float | None, BeforeValidator(moment)]
Stage = Annotated[Literal["shadow", "canary"], BeforeValidator(lowered)]


class Section(BaseModel):
    """A table of the config file. Errors name its `place` when its keys turn up elsewhere."""

    place: ClassVar[str] = ""
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                homes = [s for s in Section.__subclasses__() if s.place and key in s.model_fields]
                hint = did_you_mean(key, cls.model_fields)
                hint = f" (it belongs {homes[0].place})" if homes else hint
                raise ValueError(f'unknown key "{key}"{hint}')
        return given


class Range(Section):
    """A hyperparameter that is searched between two numbers."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low < 0:
            raise ValueError(f"a log scale cannot start at {self.low:g}")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError("an integer range needs whole numbers for low and high")
        return self


class Choice(Section):
    """A hyperparameter that is searched among listed values."""

    choices: tuple[Value, ...] = Field(min_length=1)


def _kind_of_dimension(given: object) -> str | None:
    if isinstance(given, dict):
        return "<choice>" if "choices" in given else "<range>"
    kinds: dict[type, str] = {Range: "<range>", Choice: "<choice>"}
    return "<fixed>" if isinstance(given, Value) else kinds.get(type(given))


Dimension = Annotated[
    Annotated[Range, Tag("<range>")]
    | Annotated[Choice, Tag("<choice>")]
    | Annotated[Value, Tag("<fixed>")],
    Discriminator(
        _kind_of_dimension,
        custom_error_type="dimension",
        custom_error_message="write a value, {low = 1, high = 9} or {choices = [1, 9]}",
    ),
]


class Query(Section):
    """A table that a database gives. `url` may name variables of the environment."""

    url: str = Field(repr=False, min_length=1)
    query: str = Field(min_length=1)


Address = Annotated[
    Annotated[str, Tag("<path>")] | Annotated[Query, Tag("<query>")],
    Discriminator(lambda given: "<query>" if isinstance(given, dict | Query) else "<path>"),
]
Paths = Annotated[tuple[Address, ...], BeforeValidator(listed), Field(min_length=1)]


class Challenger(Section):
    """A model from elsewhere: in MLflow at `uri`, running at an `endpoint`, or both.

    Its logged `predictions` are read in place of running it.
    """

    uri: str | None = None
    endpoint: str | None = None
    predictions: Names = ()
    trained_until: Moment = None

    @property
    def name(self) -> str:
        return self.uri or self.endpoint or f"column {', '.join(self.predictions)}"

    @model_validator(mode="before")
    @classmethod
    def _take_an_address(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        return {"endpoint" if given.strip().lower().startswith("http") else "uri": given.strip()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.uri or self.endpoint or self.predictions):
            raise ValueError("a challenger needs a uri or an endpoint")
        if self.uri and not re.fullmatch(r"(models|runs):/[^/].*", self.uri):
            raise ValueError(
                f'"{without_secrets(self.uri)[:80]}" names no model; write "models:/NAME/VERSION", '
                '"models:/NAME@ALIAS", "runs:/RUN/PATH" or the address of an endpoint'
            )
        if self.endpoint and without_secrets(self.endpoint) != self.endpoint:
            raise ValueError(
                "an endpoint's address is stored in MLflow, so it must hold no password; "
                "set PROMOTION_ENDPOINT_TOKEN"
            )
        if self.endpoint and not re.fullmatch(ENDPOINT, self.endpoint):
            raise ValueError(
                f'"{self.endpoint[:80]}" must be an http address that ends in /invocations or '
                "/v2/models/NAME/infer"
            )
        return self


class Data(Section):
    """The `[data]` section: where history is, and the roles of its columns."""

    place = "under [data]"

    train: Paths | None = None
    validation: Paths | None = None
    holdout: Annotated[float | Literal["new"] | None, BeforeValidator(_holdout)] = None
    label_delay: Duration | None = None
    ignore: Names = ()
    categorical: Names = ()
    time: str | None = None
    unit: str | None = None
    group: str | None = None
    id: str | None = None
    weight: str | None = None
    header: bool | None = None


class Search(Section):
    """The `[search]` section: how trials are run, and candidates chosen among them."""

    place = "under [search]"

    trials: int = Field(default=100, ge=0, le=2000)
    candidates: int = Field(default=8, ge=1, le=128)
    seed: int = Field(default=0, ge=0, lt=2**31)
    metric: Annotated[str | None, BeforeValidator(lowered)] = None
    threshold: float | None = None
    constraints: Annotated[dict[str, float], Field(max_length=8)] = {}
    selection: Annotated[Literal["dpp", "eci"], BeforeValidator(lowered)] = "dpp"
    refit: bool = True
    screening: bool = True
    blend: bool = True
    workers: int | None = Field(default=None, ge=1, le=256)
    dask: str | None = Field(default=None, min_length=1)
    challengers: Annotated[tuple[Challenger, ...], BeforeValidator(listed)] = ()
    space: dict[str, Dimension] = {}

    @field_validator("space", mode="before")
    @classmethod
    def _take_directions_by_name(cls, space: Any) -> Any:
        """Keep monotone constraints by feature name as JSON, until the features' order is known."""
        given = space.get(MONOTONE) if isinstance(space, dict) else None
        if not isinstance(given, dict) or isinstance(given.get("choices"), list | tuple):
            return space
        if any(direction not in (-1, 0, 1) for direction in given.values()):
            raise ValueError(f"write {MONOTONE} = {{ feature = 1, other = -1 }}")
        return space | {MONOTONE: json.dumps({name: int(d) for name, d in given.items()})}


class Decision(Section):
    """The part of a response that callers act on."""

    threshold: float | None = None
    top_class: bool = False
    top_k: int | None = Field(default=None, ge=1, le=9999)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.threshold is not None) + self.top_class + (self.top_k is not None) != 1:
            raise ValueError("write {threshold = 0.5}, {top_class = true} or {top_k = 3}")
        return self

    @property
    def tasks(self) -> tuple[Task, ...]:
        if self.top_k:
            return ("ranking",)
        return ("binary", "multiclass") if self.top_class else ("binary", "regression")


class Online(Section):
    """The `[online]` section: the traffic, and what a candidate must prove on it."""

    place = "under [online]"

    traffic: Paths | None = None
    stages: Annotated[tuple[Stage, ...] | None, BeforeValidator(listed)] = None
    reward: Annotated[str | None, BeforeValidator(lambda v: v if ":" in str(v) else lowered(v))] = (
        None
    )
    reward_range: tuple[float, float] | None = None
    quantile: float | None = Field(default=None, gt=0, lt=1)
    alpha: float = Field(default=0.05, gt=0, le=0.5)
    margin: float = 0.0
    min_days: int = Field(default=7, ge=0, le=366)
    decision: Decision | None = None
    policy: Annotated[Literal["elimination", "alexp"], BeforeValidator(lowered)] = "elimination"
    segments: Annotated[Names, Field(max_length=10)] = ()
    approval: bool = False
    baseline: Names = ()
    challengers: Annotated[tuple[Names, ...], BeforeValidator(listed)] = ()
    refresh: bool | None = None
    production_trained_until: Moment = None

    # The rest applies to live traffic.
    events: str | None = Field(default=None, repr=False, min_length=1)
    keep_features: bool = False
    clicks: bool = False
    label_window: Duration = 7 * DAY
    unit_horizon: Duration | None = None
    retention: Duration = 90 * DAY
    max_days: float = Field(default=28, gt=0, le=366)
    ramp: tuple[Share, ...] = Field(default=(0.05, 0.2, 0.5), min_length=1)
    ramp_after: int = Field(default=100, ge=1)
    watch_days: float = Field(default=7, ge=0, le=366)
    holdback: Share = 0.15
    max_error_rate: float = Field(default=0.001, gt=0, le=0.1)
    max_latency: Duration = 0.25
    max_silence: Duration = 3 * DAY

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stages not in {None, ("shadow",), ("canary",), ("shadow", "canary")}:
            raise ValueError('stages must be ["shadow"], ["canary"] or ["shadow", "canary"]')
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must be [lowest, highest]")
        if self.reward == "squared_error" and not self.reward_range:
            raise ValueError(
                "squared_error has no natural limit; set reward_range = [0, the largest "
                "squared error that production makes on one row]"
            )
        if ":" in (self.reward or "") and not self.reward_range:
            raise ValueError("your own reward needs reward_range = [its lowest, its highest]")
        if self.baseline and self.traffic == ("live",):
            raise ValueError("baseline names a column of a file; live traffic needs the model")
        if list(self.ramp) != sorted(self.ramp):
            raise ValueError("ramp must rise, as in [0.05, 0.2, 0.5]")
        if (self.reward == "pinball") != (self.quantile is not None):
            raise ValueError('reward = "pinball" and quantile go together; set both or neither')
        return self


class Monitor(Section):
    """The `[monitor]` section: when an alert is raised."""

    place = "under [monitor]"

    max_model_age: Duration | None = None


class Schedule(Section):
    """The `[schedule]` section: when deployed flows run, and in which work pool."""

    place = "under [schedule]"

    round: str = "0 3 * * *"
    monitor: str = "*/10 * * * *"
    timezone: str = "UTC"
    work_pool: str = Field(default="promotion", min_length=1)
