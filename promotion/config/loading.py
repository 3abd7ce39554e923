"""Reading a config from its file, and checking that it names all that a round reads."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from promotion.config.file import Config
from promotion.config.sections import explain
from promotion.errors import InputError


def load_config(path: Path | str) -> Config:
    """Read and validate a config file. Paths in it stay relative to that file."""
    try:
        given = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        hint = "on the command line, pass --config PATH"
        raise InputError(f"cannot read the config {path}: {error.strerror}; {hint}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        backslash = re.search("hex|escape", str(error))
        hint = "; write paths with / or in 'single quotes'" if backslash else ""
        raise InputError(f"{path} is not valid TOML: {error}{hint}") from None
    config = validated(given, str(path))
    config._path = Path(path).absolute()
    return config


def validated(given: dict[str, Any], origin: str) -> Config:
    try:
        config = Config.model_validate(given)
    except ValidationError as error:
        raise InputError(f"{origin}: {explain(error)}") from None
    for problem in _missing_inputs(config):
        raise InputError(f"{origin}: {problem}")
    return config


def _missing_inputs(config: Config) -> Iterator[str]:
    """Checks of what a round does not record, which therefore must not bind a `frozen` config."""
    data = config.data
    if not data.train and (config.search.trials or data.holdout or data.validation):
        yield "data.train is missing" + "; to search nothing, set search.trials = 0" * bool(
            config.search.trials and config.challengers
        )
    if not data.train and config.live:
        yield (
            "data.train is missing; before challengers meet live traffic, they are tried on some "
            "labelled rows, which also tell the classes or the label's range"
        )
    if config.live and any(challenger.predictions for challenger in config.challengers):
        yield "logged predictions are columns of a file; live traffic needs the challenger's model"
    if config.trains_on_events and config.reward == "feedback":
        yield 'data.train = "events" needs labels, and with reward = "feedback" none are sent'
    if config.trains_on_events and config.search.dask:
        yield 'Dask workers cannot train on "events"; use a file from `promotion export`'
