"""This module wraps one `LLM` object: it submits requests, polls stats and detects failure."""

import asyncio
import hashlib
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import psutil

from engines.protocol import EngineError, InvalidRequestError
from engines.trtllm.arguments import LlmArguments
from engines.trtllm.relay import Output, Relay, Submission
from engines.trtllm.watchdog import Watchdog
from engines.trtllm.watchdog_thread import WatchdogThread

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


def reason_of(error: BaseException) -> str:
    """Return an error's message on one line, with that of its cause.

    When a worker fails, upstream raises a fixed message and chains the worker's exception to it.
    """
    reason = " ".join(str(error).split()) or repr(error)
    cause = "" if error.__cause__ is None else reason_of(error.__cause__)
    return reason if cause in reason else f"{reason.rstrip('.')}: {cause}"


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
        self._relay = Relay()
        self._watchdog = Watchdog()
        self._watchdog_thread = WatchdogThread(self._find_failure, self._fail, self._kill_workers)
        self._error: EngineError | None = None

    async def start(self) -> None:
        await off_loop(self._construct)
        self._watchdog_thread.start()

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
    ) -> AsyncGenerator[Output, None]:
        """Yield one sequence's output after each response. It is one object that grows.

        Closing the generator early aborts the sequence, and waits for the executor to release it.
        """
        submission = self._submit(prompt, params, lora, cache_salt)
        output, watched = submission.output, self._watchdog.watch(len(prompt))
        try:
            while not output.finished:
                await submission.read()
                self._watchdog.on_response(watched, len(output.token_ids), output.finished)
                yield output
        except InvalidRequestError:
            raise
        except self._api.RequestError as error:
            await self._check_survived(error)
            raise InvalidRequestError(f"{self._name} refused the request: {error}") from error
        except Exception as error:
            raise self._fail_with(error) from error
        finally:
            self._watchdog.forget(watched)
            if output.finished or self._error is not None:
                self._relay.forget(submission)
            else:
                self._relay.abort(submission)
                aborting = asyncio.create_task(self._await_abort(submission))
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
                tokens = output.token_ids
        return tokens

    async def close(self) -> None:
        self._error = self._error or EngineError("The server is shutting down.")
        self._watchdog_thread.stop()
        for task in self._tasks:
            task.cancel()
        # With a dead worker the shutdown would hang. It is begun even so, or else the `LLM` would
        # run it when it is collected, which could be on the event loop.
        patience = SHUTDOWN_SECONDS if all(map(_is_alive, self._workers)) else 0
        closing = asyncio.create_task(off_loop(lambda: self._relay.close(self._shut_down)))
        await asyncio.wait([closing], timeout=patience)
        closing.cancel()
        self._kill_workers()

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

    def _shut_down(self) -> None:
        if self._llm is not None:
            with suppress(Exception):  # Whatever a failed or hung shutdown leaves is killed.
                self._llm.shutdown()

    def _kill_workers(self) -> None:
        for worker in self._workers or set(_workers()) - self._strangers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()

    def _submit(
        self, prompt: list[int], params: Mapping[str, Any], lora: Lora | None, salt: str | None
    ) -> Submission:
        if self._error is not None:
            raise self._error
        return self._relay.submit(partial(self._generate, prompt, params, lora, salt))

    def _generate(
        self, prompt: list[int], params: Mapping[str, Any], lora: Lora | None, salt: str | None
    ) -> Any:
        """Hand a request to upstream. This call can block for ever."""
        if salt is not None:  # Release 1.3 refuses a salt of more than 256 bytes.
            salt = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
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

    async def _await_abort(self, submission: Submission) -> None:
        with suppress(Exception):
            await asyncio.wait_for(submission.read_all(), ABORT_SECONDS)
            self._watchdog.on_progress()
        self._relay.forget(submission)

    async def _check_survived(self, error: Exception) -> None:
        """Send a small request to learn whether the executor is still alive.

        A failed forward pass, which ends the executor, raises the same error as one bad request.
        """
        patience = min(ANSWER_SECONDS, self._stall_timeout)
        canary = self._submit([0], {"end_id": 0, "max_tokens": 1, "detokenize": False}, None, None)
        try:
            await asyncio.wait_for(canary.read_all(), patience)
        except Exception:
            # The canary may merely be queued, so recent progress counts as a sign of life. Progress
            # early in the wait does not, because stats arrive late.
            if self._error is not None or self._watchdog.since_progress > patience / 2:
                raise self._fail_with(error) from error
        finally:
            self._relay.forget(canary)

    async def _poll(self, on_stats: Callable[[list[Record]], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                records = await self.read_stats(timeout=0.001)
            except Exception as error:
                self._fail_with(error)
                return
            self._watchdog.on_prefill(sum(map(_prefilled_in, records)))
            on_stats(records)

    def _find_failure(self) -> str | None:
        """Say why the executor is dead, if it is. This runs on the watchdog's thread."""
        if self._error is not None:
            return str(self._error)
        if not all(map(_is_alive, self._workers)):
            return f"{self._name} lost a worker process. Its own log, above, may say why."
        if self._watchdog.stalled_for > self._stall_timeout:
            return f"{self._name} made no progress for {self._stall_timeout:g} s (--stall-timeout)."
        return None

    def _fail_with(self, error: Exception) -> EngineError:
        return self._fail(f"{self._name} failed: {reason_of(error)}")

    def _fail(self, message: str) -> EngineError:
        if self._error is None:
            self._error = EngineError(message)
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
