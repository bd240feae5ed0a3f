"""With `--engine auto`, the native engine serves whatever TensorRT-LLM turns out not to.

This module imports torch, so import it only once TensorRT-LLM has been found.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from msgspec import structs

from adapters.identity import AdapterInfo, AdapterRef
from engines.native.client import NativeEngine
from engines.protocol import (
    ChecksConfig,
    Engine,
    EngineConfig,
    EngineError,
    EngineInfo,
    Generation,
    Listener,
    Load,
    Request,
    Resident,
    StartupError,
)
from engines.trtllm.engine import TrtllmEngine

_RANK_OPTION = "lora_config.max_lora_rank"
"""vLLM's `--max-lora-rank` becomes this option. The native engine takes any rank without it."""

log = logging.getLogger("loraplex")


class _CheckingEngine(Engine, ChecksConfig, Protocol):
    pass


def needs_trtllm(config: EngineConfig) -> bool:
    """Return whether a flag asks for something that only TensorRT-LLM has."""
    gpus = config.tensor_parallel_size * config.pipeline_parallel_size
    return gpus > 1 or bool(config.options.keys() - {_RANK_OPTION})


class FallbackEngine:
    """This is TensorRT-LLM's engine until that fails to start, and from then on the native one."""

    def __init__(self, config: EngineConfig, listener: Listener) -> None:
        self._config = config
        self._listener = listener
        self._engine: _CheckingEngine = TrtllmEngine(config, listener)
        self._reason: str | None = None
        """Once the native engine has taken over, this says why."""
        self._closed = False

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    @property
    def load(self) -> Load:
        return self._engine.load

    @property
    def residents(self) -> Mapping[str, Resident]:
        return self._engine.residents

    async def check_config(self) -> None:
        await self._on_either_engine(self._check_config)

    async def start(self) -> None:
        await self._on_either_engine(self._start)

    def generate(self, request: Request) -> Generation:
        return self._engine.generate(request)

    async def load_adapter(self, adapter: AdapterRef, *, pinned: bool = False) -> AdapterInfo:
        return await self._engine.load_adapter(adapter, pinned=pinned)

    def unload_adapter(self, adapter: AdapterRef) -> None:
        self._engine.unload_adapter(adapter)

    async def failed(self) -> EngineError:
        return await self._engine.failed()

    async def close(self) -> None:
        self._closed = True
        await self._engine.close()

    async def _check_config(self) -> None:
        await self._engine.check_config()

    async def _start(self) -> None:
        await self._engine.start()
        if self._config.expects_adapters and self.info.max_lora_rank == 0:
            raise StartupError(f"{self.info.name} serves no adapters on this model.")

    async def _on_either_engine(self, stage: Callable[[], Awaitable[None]]) -> None:
        """Run a stage of start-up. If TensorRT-LLM fails at it, run it on the native engine."""
        if self._reason is None:
            try:
                return await stage()
            except StartupError as error:
                await self._fall_back(error)
        try:
            await stage()
        except StartupError as error:
            raise StartupError(
                f"Neither engine can serve. TensorRT-LLM: {self._reason} The native engine: {error}"
            ) from error

    async def _fall_back(self, error: StartupError) -> None:
        await self._engine.close()
        if self._closed:
            raise error
        self._reason = str(error)
        log.warning("Starting the native engine instead of TensorRT-LLM. %s", error)
        self._engine = NativeEngine(structs.replace(self._config, options={}), self._listener)
