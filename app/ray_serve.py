"""This module runs replicas on Ray, routed by adapter. It needs the extra `loraplex[ray]`.

    serve run app.ray_serve:build model=MODEL adapters=DIR replicas=2

Ray routes by a header that OpenAI's clients do not send, so a small ingress reads `model` from the
body and passes the request on. Each replica is the whole server, called as an ASGI app. Ray holds
no request back, so each one waits, or is refused, in a replica's own queue.
"""

import asyncio
import logging
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from pydantic import BaseModel, Field, ValidationError
from ray import serve
from ray.serve.config import RequestRouterConfig
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Scope

from adapters.errors import LoraplexError
from app.api import limits
from app.api.errors import error_response
from app.cluster import roster
from app.cluster.addresses import LIST_PATH, Address, scrape_targets, split_path
from app.cluster.relay import Relay, as_response
from app.cluster.router import AdapterRouter
from app.errors import ApiError
from app.observability.logs import configure_logs
from app.runtime.engine_choice import make_engine
from app.server import Server
from app.serving.names import without_base
from app.settings import Settings
from engines.protocol import Engine, EngineError

ROUTING_KEYS = 4096
"""Clients' names are hashed to this many keys, so that Ray's state and logs hold none of them."""
KEYS_PER_REPLICA = 512
"""This is kept because it was released. A replica now serves any number of keys."""
_UNLIMITED = 1_000_000
"""Ray queues requests beyond a deployment's `max_ongoing_requests`, which cannot be turned off."""
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")
_RAYS_OWN = {"host", "port", "keep_alive", "drain_delay"}

log = logging.getLogger("loraplex")


class Placement(BaseModel, frozen=True):
    """These arguments configure Ray. All others are flags of `loraplex serve`."""

    replicas: int = Field(1, gt=0)
    cpus: float = Field(2, ge=0)
    gpus: float | None = Field(None, ge=0)
    max_ongoing_requests: int = Field(128, gt=0)
    """Once a replica has this many open requests, its adapters' requests go to the others."""


class _MixedAdapter(msgspec.Struct):
    name: str


class _Names(msgspec.Struct):
    model: str | None = None
    lora: str | list[_MixedAdapter] | None = None


def routing_key(body: bytes, base_name: str, aliases: Sequence[str] = ()) -> str:
    """Return the key by which a request is routed to the replica that has its adapter.

    The key is empty if the body names no adapter, and the choice is then by load. `aliases` are
    the base model's other names.
    """
    try:
        names = msgspec.json.decode(body, type=_Names)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        # The replica will tell the client what is wrong with the body.
        return ""
    base_names = [base_name, *aliases]
    lora = names.lora
    if isinstance(lora, list):
        lora = ",".join(part.name for part in lora)
    if not lora and (names.model or base_name) in base_names:
        return ""
    name = lora or without_base(names.model or "", base_names)
    return str(zlib.crc32(name.encode()) % ROUTING_KEYS)


class Ingress:
    """The ingress passes each request to a replica, which it picks by the request's adapter."""

    def __init__(
        self,
        replicas: Any,
        base_name: str,
        aliases: Sequence[str] = (),
        settings: Settings | None = None,
    ) -> None:
        """With `settings`, it answers as a starting server does while no replica is running."""
        # This call makes Ray build the router, which fills the roster.
        self._replicas = replicas.options(stream=True)
        self._base_name = base_name
        self._aliases = aliases
        self._standby = None
        if settings:
            self._standby = Server(settings, partial(make_engine, settings.engine))

    async def __call__(self, request: Request) -> Response:
        address = split_path(request.scope["path"], request.scope.get("root_path", ""))
        if not address.route:
            # The pages' addresses are relative, so they need the slash after a prefix.
            return RedirectResponse(f"./{quote(address.root.rpartition('/')[2])}/")
        scope = {name: request.scope[name] for name in _SCOPE_KEYS}
        scope |= {"root_path": address.root, "replica": address.replica}
        if address == Address(address.root, LIST_PATH) and request.method == "GET":
            return await self._list_replicas(scope, request.url.netloc)
        body = await _read_body(request)
        return await self._forward(scope, body, self._key(address, body))

    def _key(self, address: Address, body: bytes) -> str:
        names = roster.names or []
        if address.replica:
            # Any replica can say that a name is unknown.
            return address.replica if address.replica in names else ""
        if address.route == "/dashboard/data" and names:
            # The page joins its answers into one timeline, so they must come from one replica.
            return names[0]
        return routing_key(body, self._base_name, self._aliases)

    async def _forward(self, scope: Scope, body: bytes, key: str) -> Response:
        if self._standby and not roster.names:
            # Ray would hold the request, even a health check, until a replica has loaded its model.
            return await as_response(Relay().call(self._standby, scope, body))
        # When a client leaves, Ray cancels this call, and with it the replica's.
        parts = self._replicas.options(multiplexed_model_id=key).remote(scope, body)
        return await as_response(parts)

    async def _list_replicas(self, scope: Scope, host: str) -> Response:
        """List the replicas to those who may read /metrics. Only a replica knows who they are."""
        prefix = scope["root_path"]
        trial = await self._forward({**scope, "path": f"{prefix}/metrics"}, b"", "")
        if trial.status_code != 200:
            return trial
        return JSONResponse(scrape_targets(host, prefix, roster.names or []))


async def _read_body(request: Request) -> bytes:
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > limits.BODY_BYTES:
            # This much is enough for the replica to answer 413.
            break
    return bytes(received)


class Replica:
    """A replica is one whole server, with its own engine, inside a Ray actor."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Ray awaits an actor's `__init__`, so it can be a coroutine.
        configure_logs(settings.log_format, settings.log_level)
        self._server = Server(settings, partial(make_engine, settings.engine))
        self._name = serve.get_replica_context().replica_id.unique_id
        # With its name, a tenant could aim at one replica, and see when others keep it busy.
        marks = [] if settings.tenants else [(b"x-loraplex-replica", self._name.encode())]
        self._relay = Relay(marks)
        try:
            service = await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        self._failure = asyncio.create_task(self._await_failure(service.engine))

    async def _await_failure(self, engine: Engine) -> EngineError:
        error = await engine.failed()
        # Ray acts only after three failed checks, and /health must not answer 200 until then.
        self._server.lifecycle.enter("failed")
        log.error("%s", " ".join(str(error).split()))
        return error

    async def __call__(self, scope: Scope, body: bytes) -> AsyncIterator[Message | bytes]:
        """Yield the message that starts the response, then the parts of its body."""
        app: ASGIApp = self._server
        if scope.get("replica") not in (None, self._name):
            message = f"No replica of that name is running. GET {LIST_PATH} lists those that are."
            app = error_response(ApiError(message, status=404, code="replica_not_found"))
        async with aclosing(self._relay.call(app, scope, body)) as parts:
            async for part in parts:
                yield part

    async def check_health(self) -> None:
        """Raise if the engine has failed, so that Ray replaces this replica."""
        if self._failure.done():
            raise self._failure.result()

    async def __del__(self) -> None:
        await self._server.close()


def build(arguments: Mapping[str, Any]) -> Any:
    """Return the application for `serve run` and for Serve's config files."""
    flags = {name.replace("-", "_"): value for name, value in arguments.items()}
    try:
        placement = Placement(**{n: flags.pop(n) for n in Placement.model_fields if n in flags})
    except ValidationError as error:
        fault = error.errors()[0]
        raise LoraplexError(f"{fault['loc'][0]}: {fault['msg']}.") from None
    if taken := sorted(_RAYS_OWN & set(flags)):
        raise LoraplexError(f"Ray's proxy decides {taken[0]}; see `serve start --help`.")
    settings = Settings.from_flags(**flags)
    if settings.ssl_certfile or settings.ssl_keyfile:
        raise LoraplexError("Ray's proxy decides TLS; leave out ssl-certfile and ssl-keyfile.")
    if settings.upload_dir:
        raise LoraplexError(
            "Ray's ingress holds each body in memory, so upload-dir cannot work here. "
            "Upload to a `loraplex serve --upload-dir DIR`, and give the replicas adapters=DIR."
        )
    gpus = placement.gpus
    if gpus is None:
        devices = settings.tensor_parallel_size * settings.pipeline_parallel_size
        gpus = 0 if settings.device == "cpu" else devices
    # An adapter spills to another replica before its own would refuse it.
    adapters_queue = settings.max_queue_per_adapter or (settings.max_queue + 1) // 2
    spill_at = min(placement.max_ongoing_requests, adapters_queue, settings.max_queue)
    replicas = serve.deployment(
        Replica,
        num_replicas=placement.replicas,
        max_ongoing_requests=_UNLIMITED,
        request_router_config=RequestRouterConfig(
            request_router_class=AdapterRouter, request_router_kwargs={"spill_at": spill_at}
        ),
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": gpus},
        graceful_shutdown_timeout_s=settings.drain_timeout,
        health_check_period_s=0.5,
    )
    ingress = serve.deployment(
        Ingress,
        # Every chunk passes through the ingress, so it grows with the replicas.
        num_replicas=placement.replicas,
        max_ongoing_requests=_UNLIMITED,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    base_name, *aliases = settings.base_names
    return ingress.bind(replicas.bind(settings), base_name, aliases, settings)
