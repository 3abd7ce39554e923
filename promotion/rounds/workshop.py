"""What a round needs to train models: history, the space to search, and a share of the cores."""

import os
from dataclasses import dataclass
from typing import Self

import numpy as np

from promotion.config import Config
from promotion.data.dataset import Dataset
from promotion.data.sources import Sources
from promotion.data.windows import Window
from promotion.errors import InputError
from promotion.models.recipes import recipe_space
from promotion.models.training import Trainer
from promotion.search.space import Space


@dataclass(frozen=True)
class Workshop:
    """The means to train on a dataset, which came from these `sources` and that `window`."""

    config: Config
    sources: Sources
    window: Window | None
    dataset: Dataset
    space: Space
    trainer: Trainer
    workers: int
    threads: int  # of each worker

    @classmethod
    def of(cls, config: Config, sources: Sources, dataset: Dataset, window: Window | None) -> Self:
        """Raises InputError if the space cannot be searched."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        workers = config.search.workers or min(cores or 1, 8)
        space, threads = (
            Space(recipe_space(config, dataset.schema)),
            max(1, (cores or 1) // workers),
        )
        trainer = Trainer(config, dataset, threads)
        if len(space.axes) > 30:
            raise InputError("search.space varies more than the limit of 30 parameters")
        trainer.check([*map(space.decode, np.random.default_rng(0).random((16, len(space.axes))))])
        return cls(config, sources, window, dataset, space, trainer, workers, threads)
