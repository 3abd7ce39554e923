"""The Prefect flows: the search, the online test, the whole round, and the monitor.

Each takes a config's path, and has the machine move that config's round as far as it can.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from prefect import Flow

from promotion.config import load_config
from promotion.lifecycle.phases import Phase
from promotion.rounds.machine import Machine
from promotion.rounds.status import Result

from .environment import library_defaults
from .notification import notify
from .runner import PrefectRunner, safely, show_verdict


class _Flow(Flow[Any, Result]):
    """A flow whose libraries have our settings from before Prefect calls its server."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with library_defaults():
            return super().__call__(*arguments, **options)


def _flow(name: str) -> Callable[[Callable[..., Result]], _Flow]:
    return partial(_Flow, name=f"promotion-{name}", persist_result=False)


@_flow("search")
def search_flow(config: str) -> Result:
    """Train trials under Constraint Active Search, and stage K diverse ones."""
    return _run(config, partial(Machine.promote, phases=[Phase.SEARCHING]), "round", "search")


@_flow("online")
def online_flow(config: str) -> Result:
    """Test the staged candidates, and promote the one that is proven."""
    return _run(config, partial(Machine.promote, phases=[Phase.STAGED]), "round", "online")


@_flow("round")
def round_flow(config: str, again: bool = False, challengers: list[str] | None = None) -> Result:
    """Search, stage, test and promote. `challengers` enter beside those of the config."""
    return _run(config, partial(Machine.promote, again=again), "round", more=challengers or [])


@_flow("monitor")
def monitor_flow(config: str) -> Result:
    """Advance a live round, watch production, and act on approvals. This never starts a search."""
    return _run(config, Machine.monitor)


def _run(
    path: str, action: Callable[[Machine], Result], *inside: str, more: Sequence[str] = ()
) -> Result:
    """Drive the machine. The work named in `inside` needs no subflow, since this flow is it."""
    with library_defaults(), safely():
        config = load_config(path).with_challengers(more)
        with PrefectRunner(config, inside=inside) as runner:
            result = action(Machine(config, runner=runner))
        show_verdict(config, result)
        notify(config)
    return result
