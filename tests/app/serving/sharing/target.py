"""The server under the soak: its files, its flags, and the ways to send it a request."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from typing import NamedTuple

from tests.support.models import make_adapter, make_model

PATIENCE = 30
"""Seconds. Whatever should be quick gets this long, because the soak keeps every core busy."""
READ_TIMEOUT = 20
FILE_LIMIT = 384
PLACES = 8
ADAPTERS = {f"rank{rank}-{copy}": rank for copy in "abc" for rank in (8, 16, 32, 64)}
PINNED = "rank8-a"
STREAMED = [f"streamed-{index}" for index in range(PLACES - 1)]
"""With the pinned adapter, these take every place on the device."""
TEMPLATES = {
    "own-template": "{% for m in messages %}[{{ m.content }}]{% endfor %}",
    "huge-template": "{{ 'ab ' * 200000000 }}",
    "endless-template": 3 * "{% for _ in range(100000) %}" + 3 * "{% endfor %}",
}
FLAGS = [
    *("--deterministic", "--model-impl", "fused", "--adapter-read-timeout", READ_TIMEOUT),
    # These are small enough that preemption and eviction from both tiers happen all the time.
    *("--kv-cache-memory", "8MiB", "--max-loras", PLACES, "--pin", PINNED),
    *("--adapter-memory", "2MiB", "--adapter-host-memory", "2560KiB"),
]


def write_files(folder):
    """Write `model` and the adapters under `served`."""
    model, served = make_model(folder / "model", max_position_embeddings=8192), folder / "served"
    for seed, (name, rank) in enumerate(ADAPTERS.items()):
        make_adapter(model, served / name, seed=seed, r=rank)
    for name in [*STREAMED, *TEMPLATES]:
        shutil.copytree(served / PINNED, served / name)
    for name, template in TEMPLATES.items():
        (served / name / "chat_template.jinja").write_text(template)
    make_adapter(model, served / "over-budget", r=11_500)  # This is 98 MiB.
    return model, served


def completion(model="base", max_tokens=1, **fields):
    return {"model": model, "prompt": "the", "max_tokens": max_tokens} | fields


def chat(model="base", max_tokens=8, **fields):
    messages = [{"role": "user", "content": "the quick brown fox"}]
    return {"model": model, "messages": messages, "max_tokens": max_tokens} | fields


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Answer(NamedTuple):
    status: int
    text: str


class Target:
    def __init__(self, server, served, http):
        self.server, self.served, self.http = server, served, http

    def open(self, body, path=None):
        """Begin a request, whose client leaves at the end of the `async with`."""
        if path is None:
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        # aiohttp warns of large bytes, and takes a generator as they come.
        headers = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        return self.http.post(path, data=_pieces(data), headers=headers)

    async def expect(self, statuses, body, path=None, within=PATIENCE):
        """Send a request, and fail unless it gets one of `statuses` in time."""
        try:
            async with asyncio.timeout(within), self.open(body, path) as response:
                answer = Answer(response.status, await response.text())
        except TimeoutError:
            raise AssertionError(f"no answer in {within} s, instead of {statuses}") from None
        assert answer.status in statuses, f"got {answer.status}: {answer.text[:200]}"
        return answer

    @asynccontextmanager
    async def streaming(self, body):
        """Keep a long stream running during the block, which begins at its first token."""
        async with self.open(body | {"stream": True, "ignore_eos": True}) as response:
            assert response.status == 200, f"got {response.status}: {await response.text()}"
            first = await response.content.readline()
            assert b'"choices"' in first, f"a stream began with {first[:200]}"
            yield

    @asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


async def _pieces(data):
    for start in range(0, len(data), 2**18):
        yield data[start : start + 2**18]
