"""This module implements `Engine` on TensorRT-LLM's async executor, for releases 1.2 and 1.3.

It imports torch, so import it only once the engine has been chosen.
"""

import asyncio
import shutil
import tempfile
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

from adapters.errors import AdapterError, LoraplexError
from adapters.identity import AdapterInfo, AdapterRef
from engines.mailbox import Mailbox
from engines.protocol import (
    EngineConfig,
    EngineError,
    EngineInfo,
    Generation,
    InvalidRequestError,
    Limit,
    Listener,
    Load,
    Progress,
    Request,
    Resident,
    StartupError,
)
from engines.trtllm import probes
from engines.trtllm.arguments import LlmArguments, check_model, make_arguments
from engines.trtllm.executor import Executor, Lora, Record, off_loop, reason_of
from engines.trtllm.parts import EngineParts
from engines.trtllm.pausing import Brief
from engines.trtllm.places import Places
from engines.trtllm.releases import import_runtime
from engines.trtllm.request import ActiveRequest
from engines.trtllm.sampling import Translator
from engines.trtllm.stats import Meter, kv_tokens
from engines.trtllm.store import AdapterStore

T = TypeVar("T")


class TrtllmEngine:
    info: EngineInfo
    _parts: EngineParts

    def __init__(self, config: EngineConfig, listener: Listener) -> None:
        self._config = config
        self._listener = listener
        self._executor: Executor | None = None
        self._store: AdapterStore | None = None
        self._folder: Path | None = None
        self._requests: set[ActiveRequest] = set()
        self._error: EngineError | None = None
        self._ended = asyncio.Event()
        self._failed = asyncio.Event()

    @property
    def load(self) -> Load:
        requests = [active for active in self._requests if not active.ended]
        running = sum(active.running for active in requests)
        return Load(
            running=running,
            waiting=len(requests) - running,
            kv_usage=self._parts.meter.kv_usage if requests else 0.0,
            device_bytes=self._store.device.lru.used if self._store else 0,
            host_bytes=self._store.host.used if self._store else 0,
        )

    @property
    def residents(self) -> Mapping[str, Resident]:
        return self._store.residents if self._store else {}

    async def check_config(self) -> None:
        await self._starting(off_loop(lambda: check_model(self._config, import_runtime())))

    async def start(self) -> None:
        await self._starting(self._start())

    def generate(self, request: Request) -> Generation:
        if self._error is not None:
            mailbox = Mailbox(lambda _: None, lambda: None)
            mailbox.fail(self._error)
            return mailbox
        active = ActiveRequest(request, self._parts)
        self._requests.add(active)
        active.task.add_done_callback(lambda _: self._requests.remove(active))
        return active.mailbox

    async def load_adapter(self, adapter: AdapterRef, *, pinned: bool = False) -> AdapterInfo:
        return await self._unless_ended(self._load_adapter(adapter, pinned=pinned))

    def unload_adapter(self, adapter: AdapterRef) -> None:
        if self._store is not None:
            self._store.unload(adapter.version)

    async def failed(self) -> EngineError:
        await self._failed.wait()
        assert self._error is not None
        return self._error

    async def close(self) -> None:
        self._end(EngineError("The server is shutting down."))
        tasks = [active.task for active in self._requests]
        if executor := self._executor:
            self._executor = None
            await executor.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._folder is not None:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _starting(self, work: Coroutine[Any, Any, None]) -> None:
        """Await a stage of start-up. If it fails, close the engine and raise `StartupError`."""
        try:
            await self._unless_ended(work)
        except BaseException as error:
            await self.close()
            if isinstance(error, StartupError) or not isinstance(error, Exception):
                raise
            prefix = "" if isinstance(error, LoraplexError) else "TensorRT-LLM could not start: "
            raise StartupError(prefix + reason_of(error)) from error

    async def _start(self) -> None:
        config, listener = self._config, self._listener
        listener(Progress("Importing TensorRT-LLM"))
        runtime = await off_loop(import_runtime)
        self._folder = folder = Path(tempfile.mkdtemp(prefix="loraplex-adapters-"))
        arguments = await off_loop(lambda: make_arguments(config, runtime, folder))
        listener(Progress(f"Loading the model into {runtime.name}"))
        self._executor = executor = Executor(arguments, config.stall_timeout, self._on_failure)
        await executor.start()

        listener(Progress("Checking that seeds and adapters take effect"))
        translator = Translator(config, arguments, seeded=await probes.honours_seeds(executor))
        if arguments.capacity is None:
            listener(Progress(f"Serving the base model only. {arguments.no_adapters}"))
        else:
            capacity = await probes.without_skipped(executor, arguments.capacity, self._folder)
            if skipped := ", ".join(sorted(capacity.left_out)):
                listener(Progress(f"{runtime.name} skips {skipped}: such adapters are refused"))
            self._store = AdapterStore(
                capacity,
                self._folder,
                listener,
                first_id=probes.IDS_USED + 1,
                read_timeout=config.adapter_read_timeout,
            )

        # Reading the stats here also keeps the steps of the start-up checks out of the metrics.
        self.info = _info(
            config, arguments, translator, kv_tokens(await executor.read_stats(timeout=2))
        )
        meter = Meter(
            arguments.max_num_seqs, arguments.max_num_tokens, overlap=_overlaps(arguments)
        )
        places = Places(arguments.max_num_seqs, self.info.kv_cache_tokens)
        self._parts = EngineParts(
            arguments, executor, translator, meter, places, self._store, listener
        )
        executor.poll_stats(self._on_stats)

    async def _load_adapter(self, adapter: AdapterRef, *, pinned: bool) -> AdapterInfo:
        """Load an adapter by sending a request for it, since the executor has no other way."""
        store = self._parts.store_for(adapter)
        source = store.tier_of(adapter)
        async with store.copies.use(adapter) as use, store.lease(use.copy, Brief()) as lora:
            store.count_arrival(source)
            if source != "device":
                await self._ask_one_token(adapter, lora)
            store.keep(adapter.version, pinned=pinned)
            return use.copy.info

    async def _ask_one_token(self, adapter: AdapterRef, lora: Lora) -> None:
        parts, work = self._parts, Brief()
        claim = parts.places.claim(("", adapter.name, work), work, parts.arguments.kv_block)
        try:
            await claim.granted.wait()
            with parts.meter.in_flight(1):
                await parts.executor.complete([0], {"max_tokens": 1}, lora)
        except InvalidRequestError as error:
            raise AdapterError(str(error)) from error
        finally:
            parts.places.release(claim)

    async def _unless_ended(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, but raise if the engine ends first, since a dead executor never answers."""
        task, ended = asyncio.create_task(work), asyncio.create_task(self._ended.wait())
        try:
            await asyncio.wait((task, ended), return_when=asyncio.FIRST_COMPLETED)
            if self._error is not None and not task.done():
                raise self._error
            return task.result()
        finally:
            task.cancel()
            ended.cancel()

    def _on_stats(self, records: list[Record]) -> None:
        held_by: list[Limit] = sorted(self._parts.places.take_limits())
        if self._store and self._store.waiting:
            held_by.append("adapter_memory")
        if self._store and self._store.copies.reading:
            held_by.append("adapter_loading")
        for step in self._parts.meter.steps(records, tuple(held_by)):
            self._listener(step)

    def _on_failure(self, error: EngineError) -> None:
        self._end(error)
        self._failed.set()

    def _end(self, error: EngineError) -> None:
        self._error = self._error or error
        self._ended.set()
        for active in self._requests:
            active.fail(self._error)


def _overlaps(arguments: LlmArguments) -> bool:
    """Return whether upstream runs its overlap scheduler, which a pipeline does without."""
    kwargs = arguments.kwargs
    disabled = kwargs.get("disable_overlap_scheduler") or kwargs["pipeline_parallel_size"] > 1
    return arguments.model.build is None and not disabled


def _info(
    config: EngineConfig, arguments: LlmArguments, translator: Translator, kv: int | None
) -> EngineInfo:
    if kv is not None and config.max_model_len and kv < config.max_model_len:
        raise StartupError(
            f"The KV cache holds {kv:,} tokens, fewer than --max-model-len. Lower that, or raise "
            "--kv-cache-memory or --gpu-memory-utilization."
        )
    kv_bytes = None
    if kv is not None and arguments.kv_token_bytes is not None:
        kv_bytes = kv * arguments.kv_token_bytes
    return EngineInfo(
        name=arguments.runtime.name,
        device=arguments.device,
        dtype=arguments.dtype,
        vocab_size=arguments.model.vocab_size,
        max_model_len=min(arguments.max_model_len, kv or arguments.max_model_len),
        max_num_seqs=arguments.max_num_seqs,
        max_num_batched_tokens=arguments.max_num_tokens,
        max_loras=config.max_loras,
        max_lora_rank=arguments.capacity.max_rank if arguments.capacity else 0,
        weight_bytes=arguments.model.weight_bytes or None,
        kv_cache_bytes=kv_bytes,
        kv_cache_tokens=kv,
        adapter_bytes=arguments.capacity.device_bytes if arguments.capacity else None,
        adapter_host_bytes=arguments.capacity.host_bytes if arguments.capacity else None,
        unsupported=translator.unsupported,
        opted_in=frozenset({"allowed_token_ids", "priority", "mix"}),
        quantization=arguments.model.quantization,
        kv_cache_dtype="fp8" if arguments.fp8_kv_cache else "auto",
        not_deterministic_because="TensorRT-LLM's rounding depends on what shares the batch",
    )
