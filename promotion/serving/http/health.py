"""What the gateway says of itself, in /health and /metrics."""

import logging
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel

from promotion.models.scorers import Unloadable
from promotion.serving.dispatch import CrashError, UnscoredError
from promotion.serving.router import Router

log = logging.getLogger(__name__)

# A broken model may raise what a wrong input does. This many in a row put its health in doubt.
MANY_REFUSALS = 5


class Stage(BaseModel):
    """A stage that is running, with each version's share, and why any is pulled."""

    round: str
    stage: str
    shares: dict[str, float]
    pulled: dict[str, str]


class Health(BaseModel):
    """The gateway's state. `problems` says what a `degraded` one cannot do."""

    status: str
    production: str
    experiments: list[Stage]
    backlog: int
    logged_share: float = 1.0
    problems: list[str]


class Vitals(Collector):
    """A router's health and metrics, with a count of the calls that production did not answer."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._failures: Counter[tuple[str, str]] = Counter()  # by version and cause
        self._problem: str | None = None  # production's, until it answers a call
        self._refusals = 0

    def note_failure(self, error: UnscoredError) -> None:
        crashed = isinstance(error, CrashError)
        self._failures[error.version, "model" if crashed else "input"] += 1
        self._refusals += not error.ours
        if crashed or self._refusals >= MANY_REFUSALS:
            # The error's own text may quote a feature, and /health needs no token.
            problem = f"version {error.version} fails with {type(error.__cause__).__name__}"
            if problem != self._problem:
                log.error("In production, %s.", problem, exc_info=error.__cause__)
            self._problem = problem

    def note_answer(self) -> None:
        self._problem, self._refusals = None, 0

    def health(self) -> Health:
        router, stages = self._router, []
        routes, recorder = router.follower.routes, router.dispatcher.recorder
        found = [self._problem, router.follower.problem, router.problem, recorder.problem]
        for experiment in routes.experiments:
            found.append(router.dispatcher.assigner.problem if experiment.exposes else None)
            for model, scorer in enumerate(experiment.scorers):
                if isinstance(scorer, Unloadable) and model not in experiment.routing.pulled:
                    found.append(scorer.problem)
            routing, chances = experiment.routing, experiment.chances(router.clock()).tolist()
            shares = dict(zip(routing.versions, chances, strict=True))
            out = routing.pulled | experiment.alarms
            pulled = {routing.versions[model]: why for model, why in out.items()}
            stages.append(
                Stage(round=routing.round, stage=routing.stage, shares=shares, pulled=pulled)
            )
        problems = list(dict.fromkeys(filter(None, found)))
        return Health(
            status="degraded" if problems else "ok",
            production=routes.version,
            experiments=stages,
            backlog=recorder.backlog,
            logged_share=round(recorder.share, 3),
            problems=problems,
        )

    def collect(self) -> Iterator[Metric]:
        health, dispatcher = self.health(), self._router.dispatcher
        served = CounterMetricFamily("promotion_rows_served", "Rows answered.", labels=["version"])
        for version, rows in tuple(dispatcher.served.items()):
            served.add_metric([version], rows)
        shares = GaugeMetricFamily(
            "promotion_share", "Serving probability.", labels=["stage", "version"]
        )
        for stage in health.experiments:
            for version, share in stage.shares.items():
                shares.add_metric([stage.stage, version], share)
        errors = CounterMetricFamily(
            "promotion_prediction_errors",
            "Calls that production did not answer.",
            labels=["version", "cause"],
        )
        for labels, calls in self._failures.items():
            errors.add_metric(labels, calls)
        yield from (served, shares, errors)
        for name, meaning in (
            ("logged", "written to the event store"),
            ("dropped", "served but not logged"),
            ("skipped", "that cannot take part in an experiment"),
            ("unkept", "whose features found no room to be stored"),
        ):
            count = dispatcher.recorder.counts[name]
            yield CounterMetricFamily(f"promotion_requests_{name}", f"Requests {meaning}.", count)
        pulled = sum(len(stage.pulled) for stage in health.experiments)
        for name, meaning, value in (
            ("arms_pulled", "Arms taken out of service.", pulled),
            ("shadow_backlog", "Requests not yet logged.", health.backlog),
            ("logged_share", "The share of recent requests that is logged.", health.logged_share),
            ("degraded", "1 while /health lists a problem.", bool(health.problems)),
            ("production_version", "The version served.", int(health.production)),
        ):
            yield GaugeMetricFamily(f"promotion_{name}", meaning, value)
