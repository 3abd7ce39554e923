"""A round's work as Prefect flow runs. Prefect is imported, and started, only if there is work."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from promotion.config import Config
from promotion.errors import explained
from promotion.report.markdown import summary
from promotion.rounds.machine import Machine
from promotion.rounds.runner import Progress, Runner, Workers
from promotion.rounds.status import Result

from .gp import GpProcess
from .notification import notify
from .temporary_server import prefect_server

if TYPE_CHECKING:
    from promotion.rounds.workshop import Workshop

# Slow to import, so they load while Prefect's server starts.
NEEDED_LATER = ("prefect.flow_engine", "promotion.report.charts", "promotion.rounds.assessing")


class _Local(partial[Result]):
    """Work that stays in this process, although Prefect copies its flow to each Dask worker."""

    def __reduce__(self) -> Any:
        return type(None), ()


class PrefectRunner(Runner, ExitStack):
    """Runs each piece of work as a flow, but for those that the caller is `inside` already."""

    def __init__(
        self, config: Config, progress: Progress | None = None, inside: Collection[str] = ()
    ) -> None:
        Runner.__init__(self, progress)
        ExitStack.__init__(self)
        self._config, self._inside = config, inside

    def prepare(self, fits_kernel: bool) -> None:
        self._gp = self.enter_context(GpProcess())
        if fits_kernel and "online" not in self._inside:
            self._gp.start()
        if "round" not in self._inside:
            self._await_prefect = self.enter_context(prefect_server())

    def run(self, name: str, work: Callable[[], Result]) -> Result:
        if name in self._inside:
            return work()
        from prefect import flow

        def whole() -> Result:
            with safely():
                result = work()
            if name == "round":
                show_verdict(self._config, result)
            return result

        @flow(name=f"promotion-{name}", persist_result=False)
        def run(config: str) -> Result:
            return local()

        local = _Local(whole)
        if name == "round":
            self.progress("Starting Prefect", 0, 1)
            for module in NEEDED_LATER:
                import_module(module)
            self._await_prefect()
            self.progress("Starting Prefect", 1, 1)
        return run(str(self._config.path))

    @contextmanager
    def workers(self, shop: Workshop) -> Iterator[Workers]:
        from .trials import trial_runner

        with trial_runner(shop) as (submit, count), self._gp:
            yield Workers(submit, count, self._gp.fit)


def promote(config: Config, again: bool = False, progress: Progress | None = None) -> Result:
    """One run of the round flow, as the command line starts it."""
    with PrefectRunner(config, progress) as runner:
        result = Machine(config, runner=runner).promote(again)
        notify(config)
    return result


@contextmanager
def safely() -> Iterator[None]:
    """Prefect logs a flow's error, so take out any URI's password first."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        raise explained(error) from None


def show_verdict(config: Config, result: Result) -> None:
    """Attach the result to the present flow run."""
    from prefect.artifacts import create_markdown_artifact

    create_markdown_artifact(
        summary(result.outcome, result.reason, result.candidates, result.notes, result.alerts),
        key="promotion-" + re.sub(r"[^a-z0-9]", "-", config.name.lower()),
        description=f"The verdict on round {result.round}",
    )
