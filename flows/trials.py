"""Trials as Prefect tasks: on this machine's threads, or on a Dask cluster."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from cachetools import LRUCache, cached
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from promotion.config import Config
from promotion.data.dataset import load_dataset
from promotion.data.sources import Sources, find_sources
from promotion.data.windows import Window
from promotion.errors import InputError, PromotionError, first_line
from promotion.models.training import Fit, Trainer
from promotion.rounds.runner import Future, Job, Submit
from promotion.rounds.workshop import Workshop

# How long a cluster may be without workers.
WORKERLESS_SECONDS = 45


class Remote:
    """What a Dask worker needs to make its own trainer, once. The data does not travel with it."""

    def __init__(self, config: Config, sources: Sources, window: Window | None) -> None:
        self.config, self.digests, self.id = config, _history_digests(sources), uuid4()
        self.window = window


@cached(LRUCache(3), key=lambda remote: remote.id, condition=threading.Condition())
def _trainer(remote: Remote) -> Trainer:
    """A worker holds the data of its last three searches."""
    sources = find_sources(remote.config, with_traffic=False)
    if _history_digests(sources) != remote.digests:
        raise PromotionError(f"a Dask worker sees other content in {sources.history.name}")
    return Trainer(remote.config, load_dataset(remote.config, sources, remote.window), threads=1)


@task(name="train", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def train(trainer: Trainer | Remote, name: str, job: Job) -> Fit:
    return job(_trainer(trainer) if isinstance(trainer, Remote) else trainer)


@contextmanager
def trial_runner(shop: Workshop) -> Iterator[tuple[Submit, int]]:
    """A way to start trials, and the number that train at once."""
    if shop.config.search.dask:
        with _on_dask(shop, shop.config.search.dask) as found:
            yield found
        return
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(max_workers=shop.workers)
    with runner:
        yield (lambda *job: _start(runner, shop.trainer, *job)), shop.workers


@contextmanager
def _on_dask(shop: Workshop, address: str) -> Iterator[tuple[Submit, int]]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise InputError("search.dask needs the package's `dask` extra") from None
    online = shop.config.online.model_copy(update={"events": None, "segments": ()})
    config = shop.config.model_copy(update={"tracking_uri": None, "online": online})  # no passwords
    remote = Remote(config, shop.sources, shop.window)
    with DaskTaskRunner(address=address, client_kwargs={"timeout": 20}) as runner:
        try:
            threads = sum(runner.client.nthreads().values())
        except OSError as error:
            raise PromotionError(
                f"the Dask scheduler {address} is out of reach: {first_line(error)}"
            ) from None

        def submit(name: str, job: Job) -> Future:
            return _RemoteTrial(_start(runner, remote, name, job), runner.client, address)

        yield submit, config.search.workers or max(threads, 1)


@dataclass(frozen=True)
class _RemoteTrial:
    """A trial on Dask. A lost worker's goes to another; one that kills every worker fails."""

    future: PrefectFuture[Fit]
    client: Any
    address: str

    def result(self) -> Fit:
        from distributed import KilledWorker

        started, staffed = time.time(), time.monotonic()
        while time.monotonic() < staffed + WORKERLESS_SECONDS:
            try:
                return self.future.result(timeout=5)
            except KilledWorker:
                return Fit(started, time.time() - started, error="its Dask workers kept dying")
            except TimeoutError:
                staffed = time.monotonic() if self.client.nthreads() else staffed
        raise PromotionError(f"the Dask cluster at {self.address} has no workers")


def _start(runner: Any, trainer: Trainer | Remote, name: str, job: Job) -> PrefectFuture[Fit]:
    arguments = {"trainer": trainer, "name": name, "job": job}
    future: PrefectFuture[Fit] = runner.submit(train, arguments)
    return future


def _history_digests(sources: Sources) -> tuple[str | None, ...]:
    return sources.history.digest, sources.validation.digest if sources.validation else None
