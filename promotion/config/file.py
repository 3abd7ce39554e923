"""A whole config: what its sections imply together, and the checks across them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from promotion.config.sections import (
    DAY,
    LONGEST_DURATION,
    Challenger,
    Data,
    Monitor,
    Names,
    Online,
    Schedule,
    Search,
    Section,
    Stage,
    Value,
    explain,
    lowered,
)
from promotion.config.tasks import METRICS, REWARDS, SIZES, Task, require_known
from promotion.errors import InputError

DEFAULT_ALIAS = "production"
EVENTS = "events"
# The `[online]` defaults of the first release that have changed since. Its rounds recorded no
# defaults, and a round's key leaves these values out.
FIRST_DEFAULTS = {"holdback": 0.05}
# Keys that the first release lacks. Its routers refuse them, so they are recorded only where set.
LATER_KEYS = {
    "data": ("label_delay",),
    "search": ("blend",),
    "online": ("refresh", "production_trained_until", "clicks"),
}
# Rolling rounds score each trial three times, and come often.
ROLLING_SEARCH = {"trials": 60, "candidates": 4}


def _unrecorded(live: bool) -> dict[str, Any]:
    """List the keys that say where and when a round runs. They may change while it is open.

    Challengers are recorded apart, as the models that they named at the time.
    """
    return {
        "tracking_uri": True,
        "artifact_location": True,
        "data": {"train", "validation"},
        "notify": True,
        "schedule": True,
        "monitor": True,
        "search": {"workers", "dask", "challengers"},
        "online": {"events", "retention", "keep_features", "challengers"}
        | (set() if live else {"traffic"}),
    }


class Config(Section):
    """A whole config file, with what its sections imply together."""

    place = "above the first [section]"

    name: str
    task: Annotated[Task, BeforeValidator(lowered)]
    label: str | None = None
    positive: Value | None = None
    alias: str = DEFAULT_ALIAS
    tracking_uri: str | None = Field(default=None, repr=False, min_length=1)
    artifact_location: str | None = Field(default=None, repr=False, min_length=1)
    notify: Names = ()
    data: Data = Data()
    search: Search = Search()
    online: Online = Online()
    monitor: Monitor = Monitor()
    schedule: Schedule = Schedule()

    _path: Path = PrivateAttr(Path("promotion.toml"))

    @property
    def path(self) -> Path:
        return self._path

    @property
    def reward(self) -> str:
        return self.online.reward or REWARDS[self.task][0]

    @property
    def label_reward(self) -> str:
        """The reward, or when callers send theirs, the nearest one that labels can give."""
        top_k = self.online.decision.top_k if self.online.decision else None
        if self.reward != "feedback":
            return self.reward
        return f"ndcg@{top_k}" if top_k else REWARDS[self.task][0]

    @property
    def metric(self) -> str:
        """The search's metric: by default log loss for classifiers, or else the reward's own."""
        matching = {"squared_error": "rmse", "pinball": "pinball"}.get(self.label_reward)
        if self.label_reward.startswith("ndcg@"):
            matching = self.label_reward
        return self.search.metric or matching or METRICS[self.task][0]

    @property
    def screens(self) -> bool:
        """Whether trials train on a sample first. Not if a score must reach a stated level."""
        search = self.search
        absolute = search.threshold is not None or bool(search.constraints)
        return search.screening and search.refit and not absolute

    @property
    def feedback_field(self) -> str:
        """What a record of feedback holds beside its request's id."""
        return (
            "clicks" if self.online.clicks else "reward" if self.reward == "feedback" else "label"
        )

    @property
    def live(self) -> bool:
        return self.online.traffic == ("live",)

    @property
    def rolling(self) -> bool:
        """Whether rounds follow one growing table, each testing on the rows that are new."""
        return self.data.holdout == "new"

    @property
    def refreshes(self) -> bool:
        """Whether the winner's recipe is refitted on all rows before it ships."""
        return self.rolling and self.online.refresh is not False and self.search.trials > 0

    @property
    def challengers(self) -> tuple[Challenger, ...]:
        logged = (Challenger(predictions=columns) for columns in self.online.challengers)
        return (*self.search.challengers, *logged)

    @property
    def logged_columns(self) -> tuple[str, ...]:
        """The columns that hold predictions, and are no features."""
        return (*self.online.baseline, *(n for c in self.challengers for n in c.predictions))

    @property
    def trains_on_events(self) -> bool:
        """Without `keep_features`, "events" is a path like any other."""
        return self.online.keep_features and EVENTS in (self.data.train or ())

    def with_challengers(self, addresses: Sequence[str]) -> Config:
        try:
            more = [Challenger.model_validate(address) for address in addresses]
        except ValidationError as error:
            raise InputError(f"--challenger: {explain(error)}") from None
        entered = tuple(dict.fromkeys([*self.search.challengers, *more]))
        search = self.search.model_copy(update={"challengers": entered})
        return self.model_copy(update={"search": search})

    def with_ignored_columns(self, names: Sequence[str]) -> Config:
        data = self.data.model_copy(update={"ignore": (*self.data.ignore, *names)})
        return self.model_copy(update={"data": data})

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.online.stages or (("shadow", "canary") if self.live else ("shadow",))

    @property
    def proving_stage(self) -> Stage:
        """The stage that proves a winner: the first, or canary if callers send the reward."""
        return "canary" if self.reward == "feedback" else self.stages[0]

    @property
    def horizon(self) -> float:
        """Seconds from a unit's first request during which its requests count."""
        return (self.online.unit_horizon or self.online.label_window) if self.data.unit else 0.0

    def recorded(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the settings that can change a round's result, with no address or secret."""
        settings = self.model_dump(
            mode="json", exclude_defaults=exclude_defaults, exclude=_unrecorded(self.live)
        )
        if not exclude_defaults:
            settings["online"] |= {"reward": self.reward, "stages": list(self.stages)}
            for section, keys in LATER_KEYS.items():
                for key in set(keys) - getattr(self, section).model_fields_set:
                    del settings[section][key]
        return settings

    def frozen(self, settings: dict[str, Any]) -> Config:
        """Rebuild the config of a round that opened with `settings`, at this config's addresses.

        Retention is this config's too, unless that would delete events which the round awaits.
        """
        settings = settings | {"online": FIRST_DEFAULTS | settings.get("online", {})}
        given = self.model_dump(include=_unrecorded("traffic" in settings["online"]))
        for key, value in settings.items():
            given[key] = given.get(key, {}) | value if isinstance(value, dict) else value
        given["online"]["retention"] = f"{LONGEST_DURATION}s"
        config = Config.model_validate(given)
        config._path = self._path
        awaited, retention = config.online.label_window + config.horizon, self.online.retention
        if config.live and retention <= awaited:
            retention = awaited + DAY
        online = config.online.model_copy(update={"retention": retention})
        return config.model_copy(update={"online": online})

    @model_validator(mode="before")
    @classmethod
    def _search_less_when_rolling(cls, given: Any) -> Any:
        data, search = given.get("data"), given.get("search", {})
        if (
            isinstance(data, dict)
            and isinstance(search, dict)
            and lowered(data.get("holdout")) == "new"
        ):
            return given | {"search": ROLLING_SEARCH | search}
        return given

    @field_validator("artifact_location")
    @classmethod
    def _check_artifact_location(cls, location: str) -> str:
        if location and not ("://" in location or Path(location).is_absolute()):
            raise ValueError('write an address such as "s3://bucket/models", or an absolute path')
        return location and location.rstrip("/")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w([\w .-]{0,198}\w)?", name):
            raise ValueError(
                f'"{name[:50]}" cannot name a model; use up to 200 letters, digits, "_", and '
                'inner spaces, "." or "-"'
            )
        return name

    @field_validator("alias")
    @classmethod
    def _check_alias(cls, alias: str) -> str:
        reserved = re.fullmatch(r"latest|v\d+|staging-\d+", alias, re.IGNORECASE)
        if reserved or not re.fullmatch(r"[\w-]{1,255}", alias, re.ASCII):
            raise ValueError(
                f'"{alias}" cannot be the production alias; use letters, digits, "_" and "-", '
                'but not "latest", "v1" or "staging-1"'
            )
        return alias

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.online.traffic is None) == (self.data.holdout is None):
            raise ValueError("set either online.traffic or data.holdout, and not both")
        if self.positive is not None and self.task != "binary":
            raise ValueError(f"positive applies to binary tasks, not to {self.task}")
        if self.data.group and self.task != "ranking":
            raise ValueError("data.group applies to ranking; for repeat customers set data.unit")
        if self.online.decision and self.task not in self.online.decision.tasks:
            raise ValueError(
                f"that online.decision suits {' or '.join(self.online.decision.tasks)}"
            )
        if ":" not in self.reward:
            require_known("online.reward", self.label_reward, REWARDS[self.task], self.task)
        require_known("search.metric", self.metric, METRICS[self.task], self.task)
        for name, limit in self.search.constraints.items():
            require_known("search.constraints", name, METRICS[self.task] + SIZES, self.task)
            if limit <= 0:
                raise ValueError(f"search.constraints.{name} must be positive")
        return self

    @model_validator(mode="after")
    def _check_rolling(self) -> Self:
        data, online = self.data, self.online
        if not self.rolling:
            only = {"data.label_delay": data.label_delay, "online.refresh": online.refresh or None}
            only["online.production_trained_until"] = online.production_trained_until
            for key in (key for key, value in only.items() if value is not None):
                raise ValueError(f'{key} applies to rolling rounds; set data.holdout = "new"')
        elif not data.time:
            raise ValueError('holdout = "new" needs data.time, to tell which rows are new')
        elif data.validation:
            raise ValueError('holdout = "new" validates on earlier periods; remove data.validation')
        elif online.baseline or online.margin < 0:
            key = "online.baseline" if online.baseline else "a negative online.margin"
            raise ValueError(f'{key} cannot be used with holdout = "new"')
        return self

    @model_validator(mode="after")
    def _check_clicks(self) -> Self:
        online = self.online
        if online.clicks:
            if self.reward != "feedback" or not (online.decision and online.decision.top_k):
                raise ValueError(
                    'online.clicks needs reward = "feedback", and decision = { top_k = N } with '
                    "the number of items that callers show"
                )
            others: dict[str, object] = {
                "data.unit": self.data.unit,
                "online.reward_range": online.reward_range,
            }
            others |= {'policy = "alexp"': online.policy == "alexp", "online.margin": online.margin}
            for key in (key for key, value in others.items() if value):
                raise ValueError(f"online.clicks cannot be used with {key}")
        return self

    @model_validator(mode="after")
    def _check_it_can_finish(self) -> Self:
        online = self.online
        if online.policy == "alexp" and "canary" not in self.stages:
            raise ValueError('policy = "alexp" shares out a canary; add "canary" to online.stages')
        if self.reward == "feedback":
            if not self.live or "canary" not in self.stages:
                raise ValueError('reward = "feedback" needs traffic = "live" and a canary stage')
            lowest, highest = online.reward_range or (0, 1)
            if not lowest <= 0 <= highest:
                raise ValueError("reward_range must include 0, the reward when none is sent")
        if self.live and online.min_days and max(online.min_days, 2) > online.max_days:
            raise ValueError(
                f"a round needs {max(online.min_days, 2)} days of traffic (min_days), so it could "
                f"never finish within max_days = {online.max_days:g}"
            )
        if self.live and online.retention <= online.label_window + self.horizon:
            raise ValueError("online.retention must outlast label_window and unit_horizon together")
        return self
