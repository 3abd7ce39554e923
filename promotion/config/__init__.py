"""The config file, validated. docs/configuration.md describes every key."""

from promotion.config.file import (
    DEFAULT_ALIAS,
    EVENTS,
    FIRST_DEFAULTS,
    Config,
)
from promotion.config.loading import load_config, validated
from promotion.config.sections import (
    DAY,
    Challenger,
    Choice,
    Dimension,
    Online,
    Query,
    Range,
    Value,
)
from promotion.config.tasks import REWARDS, SIZES, Task, direction, is_loss, shown_as

__all__ = [
    "DAY",
    "DEFAULT_ALIAS",
    "EVENTS",
    "FIRST_DEFAULTS",
    "REWARDS",
    "SIZES",
    "Challenger",
    "Choice",
    "Config",
    "Dimension",
    "Online",
    "Query",
    "Range",
    "Task",
    "Value",
    "direction",
    "is_loss",
    "load_config",
    "shown_as",
    "validated",
]
