"""Admission of calls: the token, the host, the size of a body, and the work under way."""

import asyncio
import hmac
import ipaddress
import json
from functools import lru_cache
from urllib.parse import urlsplit

from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import ErrorCode
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_BODY = 16 << 20
MAX_CALLS = 512
# Of bodies that are being answered, and as many again of those that are still arriving.
MAX_BYTES_IN_FLIGHT = 64 << 20
STALL_SECONDS = 10.0
# Probes carry no token, and must get through under load.
OPEN_PATHS = ("/ping", "/health", "/v2/health/live", "/v2/health/ready")
TOO_LARGE = f"a body may have up to {MAX_BODY >> 20} MiB"
OVERLOADED = "the gateway is overloaded; try again"
CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "ENDPOINT_NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


def refusal(status: int, message: str, cause: BaseException | None = None) -> JSONResponse:
    """Build an error response: `error`, and MLflow's fields, with the code of its own `cause`."""
    message, code = message.encode(errors="replace").decode(), CODES.get(status, "BAD_REQUEST")
    theirs = cause if isinstance(cause, MlflowException) else None
    error = theirs or MlflowException(message, ErrorCode.Value(code))
    fields = json.loads(error.serialize_as_json()) | {"message": message, "error": message}
    return JSONResponse(fields, status, HEADERS.get(status))


class RefusedError(Exception):
    """A call is not admitted. The arguments are those of `refusal`."""


class Uploads:
    """The bodies that are still arriving. When they take too much room, the longest silent ends."""

    def __init__(self) -> None:
        self._partial: dict[asyncio.Timeout, bytearray] = {}  # the longest silent first
        self._bytes = 0

    async def read(self, receive: Receive) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(STALL_SECONDS) as deadline:
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise RefusedError(400, "the caller hung up")
                    chunk: bytes = message.get("body", b"")
                    if len(body) + len(chunk) > MAX_BODY:
                        raise RefusedError(413, TOO_LARGE)
                    if body and deadline not in self._partial:
                        raise TimeoutError
                    if not message.get("more_body"):
                        return bytes(body) + chunk if body else chunk
                    self._hold(deadline, body, chunk)
        except TimeoutError:
            if body and deadline not in self._partial:
                raise RefusedError(503, OVERLOADED) from None
            raise RefusedError(408, f"the body stalled for {STALL_SECONDS:g} seconds") from None
        finally:
            self._release(deadline)

    def _hold(self, deadline: asyncio.Timeout, body: bytearray, chunk: bytes) -> None:
        now = asyncio.get_running_loop().time()
        self._release(deadline)
        body += chunk
        self._partial[deadline], self._bytes = body, self._bytes + len(body)
        deadline.reschedule(now + STALL_SECONDS)
        while self._bytes > MAX_BYTES_IN_FLIGHT:
            self._release(silent := next(iter(self._partial)))
            if not silent.expired():
                silent.reschedule(now)

    def _release(self, deadline: asyncio.Timeout) -> None:
        self._bytes -= len(self._partial.pop(deadline, b""))


class Admission:
    """ASGI middleware that refuses a call, before reading its body if the headers tell enough.

    A call is under way only once its body is whole, so a slow one keeps nobody out. The app finds
    the body in `scope["body"]`.
    """

    def __init__(self, app: ASGIApp, token: str | None, host: str) -> None:
        self._app, self._host = app, host.lower()
        self._expected = token.encode() if token else None
        self._uploads = Uploads()
        self._calls = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            self._check(scope)
            scope["body"] = body = await self._uploads.read(receive)
            self._require_room(len(body))
        except RefusedError as refused:
            return await refusal(*refused.args)(scope, receive, send)
        self._calls, self._bytes = self._calls + 1, self._bytes + len(body)
        try:
            return await self._app(scope, receive, send)
        finally:
            self._calls, self._bytes = self._calls - 1, self._bytes - len(body)

    def _check(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        if self._expected:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not (scheme.lower() == b"bearer" and hmac.compare_digest(token, self._expected)):
                raise RefusedError(
                    401, "send the header Authorization: Bearer and the gateway's token"
                )
        # A page on another site reaches loopback by pointing its own name there.
        elif not _is_local(
            host := headers.get(b"host", b"localhost"), self._host, (scope["server"] or [""])[0]
        ):
            name = host.decode(errors="replace")[:100]
            raise RefusedError(403, f'calls for the host "{name}" need PROMOTION_TOKEN')
        if (size := int(headers.get(b"content-length", 0))) > MAX_BODY:
            raise RefusedError(413, TOO_LARGE)
        self._require_room(size)

    def _require_room(self, size: int) -> None:
        if self._calls >= MAX_CALLS or self._bytes + size > MAX_BYTES_IN_FLIGHT:
            raise RefusedError(503, OVERLOADED)


@lru_cache(64)
def _is_local(header: bytes, *own_names: str) -> bool:
    try:
        name = urlsplit(f"//{header.decode()}").hostname or ""
        return name in ("localhost", *own_names) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
