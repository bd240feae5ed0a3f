"""This middleware gives each request an id, checks its key and the server's state, and logs it.

This is plain ASGI and hands `receive` on untouched, so routes see a client's disconnect.
"""

import logging
import re
import time
import uuid
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.auth import authenticate
from app.api.errors import CLIENT_CLOSED, error_response
from app.api.replay import prevent_replay
from app.api.routes.health import LIVE_PATHS, READY_PATHS
from app.api.routes.metrics import METRICS_PATH, ROUTER_METRICS_PATH
from app.api.routes.pages import PAGE_PATHS
from app.errors import ApiError
from app.observability.metrics import Metrics, is_servers_fault
from app.serving.admission import Ticket
from app.serving.keyring import Keyring
from app.serving.lifecycle import Lifecycle
from app.serving.tenant import OPERATOR
from app.settings import Settings

KEYLESS_PATHS = frozenset({*READY_PATHS, *LIVE_PATHS, *PAGE_PATHS})
"""The pages hold no data. They ask for the key, and send it with their own requests."""
PROBE_PATHS = KEYLESS_PATHS | {METRICS_PATH, ROUTER_METRICS_PATH, "/dashboard/data"}
"""These paths are polled constantly, so they are logged only at the debug level.

A drain does not wait for them, and they are answered until the process exits.
"""

_REQUEST_ID = re.compile(r"[ -~]{1,200}")

log = logging.getLogger("loraplex.request")


class RequestMiddleware:
    """This wraps `app`, which the server replaces with the full app when start-up ends."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        lifecycle: Lifecycle,
        metrics: Metrics,
        keyring: Keyring,
    ) -> None:
        self.app = app
        self._settings = settings
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._keyring = keyring
        self._keyless_paths = KEYLESS_PATHS
        if settings.public_metrics:
            self._keyless_paths |= {METRICS_PATH, ROUTER_METRICS_PATH}
        if settings.public_router_metrics:
            self._keyless_paths |= {ROUTER_METRICS_PATH}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, lifecycle = Headers(scope=scope), self._lifecycle
        request_id = headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        state = scope.setdefault("state", {})
        state.update(request_id=request_id, arrived=time.perf_counter(), direct_send=send)
        status, error_message = CLIENT_CLOSED, ""

        async def send_marked(message: Message) -> None:
            nonlocal status, error_message
            if message["type"] == "http.response.start":
                status = message["status"]
                marks = [(b"x-request-id", request_id.encode())]
                if lifecycle.state not in ("starting", "ready"):
                    # A client that keeps its connection would stay with this draining replica.
                    marks.append((b"connection", b"close"))
                message["headers"] = [*message.get("headers", ()), *marks]
                prevent_replay(message, headers, state.get("error_code"), lifecycle)
            elif is_servers_fault(status):
                error_message = _error_message(message.get("body", b""))
            await send(message)

        # Under a prefix, such as Ray's, the routes are matched against the rest of the path.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        refusal = None if path in self._keyless_paths else self._identify(headers, state)
        if refusal is None and path not in PROBE_PATHS:
            refusal = lifecycle.refusal()
        app = error_response(refusal) if refusal else self.app
        try:
            if refusal or path in PROBE_PATHS:
                await app(scope, receive, send_marked)
            else:
                with lifecycle.serving():
                    await app(scope, receive, send_marked)
        finally:
            # The HTTP server's `send` refers to the scope, so this would be a reference cycle.
            del state["direct_send"]
            self._record({**scope, "path": path}, status, error_message)

    def _identify(self, headers: Headers, state: dict[str, Any]) -> ApiError | None:
        """Put the request's owner where `tenant_of` finds it, or return the refusal."""
        owner = authenticate(headers, self._settings, self._keyring)
        if isinstance(owner, ApiError):
            # Before the file of tenants has been read, the key may well be good.
            return owner if self._keyring.loaded else self._lifecycle.refusal() or owner
        state["tenant"] = owner
        return None

    def _record(self, scope: Scope, status: int, error_message: str) -> None:
        ticket: Ticket | None = scope["state"].get("ticket")
        # The request's place in the queue is given back, however the route ended.
        if ticket:
            ticket.finish("error" if status >= 500 else "cancelled")
        if scope["path"] == ROUTER_METRICS_PATH and status == 200:
            # Twenty lines a second would bury even a debug log.
            return
        probe = scope["path"] in PROBE_PATHS
        if not probe:
            self._metrics.count_response(status, error_message)
        level = logging.DEBUG if probe else logging.INFO
        if self._settings.log_requests and log.isEnabledFor(level):
            log.log(level, "request", extra={"fields": _log_fields(scope, status, ticket)})


def _error_message(body: bytes) -> str:
    """Return the message in an error's body. The dashboard shows it, since it has the remedy."""
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.MsgspecError, LookupError, TypeError):
        return ""


def _log_fields(scope: Scope, status: int, ticket: Ticket | None) -> dict[str, Any]:
    """Return a log line's fields. The body, the query and the key are left out as secrets."""
    state = scope["state"]
    fields = {
        "request_id": state["request_id"],
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": status,
        "ms": _milliseconds(time.perf_counter() - state["arrived"]),
        "code": state.get("error_code"),
        "model": state.get("unusable_model"),
    }
    tenant = state.get("tenant", OPERATOR)
    if tenant is not OPERATOR:
        fields["tenant"] = tenant.name
    if ticket:
        fields |= {
            "model": ticket.model,
            "outcome": ticket.outcome,
            "prompt_tokens": ticket.prompt_tokens,
            "completion_tokens": ticket.completion_tokens,
            "first_token_ms": _milliseconds(ticket.first_token_seconds),
        }
        if summary := ticket.summary:
            mean = summary.mean_requests
            fields |= {
                "mean_requests": None if mean is None else round(mean, 2),
                "adapter_source": summary.adapter_source,
                "adapter_digest": summary.adapter_digest,
            }
            if tenant is not OPERATOR:
                fields["cached_tokens"] = summary.cached_tokens
    return {key: value for key, value in fields.items() if value is not None}


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
