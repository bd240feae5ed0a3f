"""What a request returns: one object, changed in place by each response (executor/result.py)."""

import asyncio
from dataclasses import dataclass, field


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None


@dataclass
class Response:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None
    cached_tokens: int = 0


class RequestOutput:
    def __init__(self, params, llm):
        self.outputs = [CompletionOutput(0)]
        self.finished = False
        self.cached_tokens = 0
        self._params = params
        self._llm = llm
        self._aborted = False
        # Responses go to the loop on which the request was made (llmapi/utils.py).
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue()

    def abort(self):
        self._llm._await_peer()  # An abort is a message to the worker (executor/proxy.py).
        self._aborted = True

    def aborted(self):
        return self._aborted

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._queue.get()
        if isinstance(response, Exception):
            raise response
        output = self.outputs[0]
        output.token_ids += response.tokens
        output.logprobs += response.logprobs
        output.finish_reason, output.stop_reason = response.finish_reason, response.stop_reason
        if response.stop_reason is not None and not self._params.include_stop_str_in_output:
            output.token_ids.pop()
        # A prebuilt engine's result has no such field (nanobind/executor/request.cpp).
        self.cached_tokens = 0 if self._llm.worker.prebuilt else response.cached_tokens
        self.finished = response.finish_reason is not None
        self._llm._raise_background_error()
        return self

    def _send(self, response):
        self._loop.call_soon_threadsafe(self._queue.put_nowait, response)
