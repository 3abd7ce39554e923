"""The router behind HTTP, as a drop-in for `mlflow models serve` or an Open Inference server."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import lru_cache, partial
from importlib import metadata as packages
from typing import Any

import mlflow
from fastapi import FastAPI, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from promotion.errors import EventStoreError, InputError, TooLargeError
from promotion.serving.dispatch import CrashError, Served, UnscoredError
from promotion.serving.http.admission import OVERLOADED, Admission, refusal
from promotion.serving.http.batching import Batcher
from promotion.serving.http.bodies import JSON, MAX_ROWS, PARQUET, PARSERS, Body, parse_json, render
from promotion.serving.http.health import Health, Vitals
from promotion.serving.http.inference import JSON_LENGTH, metadata, parse_inference
from promotion.serving.http.openapi import (
    FEEDBACK,
    INFERENCE,
    INVOCATION,
    NO_SUCH_MODEL,
    REFUSALS,
    Accepted,
    Predictions,
)
from promotion.serving.http.workers import Report, Siblings, joint_health, joint_metrics
from promotion.serving.router import Router

# A body of text up to this size takes less time to parse than to hand to a thread.
QUICK_BYTES = 128 << 10
RELEASE = packages.version("promotion")
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
STATUSES: dict[type[Exception], int] = {
    TooLargeError: 413,
    CrashError: 500,
    InputError: 400,
    EventStoreError: 503,
}


def create_app(
    router: Router, token: str | None, host: str = "localhost", siblings: Siblings | None = None
) -> ASGIApp:
    """Build the ASGI app. Without a `token`, it answers only calls to loopback or to `host`."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with siblings.answering(gateway.report) if siblings else nullcontext():
            yield
        router.close()

    # The documentation pages load their scripts from another host; /openapi.json is enough.
    app = FastAPI(title="promotion", lifespan=lifespan, docs_url=None, redoc_url=None)
    for kind in STATUSES:
        app.add_exception_handler(kind, lambda _, error: _refusal_of(error))
    app.exception_handler(HTTPException)(_no_such_call)
    gateway = Gateway(router, siblings)
    for path, handler, answer, body in (
        ("/invocations", gateway.answer, Predictions, INVOCATION),
        ("/feedback", gateway.feedback, Accepted, FEEDBACK),
    ):
        app.post(path, response_model=answer, responses=REFUSALS, openapi_extra=body)(handler)
    app.get("/v2")(gateway.server)
    app.get("/v2/health/live")(gateway.live)
    app.get("/v2/health/ready")(gateway.live)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        app.get(model, responses=NO_SUCH_MODEL)(gateway.model)
        app.get(f"{model}/ready", responses=NO_SUCH_MODEL)(gateway.ready)
        app.post(f"{model}/infer", responses=REFUSALS | NO_SUCH_MODEL, openapi_extra=INFERENCE)(
            gateway.infer
        )
    app.get("/ping", response_class=Response)(gateway.ping)
    app.get("/health")(gateway.health)
    app.get("/version", response_class=Response)(gateway.version)
    app.get("/metrics", response_class=Response)(gateway.metrics)

    async def shortcut(scope: Scope, receive: Receive, send: Send) -> None:
        # FastAPI's layers cost a third of a single-row call, and this handler needs none of them.
        if scope.get("path") == "/invocations" and scope.get("method") == "POST":
            await (await gateway.answer(Request(scope, receive)))(scope, receive, send)
        else:
            await app(scope, receive, send)

    return Admission(shortcut, token, host)


class Gateway:
    """The handlers of the gateway's paths. Their docstrings appear in /openapi.json."""

    def __init__(self, router: Router, siblings: Siblings | None) -> None:
        self._router, self._siblings = router, siblings
        self._batcher, self._vitals = Batcher(router, alone=siblings is None), Vitals(router)
        self._registry = registry = CollectorRegistry()
        registry.register(self._vitals)
        self._accepted = Counter(
            "promotion_feedback", "Feedback records stored.", registry=registry
        )
        self._unusable = Counter(
            "promotion_feedback_unusable", "Of those, how many cannot count.", registry=registry
        )
        self._latency = Histogram(
            "promotion_invocation_seconds", "Time to answer.", registry=registry, buckets=BUCKETS
        )

    async def answer(self, request: Request) -> Response:
        """Predict. Each row is a request, or in ranking, all rows are one."""
        started, kind = time.perf_counter(), _content_type(request)
        if (parse := PARSERS.get(kind)) is None:
            return refusal(415, f"send Content-Type: {' or '.join(PARSERS)}")
        body = request.scope["body"]
        quick = len(body) <= QUICK_BYTES and kind != PARQUET
        try:
            call = parse(body) if quick else await run_in_threadpool(parse, body)
            body = render(await self._serve(call))
        except InputError as error:
            return _refusal_of(error)
        self._latency.observe(time.perf_counter() - started)
        return Response(body, media_type=JSON)

    async def infer(self, request: Request, name: str, version: str | None = None) -> Response:
        """Predict by the Open Inference protocol, with an input for each column."""
        started, body = time.perf_counter(), request.scope["body"]
        self._require_model(name, version)
        # Its clients often name no content type. A page on another site can do so too.
        if "origin" in request.headers and _content_type(request) != JSON:
            return refusal(415, f"send Content-Type: {JSON}")
        parse = partial(
            parse_inference, body, request.headers.get(JSON_LENGTH), self._router.config
        )
        inference = parse() if len(body) <= QUICK_BYTES else await run_in_threadpool(parse)
        body = inference.render(await self._serve(inference.call), name)
        self._latency.observe(time.perf_counter() - started)
        return Response(body, media_type=JSON)

    async def server(self) -> dict[str, Any]:
        return {"name": "promotion", "version": RELEASE, "extensions": ["binary_tensor_data"]}

    async def live(self) -> dict[str, bool]:
        return {"live": True, "ready": True}

    async def model(self, name: str, version: str | None = None) -> dict[str, Any]:
        self._require_model(name, version)
        routes = self._router.follower.routes
        return metadata(name, routes.version, routes.production)

    async def ready(self, name: str, version: str | None = None) -> dict[str, Any]:
        self._require_model(name, version)
        return {"name": name, "ready": True}

    async def feedback(self, request: Request) -> Response | Accepted:
        """Store labels or rewards. They are on disk when this answers."""
        # A page on another site cannot send this content type without the browser asking first.
        if _content_type(request) != JSON:
            return refusal(415, f"send Content-Type: {JSON}")
        records = await run_in_threadpool(parse_json, request.scope["body"])
        if not isinstance(records, list):
            raise InputError('the body must be a list, as in [{"request_id": "…", "label": 1}]')
        if len(records) > MAX_ROWS:
            raise TooLargeError(f"a call may have up to {MAX_ROWS:,} records")
        stored = await run_in_threadpool(self._router.feedback, records)
        self._accepted.inc(stored)
        self._unusable.inc(stored - stored.usable)
        return Accepted(
            accepted=stored, usable=stored.usable, late=stored.late, unmatched=stored.unmatched
        )

    async def ping(self) -> Response:
        return Response("\n", media_type=JSON)

    async def health(self) -> Health:
        own = self._vitals.health()
        with suppress(TimeoutError):
            return joint_health(own, await self._siblings.reports()) if self._siblings else own
        return own

    async def version(self) -> Response:
        """Give MLflow's version, as `mlflow models serve` does."""
        return Response(mlflow.__version__, media_type=JSON)

    async def metrics(self) -> Response:
        if not self._siblings:
            return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
        try:
            text = joint_metrics(await self._siblings.reports())
        except TimeoutError:  # totals without one worker's share would seem to have fallen
            return refusal(503, OVERLOADED)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def report(self) -> Report:
        return Report(
            metrics=generate_latest(self._registry).decode(), health=self._vitals.health()
        )

    async def _serve(self, call: Body) -> Served:
        try:
            served = await self._batcher.serve(call)
        except UnscoredError as error:
            self._vitals.note_failure(error)
            raise
        if served.request_ids:
            self._vitals.note_answer()
        return served

    def _require_model(self, name: str, version: str | None) -> None:
        own, serving = self._router.config.name, self._router.follower.routes.version
        if name != own or version not in (None, serving):
            raise HTTPException(404, f'this gateway serves "{own}", now at version {serving}')


def _refusal_of(error: Exception) -> Response:
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return refusal(status, str(error), error.__cause__)


def _no_such_call(request: Request, error: HTTPException) -> Response:
    response = refusal(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
    response.headers.update(error.headers or {})
    return response


def _content_type(request: Request) -> str:
    return _media_type(dict(request.scope["headers"]).get(b"content-type", b""))


@lru_cache(64)
def _media_type(header: bytes) -> str:
    return header.decode("latin-1").partition(";")[0].strip().lower()
