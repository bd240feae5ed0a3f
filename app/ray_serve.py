"""This module runs replicas on Ray, routed by adapter. It needs the extra `loraplex[ray]`.

    serve run app.ray_serve:build model=MODEL adapters=DIR replicas=2

Ray routes by a header that OpenAI's clients do not send, so a small ingress reads `model` from the
body and passes the request on. Each replica is the whole server, called as an ASGI app.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from pydantic import BaseModel, Field, ValidationError
from ray import serve
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from adapters.errors import LoraplexError
from app.api import limits
from app.observability.logs import configure_logs
from app.runtime.engine_choice import make_engine
from app.server import Server
from app.serving.names import without_base
from app.settings import Settings

ROUTING_KEYS = 4096
"""Ray keeps state and metric series for each key, so clients' names are hashed to this many."""
KEYS_PER_REPLICA = 512
_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")
_RAYS_OWN = {"host", "port", "keep_alive", "drain_delay"}


class Placement(BaseModel, frozen=True):
    """These arguments configure Ray. All others are flags of `loraplex serve`."""

    replicas: int = Field(1, gt=0)
    cpus: float = Field(2, ge=0)
    gpus: float | None = Field(None, ge=0)
    max_ongoing_requests: int = Field(128, gt=0)
    """Once a replica has this many requests, Ray sends its adapters' requests to the others."""


class _Names(msgspec.Struct):
    model: str | None = None
    lora: str | None = None


def routing_key(body: bytes, base_name: str, aliases: Sequence[str] = ()) -> str:
    """Return the key by which Ray routes a request to a replica that has its adapter.

    The key is empty if the body names no adapter, and Ray then chooses by load. `aliases` are
    the base model's other names.
    """
    try:
        names = msgspec.json.decode(body, type=_Names)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        # The replica will tell the client what is wrong with the body.
        return ""
    base_names = [base_name, *aliases]
    if not names.lora and (names.model or base_name) in base_names:
        return ""
    name = names.lora or without_base(names.model or "", base_names)
    return str(zlib.crc32(name.encode()) % ROUTING_KEYS)


class Ingress:
    """The ingress passes each request to a replica, which it picks by the request's adapter."""

    def __init__(self, replicas: Any, base_name: str, aliases: Sequence[str] = ()) -> None:
        self._replicas = replicas
        self._base_name = base_name
        self._aliases = aliases

    async def __call__(self, request: Request) -> Response:
        received = bytearray()
        async for chunk in request.stream():
            received += chunk
            if len(received) > limits.BODY_BYTES:
                # This much is enough for the replica to answer 413.
                break
        body = bytes(received)
        key = routing_key(body, self._base_name, self._aliases)
        scope = {name: request.scope[name] for name in _SCOPE_KEYS}
        parts = self._replicas.options(stream=True, multiplexed_model_id=key).remote(scope, body)
        # When a client leaves, Ray cancels this call, and with it the replica's.
        start = await anext(parts)
        response = StreamingResponse(parts, start["status"])
        response.raw_headers = start["headers"]
        return response


class Replica:
    """A replica is one whole server, with its own engine, inside a Ray actor."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Ray awaits an actor's `__init__`, so it can be a coroutine.
        configure_logs(settings.log_format, settings.log_level)
        self._server = Server(settings, partial(make_engine, settings.engine))
        self._name = serve.get_replica_context().replica_id.unique_id.encode()
        try:
            service = await self._server.start()
        except BaseException:
            await self._server.close()
            raise
        self._failure = asyncio.create_task(service.engine.failed())

    @serve.multiplexed(max_num_models_per_replica=KEYS_PER_REPLICA)  # type: ignore[untyped-decorator]
    async def _claim(self, key: str) -> str:
        """Make Ray route this key to this replica. The engine's own cache holds the weights."""
        return key

    async def __call__(self, scope: Scope, body: bytes) -> AsyncIterator[Message | bytes]:
        """Yield the message that starts the response, then the parts of its body."""
        if key := serve.get_multiplexed_model_id():
            await self._claim(key)
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        call = asyncio.create_task(self._server(scope, inbox.get, outbox.put))
        call.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while message := await outbox.get():
                if message["type"] == "http.response.start":
                    # Ray's proxy sends the request's id back itself.
                    headers = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                    yield {**message, "headers": [*headers, (b"x-loraplex-replica", self._name)]}
                elif part := message.get("body"):
                    yield part
            await call
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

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
    replicas = serve.deployment(
        Replica,
        num_replicas=placement.replicas,
        max_ongoing_requests=placement.max_ongoing_requests,
        ray_actor_options={"num_cpus": placement.cpus, "num_gpus": gpus},
        graceful_shutdown_timeout_s=settings.drain_timeout,
        health_check_period_s=2,
    )
    ingress = serve.deployment(
        Ingress,
        # Every chunk passes through the ingress, so it grows with the replicas.
        num_replicas=placement.replicas,
        max_ongoing_requests=settings.max_queue,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    base_name, *aliases = settings.base_names
    return ingress.bind(replicas.bind(settings), base_name, aliases)
