"""The server is an ASGI app that answers at once, and gains its routes when `start` returns.

Modules that import transformers or torch are imported in a thread during `start`, so that health
checks are answered meanwhile.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from app.api import errors
from app.api.cors import allow_origins
from app.api.middleware import RequestMiddleware
from app.api.openapi import DocumentedApp
from app.api.routes import all_routers, health, pages
from app.api.routes.metrics import answer_routers_first
from app.generation.chat.template_flag import read_template_flag
from app.observability.metrics import Metrics
from app.sandbox.client import Sandbox
from app.sandbox.messages import Setup
from app.serving.adapter_flags import check_adapter_flags, fetch_named_adapters
from app.serving.admission import Admission
from app.serving.keyring import Keyring
from app.serving.lifecycle import Lifecycle
from app.serving.request_defaults import read_request_defaults
from app.settings import Settings
from engines.checkpoint import Checkpoint, open_checkpoint, resolve_tokenizer
from engines.protocol import (
    ChecksConfig,
    Engine,
    EngineConfig,
    Event,
    Listener,
    Progress,
    StartupError,
)

if TYPE_CHECKING:
    from app.generation.tokenizer import Tokenizer
    from app.serving.registry import Registry
    from app.serving.service import Service

EngineFactory = Callable[[EngineConfig, Listener], Engine]

log = logging.getLogger("loraplex")


class Server:
    """A server joins the HTTP routes, the adapter registry and one engine. It opens no port."""

    def __init__(self, settings: Settings, make_engine: EngineFactory) -> None:
        """`make_engine` is called in a thread, so it may import what it needs.

        A Hub model's weights arrive after that call, and before the engine's `start`.
        """
        self.settings = settings
        self.lifecycle = Lifecycle()
        self._make_engine = make_engine
        self._metrics = Metrics(settings.base_names[0])
        self._keyring = Keyring(settings, self._metrics)
        self._registry: Registry | None = None
        self._cleanup = AsyncExitStack()
        self._middleware = RequestMiddleware(
            self._startup_app(), settings, self.lifecycle, self._metrics, self._keyring
        )
        self._app = allow_origins(self._middleware, settings.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def start(self) -> "Service":
        """Load the model and return when ready, or raise a `LoraplexError`.

        The caller must call `close` in either case.
        """
        settings = self.settings
        self._cleanup.push_async_callback(self._keyring.close)
        await self._keyring.start()
        await check_adapter_flags(settings)
        if settings.loads_from_anywhere:
            log.warning(
                "With --allow-runtime-lora-updating and no --adapters, anyone %s can load any "
                "folder of this machine or any Hub id. --adapters DIR keeps loads within DIR.",
                "with an API key" if settings.api_keys else "who can reach the port",
            )
        checkpoint, tokenizer, config = await asyncio.to_thread(_open_model, settings)
        defaults = await asyncio.to_thread(read_request_defaults, settings, checkpoint.folder)
        engine = await asyncio.to_thread(self._make_engine, config, self._on_event)
        self._cleanup.push_async_callback(engine.close)
        sandbox = _start_sandbox(tokenizer)
        self._cleanup.push_async_callback(sandbox.close)
        if checkpoint.pending:
            if isinstance(engine, ChecksConfig):
                await engine.check_config()
            log.info("Downloading the weights")
            await asyncio.to_thread(checkpoint.fetch_weights)
        # The routes are imported while the engine loads its weights.
        app, _ = await asyncio.gather(asyncio.to_thread(self._full_app), engine.start())
        if settings.tenants and (reason := engine.info.unsupported.get("cache_salt")):
            raise StartupError(f"--tenants needs an engine that keeps prefixes apart: {reason}")

        from app.serving.registry import Registry
        from app.serving.service import Service
        from app.serving.uploads import Uploads

        self._registry = registry = Registry(settings, engine, tokenizer)
        self._cleanup.push_async_callback(registry.close)
        await registry.start()
        uploads = None
        if settings.upload_dir:
            uploads = Uploads(settings, registry, tokenizer, sandbox)
            self._cleanup.callback(uploads.close)
        admission = Admission(settings, self._metrics, self.lifecycle, engine.info.max_num_seqs)
        app.state.service = service = Service(
            settings,
            engine,
            tokenizer,
            registry,
            admission,
            self._metrics,
            self.lifecycle,
            version(),
            sandbox,
            defaults,
            self._keyring,
            uploads,
        )
        self._middleware.app = answer_routers_first(app, service)
        self.lifecycle.enter("ready")
        return service

    async def close(self) -> None:
        """Fail the running requests and free the engine."""
        self.lifecycle.enter("stopping")
        self.lifecycle.closed = True
        await self._cleanup.aclose()

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Progress):
            log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.message)
        self._metrics.on_event(event)
        if self._registry:
            self._registry.on_event(event)

    def _bare_app(self, **options: Any) -> FastAPI:
        app = DocumentedApp(title="loraplex", version=version(), redoc_url=None, **options)
        app.state.lifecycle = self.lifecycle
        errors.install(app)
        return app

    def _startup_app(self) -> FastAPI:
        """Return the app that serves during start-up: health checks, pages, and 503 otherwise."""

        async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self.lifecycle.refusal()
            assert refusal, "the full app takes over before the server is ready"
            raise refusal

        app = self._bare_app(openapi_url=None)
        app.include_router(health.router)
        app.include_router(pages.router)
        app.mount("/", refuse)
        return app

    def _full_app(self) -> FastAPI:
        app = self._bare_app()
        for router in all_routers():
            app.include_router(router)
        return app


def engine_config(
    settings: Settings, folder: Path, tokenizer: "Tokenizer", tokenizer_folder: Path | None = None
) -> EngineConfig:
    """Build the engine's config. Each setting is copied to the field of the same name."""
    loads_over_http = bool(settings.admin_key) or settings.allow_runtime_lora_updating
    shared = set(EngineConfig.__struct_fields__) - {"model", "tokenizer"}
    return EngineConfig(
        model=str(folder),
        tokenizer=str(tokenizer_folder) if tokenizer_folder else None,
        eos_token_ids=tokenizer.eos_token_ids,
        unknown_token_ids=tokenizer.unknown_token_ids,
        options=settings.engine_options,
        expects_adapters=bool(
            settings.adapters or settings.adapter or settings.upload_dir or loads_over_http
        ),
        **settings.model_dump(include=shared),
    )


def version() -> str:
    """Return the installed package's version, or "unknown"."""
    try:
        return metadata.version("loraplex")
    # The code runs from a checkout that is not installed.
    except metadata.PackageNotFoundError:
        return "unknown"


def _start_sandbox(tokenizer: "Tokenizer") -> Sandbox:
    """Return the sandbox at once. Its processes start while the engine loads."""
    from app.generation.chat.templates import model_templates

    return Sandbox(Setup(tokenizer.added_tokens, list(model_templates(tokenizer).values())))


def _open_model(settings: Settings) -> tuple[Checkpoint, "Tokenizer", EngineConfig]:
    """Check the remaining flags, and get all of the model but its weights. This call blocks."""
    from app.generation.chat.flags import check_chat_flags

    check_chat_flags(settings)
    trust = settings.trust_remote_code
    template = read_template_flag(settings.chat_template) if settings.chat_template else None
    tokenizer_folder = None
    if settings.tokenizer and settings.tokenizer != settings.model:
        tokenizer_folder = resolve_tokenizer(settings.tokenizer, trust_remote_code=trust)
    log.info("Opening the model %s (a Hub model is downloaded on first use)", settings.model)
    checkpoint = open_checkpoint(
        settings.model, trust_remote_code=trust, revision=settings.revision
    )
    fetch_named_adapters(settings)
    log.info("Loading the tokenizer")
    from app.generation.tokenizer import Tokenizer

    tokenizer = Tokenizer(
        checkpoint.folder,
        trust,
        tokenizer_folder=tokenizer_folder,
        overrides=settings.hf_overrides,
        chat_template=template,
    )
    config = engine_config(settings, checkpoint.folder, tokenizer, tokenizer_folder)
    return checkpoint, tokenizer, config
