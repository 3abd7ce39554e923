"""A user's own reward function, named in the config as "module:function"."""

import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from promotion.arrays import Floats
from promotion.config import Config
from promotion.data.labels import Classes
from promotion.errors import InputError, first_line
from promotion.online.rewards import Feedback, Truth

_importing = threading.RLock()


@dataclass
class Neighbours:
    """The modules that lie beside a config.

    Python keeps one module per name, and two configs may each have a `money.py`. So these can be
    imported only while their own config's code runs.
    """

    folder: Path
    names: set[str]
    modules: dict[str, ModuleType] = field(default_factory=dict)

    @contextmanager
    def importable(self) -> Iterator[None]:
        with _importing:
            hidden, before = self._take_out(), set(sys.modules)
            sys.modules.update(self.modules)
            sys.path.insert(0, str(self.folder))
            try:
                yield
            finally:
                self.names |= set(filter(self._lies_here, sys.modules.keys() - before))
                sys.path.remove(str(self.folder))
                self.modules = self._take_out()
                sys.modules.update(hidden)

    def _lies_here(self, name: str) -> bool:
        module = sys.modules[name]
        if "." in name or not (spec := getattr(module, "__spec__", None)):
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).parent == self.folder for place in places)

    def _take_out(self) -> dict[str, ModuleType]:
        ours = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
        return {name: sys.modules.pop(name) for name in ours}


@dataclass(frozen=True, kw_only=True)
class OwnReward(Feedback):
    """A reward that the user's function computes.

    `function(labels, predictions)` gives one for each row, or in ranking for one query.
    """

    function: Callable[[Any, Any], Any]
    neighbours: Neighbours
    config: Config
    classes: Classes | None

    def earned(self, predictions: Floats, truth: Truth) -> Floats:
        try:
            with self.neighbours.importable():
                earned = np.array(
                    [self._of_model(each, truth) for each in predictions], dtype=float
                )
            if earned.shape[1:] != truth.starts.shape:
                raise ValueError(f"it gave {earned[0].size:,} for {len(truth.starts):,}")
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise InputError(
                f"{self.config.reward} must give one reward for each request, but: {problem}"
            ) from error
        if len(outside := earned[~((earned >= self.lowest) & (earned <= self.highest))]):
            raise InputError(
                f"{self.config.reward} gave {outside[0]:g}, which is outside reward_range"
            )
        return earned

    def _of_model(self, predictions: Floats, truth: Truth) -> Any:
        labels = truth.labels.copy()
        if self.config.task == "ranking":
            queries = zip(
                *(np.split(a, truth.starts[1:]) for a in (labels, predictions.copy())), strict=True
            )
            return [self.function(*query) for query in queries]
        if self.classes and self.config.task == "multiclass":
            names = np.array(self.classes.names)
            return self.function(
                names[labels.astype(int)], pd.DataFrame(predictions.T, columns=names)
            )
        return self.function(labels, (predictions[1] if self.classes else predictions).copy())


def load_reward(config: Config, classes: Classes | None) -> OwnReward:
    """Import the reward's function, from a module beside the config or else an installed one."""
    folder, name = config.path.parent.absolute(), config.reward.replace(":", ".").partition(".")[0]
    invalidate_caches()
    beside = PathFinder.find_spec(name, [str(folder)])
    neighbours = Neighbours(folder, {name} if beside and beside.origin else set())
    try:
        with neighbours.importable():
            function = pkgutil.resolve_name(config.reward)
    except Exception as error:
        raise InputError(
            f'cannot import online.reward "{config.reward}": {first_line(error)}'
        ) from error
    lowest, highest = config.online.reward_range or (0.0, 1.0)
    return OwnReward(
        lowest, highest, function=function, neighbours=neighbours, config=config, classes=classes
    )
