"""The front end's side of the native engine. It starts the process and reads its frames."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Mapping

from adapters.identity import AdapterInfo, AdapterRef
from engines.mailbox import Mailbox
from engines.native.process import messages
from engines.native.process.handle import WorkerProcess
from engines.native.process.messages import Frame
from engines.protocol import (
    EngineConfig,
    EngineError,
    EngineInfo,
    Generation,
    Listener,
    Load,
    Request,
    Resident,
    StartupError,
    StepStats,
)


class NativeEngine:
    info: EngineInfo

    def __init__(
        self, config: EngineConfig, listener: Listener, *, worker: WorkerProcess | None = None
    ) -> None:
        """`worker` is a process that the caller has started ahead of time, to be used here."""
        self.load = Load()
        self._config = config
        self._listener = listener
        self._ids = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        self._loads: dict[int, asyncio.Future[AdapterInfo]] = {}
        self._residents: dict[str, Resident] = {}
        self._worker = worker
        self._writer: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._progressed = False
        self._error: EngineError | None = None
        self._failed = asyncio.Event()

    @property
    def residents(self) -> Mapping[str, Resident]:
        return self._residents

    async def check_config(self) -> None:
        """Ask the engine's process, which needs only config.json to refuse a model."""
        _refuse_foreign_flags(self._config)
        async with self._starting():
            self._worker = self._worker or WorkerProcess()
            streams = await asyncio.open_unix_connection(sock=self._worker.channel)
            self._reader, self._writer = streams
            self._send(messages.CheckConfig(self._config))
            while not (await self._receive()).config_checked:
                pass

    async def start(self) -> None:
        if self._writer is None:
            await self.check_config()
        async with self._starting():
            self._send(messages.Start())
            while not (ready := (await self._receive()).ready):
                pass
        self.info = ready
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]

    def generate(self, request: Request) -> Generation:
        key = next(self._ids)

        def cancel() -> None:
            self._mailboxes.pop(key, None)
            self._send(messages.Cancel(key))

        mailbox = Mailbox(lambda choice: self._send(messages.Stop(key, choice)), cancel)
        if self._error:
            mailbox.fail(EngineError(str(self._error)))
        else:
            self._send(messages.Submit(key, request))
            self._mailboxes[key] = mailbox
        return mailbox

    async def load_adapter(self, adapter: AdapterRef, *, pinned: bool = False) -> AdapterInfo:
        if self._error:
            raise EngineError(str(self._error))
        key = next(self._ids)
        self._loads[key] = asyncio.get_running_loop().create_future()
        self._send(messages.LoadAdapter(key, adapter, pinned))
        return await asyncio.shield(self._loads[key])

    def unload_adapter(self, adapter: AdapterRef) -> None:
        self._send(messages.UnloadAdapter(adapter.version))

    async def failed(self) -> EngineError:
        await self._failed.wait()
        assert self._error
        return self._error

    async def close(self) -> None:
        self._end(EngineError("The server is shutting down. Send the request again."))
        if self._worker:
            await asyncio.to_thread(self._worker.wait)

    @contextlib.asynccontextmanager
    async def _starting(self) -> AsyncIterator[None]:
        """End the process if a stage of its start fails or is cancelled."""
        try:
            yield
        except BaseException as error:
            await self.close()
            if isinstance(error, EngineError):
                raise StartupError(str(error)) from None
            raise

    def _send(self, message: messages.Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(messages.encode(message))

    async def _receive(self) -> Frame:
        try:
            size = int.from_bytes(await self._reader.readexactly(messages.HEADER_BYTES))
            frame = messages.decode_frame(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise EngineError(
                "The engine's process ended unexpectedly. If the log gives no reason, the system "
                "may have killed it for lack of memory."
            ) from None
        if frame.fatal:
            raise EngineError(frame.fatal)
        for event in frame.events:
            self._listener(event)
        return frame

    async def _read(self) -> None:
        try:
            while True:
                self._deliver(await self._receive())
        except Exception as error:
            known = isinstance(error, EngineError)
            self._fail(str(error) if known else f"Handling the engine's output failed: {error!r}")

    def _deliver(self, frame: Frame) -> None:
        self._progressed |= self._shows_progress(frame)
        self.load = frame.load or self.load
        for version, resident in frame.residents.items():
            if resident:
                self._residents[version] = resident
            else:
                self._residents.pop(version, None)
        for key, delta in frame.deltas:
            if mailbox := self._mailboxes.get(key):
                mailbox.post(delta)
        for key, summary in frame.finished:
            if mailbox := self._mailboxes.pop(key, None):
                mailbox.finish(summary)
        for key, info in frame.loaded:
            self._loads.pop(key).set_result(info)
        for key, refusal in frame.refused:
            if mailbox := self._mailboxes.pop(key, None):
                mailbox.fail(refusal.error())
            elif load := self._loads.pop(key, None):
                load.set_exception(refusal.error())

    def _shows_progress(self, frame: Frame) -> bool:
        """A mere sign of life is enough only from an engine that has no work."""
        if not self._mailboxes and not self._loads:
            return True
        stepped = any(isinstance(event, StepStats) for event in frame.events)
        return stepped or frame.preparing or bool(frame.loaded or frame.refused)

    async def _watch(self) -> None:
        """Fail if the engine makes no progress for --stall-timeout.

        This counts missed intervals, so that pausing this process is not taken for a stall.
        """
        intervals, silent = 8, 0
        while silent < intervals:
            self._progressed = False
            await asyncio.sleep(self._config.stall_timeout / intervals)
            silent = 0 if self._progressed else silent + 1
        self._fail(
            f"The engine stalled: it made no progress for {self._config.stall_timeout:g} s. "
            "If one step can really take that long, raise --stall-timeout."
        )

    def _fail(self, message: str) -> None:
        self._end(EngineError(message))
        self._failed.set()

    def _end(self, error: EngineError) -> None:
        self._error = self._error or error
        for task in self._tasks:
            task.cancel()
        for mailbox in self._mailboxes.values():
            mailbox.fail(EngineError(str(error)))
        for load in self._loads.values():
            load.set_exception(EngineError(str(error)))
        self._mailboxes.clear()
        self._loads.clear()
        if self._writer:
            self._writer.close()
        if self._worker:
            self._worker.kill()


def _refuse_foreign_flags(config: EngineConfig) -> None:
    for flag, is_set in (
        ("--tensor-parallel-size", config.tensor_parallel_size != 1),
        ("--pipeline-parallel-size", config.pipeline_parallel_size != 1),
        ("--engine-option", config.options),
    ):
        if is_set:
            raise StartupError(f"{flag} needs --engine trtllm; the native engine cannot honour it.")
