"""This module runs upstream's requests on a thread of their own, and relays their responses.

Submitting and aborting send to a worker, which blocks for ever once that worker is dead. Even
reading a response can block, since whoever first meets a background error runs upstream's shutdown.
Upstream needs all of these on one event loop, so the thread has a loop for nothing else.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Output:
    """This is what a sequence has generated, or the part of that which one response brought."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = 0
    finished: bool = False


class Submission:
    """This is one upstream request, as the server's loop sees it."""

    def __init__(self) -> None:
        self.output = Output()
        self.responses: asyncio.Queue[Output | Exception] = asyncio.Queue()

    async def read(self) -> None:
        """Add the next response to `output`, or raise what upstream raised."""
        output, response = self.output, await self.responses.get()
        if isinstance(response, Exception):
            output.finished = True
            raise response
        output.token_ids += response.token_ids
        output.logprobs += response.logprobs
        output.finish_reason, output.finished = response.finish_reason, response.finished
        output.cached_tokens = response.cached_tokens

    async def read_all(self) -> None:
        while not self.output.finished:
            await self.read()


class Relay:
    def __init__(self) -> None:
        self._server_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        # Only the relay's thread touches the next two.
        self._live: dict[Submission, tuple[Any, asyncio.Task[None]]] = {}
        self._outbox: list[tuple[Submission, Output | Exception]] = []
        threading.Thread(target=self._run, name="trtllm-relay", daemon=True).start()

    def submit(self, generate: Callable[[], Any]) -> Submission:
        """Have `generate` called, which returns a `RequestOutput`. The caller must `forget` it."""
        submission = Submission()
        _call_on(self._loop, self._submit, submission, generate)
        return submission

    def abort(self, submission: Submission) -> None:
        _call_on(self._loop, self._abort, submission)

    def forget(self, submission: Submission) -> None:
        """Stop waiting for responses, since upstream does not end every request."""
        _call_on(self._loop, self._forget, submission)

    def close(self, shut_down: Callable[[], None]) -> None:
        """Call `shut_down` once all has been sent, then end the thread. This call blocks."""
        # Upstream's socket is not safe for two threads at once, and the shutdown sends on it too.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()
        try:
            shut_down()
        finally:
            _call_on(self._loop, self._loop.stop)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def _submit(self, submission: Submission, generate: Callable[[], Any]) -> None:
        try:
            result = generate()
        except Exception as error:
            self._post(submission, error)
        else:
            self._live[submission] = result, asyncio.create_task(self._follow(submission, result))

    def _abort(self, submission: Submission) -> None:
        if submission in self._live:
            result, _ = self._live[submission]
            if not result.finished:
                with suppress(Exception):  # The watchdog reports an executor that has died.
                    result.abort()

    def _forget(self, submission: Submission) -> None:
        if submission in self._live:
            _, following = self._live.pop(submission)
            following.cancel()

    async def _follow(self, submission: Submission, result: Any) -> None:
        """Post a copy of what each response adds, since upstream changes `result` in place."""
        tokens = logprobs = 0
        try:
            async for _ in result:
                output = result.outputs[0]
                news = Output(
                    list(output.token_ids[tokens:]),
                    list((output.logprobs or [])[logprobs:]),
                    output.finish_reason,
                    result.cached_tokens,
                    result.finished,
                )
                tokens, logprobs = tokens + len(news.token_ids), logprobs + len(news.logprobs)
                self._post(submission, news)
        except Exception as error:
            self._post(submission, error)

    def _post(self, submission: Submission, response: Output | Exception) -> None:
        # The responses of one step travel together, so that they wake the server's loop once.
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append((submission, response))

    def _flush(self) -> None:
        responses, self._outbox = self._outbox, []
        _call_on(self._server_loop, _deliver, responses)


def _deliver(responses: list[tuple[Submission, Output | Exception]]) -> None:
    for submission, response in responses:
        submission.responses.put_nowait(response)


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[..., None], *arguments: Any) -> None:
    with suppress(RuntimeError):  # The loop has been closed, so nobody waits for the call.
        loop.call_soon_threadsafe(call, *arguments)
