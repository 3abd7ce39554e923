"""Several processes behind one port. Whichever is asked for metrics or health speaks for all."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from pydantic import BaseModel

from promotion.serving.http.health import Health

SECONDS = 3.0
# Of other gauges, every worker has the same value, or the worst one counts.
GAUGES: dict[str, Callable[[list[float]], float]] = {
    "promotion_shadow_backlog": sum,
    "promotion_logged_share": fmean,
}


class Report(BaseModel):
    """What one worker knows. One that has ended has no `health`."""

    metrics: str
    health: Health | None


@dataclass(frozen=True)
class Siblings:
    """The workers of one gateway, each with a socket in a private folder."""

    folder: Path

    @asynccontextmanager
    async def answering(self, own: Callable[[], Report]) -> AsyncIterator[None]:
        """Give this worker's report to any sibling that connects."""

        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(own().model_dump_json().encode())
            writer.close()

        async with await asyncio.start_unix_server(answer, self.folder / f"{os.getpid()}.socket"):
            yield

    async def reports(self) -> list[Report]:
        """Everyone's, this worker's too. Raises TimeoutError if one is too busy to answer."""
        async with asyncio.timeout(SECONDS):
            found = await asyncio.gather(*map(_ask, self.folder.glob("*.socket")))
        return [report for report in found if report]


async def _ask(socket: Path) -> Report | None:
    """A worker that has ended keeps its last counts, so that no total ever falls."""
    last = socket.with_suffix(".last")
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
        report = Report.model_validate_json(await reader.read())
        writer.close()
    except OSError, ValueError:
        return Report(metrics=last.read_text(), health=None) if last.exists() else None
    (draft := last.with_suffix(f".{os.getpid()}")).write_text(report.metrics)
    draft.replace(last)
    return report


def joint_health(own: Health, reports: Iterable[Report]) -> Health:
    each = [report.health for report in reports if report.health] or [own]
    problems = list(dict.fromkeys(problem for health in each for problem in health.problems))
    joint = {"problems": problems, "backlog": sum(health.backlog for health in each)}
    joint["logged_share"] = fmean(health.logged_share for health in each)
    return own.model_copy(update=joint | {"status": "degraded" if problems else "ok"})


def joint_metrics(reports: Iterable[Report]) -> bytes:
    return generate_latest(_Joint(list(reports)))


@dataclass(frozen=True)
class _Joint(Collector):
    reports: list[Report]

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        values = defaultdict(list)
        for report in self.reports:
            for family in text_string_to_metric_families(report.metrics):
                if family.type != "gauge" or report.health:
                    families.setdefault(
                        family.name, Metric(family.name, family.documentation, family.type)
                    )
                    for sample in family.samples:
                        values[family.name, sample.name, tuple(sample.labels.items())].append(
                            sample.value
                        )
        for (name, sample_name, labels), each in values.items():
            join = GAUGES.get(name, max) if families[name].type == "gauge" else sum
            families[name].add_sample(sample_name, dict(labels), join(each))
        return families.values()
