"""This client times streamed completions from loraplex, vLLM, llama-server and similar servers."""

import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from app.cli.bench.workloads import BenchError, Workload
from app.cli.remote import auth_headers, read_error


class _StreamChoice(Struct):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _StreamUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Batching(Struct):
    adapter_source: str | None = None


class _Chunk(Struct):
    choices: list[_StreamChoice] = []
    usage: _StreamUsage | None = None
    batching: _Batching | None = None
    error: Any = None


class _Answer(Struct):
    usage: _StreamUsage


class _Model(Struct):
    id: str
    parent: str | None = None
    owned_by: str | None = None


class _Models(Struct):
    data: list[_Model]


class _LlamaAdapter(Struct):
    id: int
    path: str


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StatusError(BenchError):
    """The server answered with another status than 200."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Sample:
    """A sample measures one request. Times are in seconds, and token counts are the server's."""

    first_token: float
    gaps: list[float]
    """These are the times between successive chunks of one choice."""
    chunks: int
    output_tokens: int
    cached_tokens: int
    adapter_source: str | None


class Client:
    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session = session
        self._root = root
        self._selectors: dict[str | None, dict[str, Any]] = {}
        """These request fields select each adapter. The key None selects the base model."""

    async def discover(self) -> None:
        models = msgspec.json.decode(await self._get("/v1/models"), type=_Models).data
        base = next((model for model in models if model.parent is None), None)
        if base is None:
            raise BenchError(f"{self._root}/v1/models lists no base model.")
        self._selectors = {m.id: {"model": m.id} for m in models if m.parent is not None}
        self._selectors[None] = {"model": base.id}
        if base.owned_by != "llamacpp":
            return
        for adapter in msgspec.json.decode(
            await self._get("/lora-adapters"), type=list[_LlamaAdapter]
        ):
            chosen = [{"id": adapter.id, "scale": 1.0}]
            self._selectors[PurePath(adapter.path).stem] = {"model": base.id, "lora": chosen}
            # Without a list of its own, a request gets every adapter that llama-server loaded.
            self._selectors[None]["lora"] = [{"id": adapter.id, "scale": 0.0}]

    def adapters_for(self, workload: Workload) -> list[str]:
        names = sorted(n for n in self._selectors if n and fnmatchcase(n, workload.pattern))
        if len(names) < workload.adapters:
            raise BenchError(
                f"The workload {workload.name} needs {workload.adapters} adapters named "
                f"{workload.pattern}, and the server has {len(names)}. Serve more, or choose "
                "others with --adapters and --adapter-pattern."
            )
        return names[: workload.adapters]

    def body(self, workload: Workload, adapter: str | None, **changes: Any) -> bytes:
        """Return the body of a streamed request. `changes` replace or add fields."""
        return msgspec.json.encode(
            {
                **self._selectors[adapter],
                "prompt": workload.prompt(),
                "max_tokens": workload.output_tokens,
                "n": workload.n,
                "temperature": 1.0,
                "seed": random.randrange(2**31),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **changes,
            }
        )

    async def complete(
        self,
        body: bytes,
        expected_tokens: int,
        on_first_token: Callable[[float], None] | None = None,
    ) -> Sample:
        """Time a stream. `on_first_token` gets the wait for it, even if the stream then fails."""
        url = f"{self._root}/v1/completions"
        started = time.perf_counter()
        async with self._session.post(url, data=body) as response:
            await _check(response)
            sample = await _read_stream(response, started, on_first_token)
        if sample.output_tokens != expected_tokens:
            raise BenchError(
                f"A request got {sample.output_tokens} tokens instead of {expected_tokens}: "
                "the server must honour ignore_eos and n."
            )
        return sample

    async def complete_unstreamed(self, body: bytes) -> int:
        """Return the number of tokens in the answer, which is all that is decoded of it."""
        async with self._session.post(f"{self._root}/v1/completions", data=body) as response:
            await _check(response)
            return msgspec.json.decode(await response.read(), type=_Answer).usage.completion_tokens

    async def _get(self, path: str) -> bytes:
        async with self._session.get(self._root + path) as response:
            await _check(response)
            return await response.read()


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = " ".join((await read_error(response)).text.split())
        message = f"{response.url} answered {response.status}: {text[:500]}"
        raise StatusError(message, response.status)


async def _read_stream(
    response: aiohttp.ClientResponse,
    started: float,
    on_first_token: Callable[[float], None] | None,
) -> Sample:
    first = usage = batching = None
    latest: dict[int, float] = {}
    gaps: list[float] = []
    rest = b""
    # Lines are split here, because awaiting each one would triple the client's cost per token.
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line.endswith((b"[DONE]", b"[DONE]\r")):
                continue
            chunk = _decode_chunk(line[5:])
            if chunk.error is not None:
                raise BenchError(f"The server failed inside a stream: {chunk.error}")
            usage, batching = chunk.usage or usage, chunk.batching or batching
            for choice in chunk.choices:
                if first is None:
                    first = now
                    if on_first_token:
                        on_first_token(first - started)
                if choice.index in latest:
                    if choice.finish_reason and not choice.text:
                        continue  # This chunk has no token and only announces the end.
                    gaps.append(now - latest[choice.index])
                latest[choice.index] = now
    if first is None or usage is None:
        raise BenchError("A stream ended without tokens or usage: the server cut it short.")
    details = usage.prompt_tokens_details
    return Sample(
        first_token=first - started,
        gaps=gaps,
        chunks=len(gaps) + len(latest),
        output_tokens=usage.completion_tokens,
        cached_tokens=(details and details.cached_tokens) or 0,
        adapter_source=batching.adapter_source if batching else None,
    )


@asynccontextmanager
async def connect(
    root: str, api_key: str | None = None, timeout: float = 120
) -> AsyncIterator[Client]:
    """Yield a client that knows the server's models. Its failures are raised as `BenchError`."""
    headers = {"Content-Type": "application/json"} | auth_headers(api_key)
    try:
        async with aiohttp.ClientSession(
            # Connections are not reused, since one that the server has just closed would fail the
            # run.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            headers=headers,
        ) as session:
            client = Client(session, root)
            await client.discover()
            yield client
    except TimeoutError as error:
        raise BenchError(f"{root} sent nothing for {timeout:g} s; see --timeout.") from error
    except aiohttp.ClientError as error:
        raise BenchError(f"A request to {root} failed: {error}") from error
    except msgspec.DecodeError as error:
        raise BenchError(f"{root} does not answer as OpenAI's API does: {error}") from error
