"""This module wraps one `LLM` object: it submits requests, polls stats and detects failure."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from engines.protocol import EngineError, InvalidRequestError
from engines.trtllm.arguments import LlmArguments
from engines.trtllm.watchdog import Watchdog

T = TypeVar("T")
Record = Mapping[str, Any]
"""A record holds the stats of one iteration of the executor."""

POLL_SECONDS = 0.1
ABORT_SECONDS = 5.0
"""An abort is awaited for this long. The abort of a queued request may never be confirmed."""
ANSWER_SECONDS = 10.0
SHUTDOWN_SECONDS = 10.0
_WORKER = "mpi4py.futures.server"


@dataclass(frozen=True)
class Lora:
    """The executor knows an adapter by its id alone, and reads it from `folder` on first use."""

    id: int
    folder: Path


async def off_loop(call: Callable[[], T]) -> T:
    """Run `call` on a daemon thread, so that a hung call cannot keep the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="trtllm", daemon=True).start()
    return await asyncio.wrap_future(result)


class Executor:
    def __init__(
        self,
        arguments: LlmArguments,
        stall_timeout: float,
        on_failure: Callable[[EngineError], None],
    ) -> None:
        self._arguments = arguments
        self._api = arguments.runtime.api
        self._stall_timeout = stall_timeout
        self._on_failure = on_failure
        self._llm: Any = None
        self._strangers = set(_workers())
        self._workers: list[psutil.Process] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._watchdog = Watchdog()
        self._error: EngineError | None = None

    async def start(self) -> None:
        await off_loop(self._construct)
        self._tasks.append(asyncio.create_task(self._watch()))

    async def read_stats(self, timeout: float) -> list[Record]:
        return await off_loop(lambda: list(self._llm.get_stats(timeout=timeout)))

    def poll_stats(self, on_stats: Callable[[list[Record]], None]) -> None:
        self._tasks.append(asyncio.create_task(self._poll(on_stats)))

    async def stream(
        self,
        prompt: list[int],
        params: Mapping[str, Any],
        lora: Lora | None = None,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[Any, None]:
        """Yield one sequence's `RequestOutput` after each response. It is one object that grows.

        Closing the generator early aborts the sequence, and waits for the executor to release it.
        """
        output = self._submit(prompt, params, lora, cache_salt)
        watched = self._watchdog.watch(len(prompt))
        try:
            async for _ in output:
                self._watchdog.on_response(
                    watched, len(output.outputs[0].token_ids), output.finished
                )
                yield output
        except self._api.RequestError as error:
            output = None
            await self._check_survived(error)
            raise InvalidRequestError(f"{self._name} refused the request: {error}") from error
        except Exception as error:
            raise self._fail(f"failed: {error}") from error
        finally:
            self._watchdog.forget(watched)
            if output is not None and not output.finished and self._error is None:
                with suppress(Exception):  # The watchdog reports an executor that has died.
                    output.abort()
                aborting = asyncio.create_task(self._await_abort(output))
                try:
                    await asyncio.shield(aborting)
                finally:
                    # Even if it is cancelled now, the caller must hold its adapter until the end.
                    await aborting

    async def complete(
        self, prompt: list[int], params: Mapping[str, Any], lora: Lora | None = None
    ) -> list[int]:
        """Run one of the engine's own short requests, which the end token does not stop."""
        params = {"end_id": 0, "ignore_eos": True, "detokenize": False, "top_k": 1, **params}
        tokens: list[int] = []
        async with aclosing(self.stream(prompt, params, lora)) as outputs:
            async for output in outputs:
                tokens = list(output.outputs[0].token_ids)
        return tokens

    async def close(self) -> None:
        self._error = self._error or EngineError("The server is shutting down.")
        for task in self._tasks:
            task.cancel()
        if self._llm is not None:
            with suppress(Exception):  # Whatever a failed or hung shutdown leaves is killed below.
                await asyncio.wait_for(off_loop(self._llm.shutdown), SHUTDOWN_SECONDS)
        for worker in self._workers or set(_workers()) - self._strangers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    @property
    def _name(self) -> str:
        return self._arguments.runtime.name

    def _construct(self) -> None:
        llm_class = self._arguments.runtime.llm_class(
            prebuilt=self._arguments.model.build is not None
        )
        self._llm = llm_class(**self._arguments.kwargs)
        self._workers = list(set(_workers()) - self._strangers)
        if self._error is not None:  # The executor was closed while the model was loading.
            self._llm.shutdown()

    def _submit(
        self, prompt: list[int], params: Mapping[str, Any], lora: Lora | None, salt: str | None
    ) -> Any:
        if self._error is not None:
            raise self._error
        try:
            if "guided_decoding" in params:
                grammar = self._api.GuidedDecodingParams(**params["guided_decoding"])
                params = {**params, "guided_decoding": grammar}
            adapter = None
            if lora is not None:
                adapter = self._api.LoRARequest(str(lora.id), lora.id, str(lora.folder))
            return self._llm.generate_async(
                prompt,
                self._api.SamplingParams(**params),
                lora_request=adapter,
                streaming=True,
                cache_salt=salt,
            )
        except (ValueError, self._api.RequestError) as error:
            raise InvalidRequestError(f"{self._name} refused the request: {error}") from error
        except Exception as error:
            raise self._fail(f"failed: {error}") from error

    async def _await_abort(self, output: Any) -> None:
        with suppress(Exception):
            await asyncio.wait_for(output.aresult(), ABORT_SECONDS)
            self._watchdog.on_progress()

    async def _check_survived(self, error: Exception) -> None:
        """Send a small request to learn whether the executor is still alive.

        A failed forward pass, which ends the executor, raises the same error as one bad request.
        """
        patience = min(ANSWER_SECONDS, self._stall_timeout)
        canary = {"end_id": 0, "max_tokens": 1, "detokenize": False}
        try:
            output = self._submit([0], canary, None, None)
            await asyncio.wait_for(output.aresult(), patience)
        except Exception:
            # The canary may merely be queued, so recent progress counts as a sign of life. Progress
            # early in the wait does not, because stats arrive late.
            if self._error is not None or self._watchdog.since_progress > patience / 2:
                raise self._fail(f"failed: {error}") from error

    async def _poll(self, on_stats: Callable[[list[Record]], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                records = await self.read_stats(timeout=0.001)
            except Exception as error:
                self._fail(f"failed: {error}")
                return
            self._watchdog.on_prefill(sum(map(_prefilled_in, records)))
            on_stats(records)

    async def _watch(self) -> None:
        while self._error is None:
            await asyncio.sleep(POLL_SECONDS)
            if not all(map(_is_alive, self._workers)):
                self._fail("lost a worker process. Its own log, above, may say why.")
            elif self._watchdog.stalled_for > self._stall_timeout:
                self._fail(f"made no progress for {self._stall_timeout:g} s (--stall-timeout).")

    def _fail(self, what: str) -> EngineError:
        if self._error is None:
            self._error = EngineError(f"{self._name} {what}")
            self._on_failure(self._error)
        return self._error


def sequences_in(record: Record) -> int:
    return int((record.get("inflightBatchingStats") or {}).get("numScheduledRequests", 0))


def _prefilled_in(record: Record) -> int:
    return int((record.get("inflightBatchingStats") or {}).get("numCtxTokens", 0))


def _workers() -> list[psutil.Process]:
    """Return the MPI workers below this process. Release 1.2 does not notice if one is killed."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if _WORKER in child.cmdline():
                found.append(child)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except OSError:  # Without a free descriptor nothing can be seen, so the next look decides.
        return True
