"""The front end's CPU time for each streamed token, with and without reasoning and tools.

    python -m benchmarks.front_end

Each server is the real one on a real socket, but its engine replays a fixed reply, a token at a
time: a thought, an answer of the same length, and a tool call. The two servers run at once on one
core, so that a slow spell of the machine meets both alike.
"""

import argparse
import asyncio
import http.client
import json
import os
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer

from app.runtime.process import run
from app.server import Server
from app.settings import Settings
from benchmarks.comparison import SMALL_MODEL
from benchmarks.servers import DetachedServer
from engines.protocol import (
    Delta,
    Engine,
    EngineConfig,
    EngineError,
    EngineInfo,
    Listener,
    Load,
    Request,
    Resident,
    Summary,
)

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
PROSE = (
    "The question is whether it will rain in Oslo tomorrow, so the forecast for two days should "
    "be enough.\n\nIf the chance is < 30%, an umbrella can stay at home; otherwise, take one.\n"
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TOOL = {"type": "function", "function": {"name": "weather"}}
LENGTHS = (2_000, 64_000)
TOKENS_A_RUN = 64_000


class Replay:
    """This generation yields one token in each turn of the event loop."""

    summary = Summary()

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        for token in self._tokens[:-1]:
            await asyncio.sleep(0)
            yield [Delta(0, [token])]
        yield [Delta(0, self._tokens[-1:], "stop")]

    def close(self) -> None:
        pass


class ReplayEngine:
    """This has the part of `Engine` that requests for the base model use."""

    load = Load()

    def __init__(self, config: EngineConfig, listener: Listener) -> None:
        self.residents: Mapping[str, Resident] = {}
        tokenizer = Tokenizer.from_file(str(Path(config.model) / "tokenizer.json"))
        self._prose, self._opening, self._closing, self._call = (
            tokenizer.encode(text).ids for text in (PROSE, "<think>", "</think>", CALL)
        )
        self.info = EngineInfo(
            name="replay",
            device="cpu",
            dtype="float32",
            vocab_size=tokenizer.get_vocab_size(),
            max_model_len=2 * max(LENGTHS),
            max_num_seqs=1,
            max_num_batched_tokens=1,
        )

    def generate(self, request: Request) -> Replay:
        half = self._prose * (request.sampling.max_tokens // 2 // len(self._prose) - 1)
        return Replay([*self._opening, *half, *self._closing, *half, *self._call])

    async def start(self) -> None:
        pass

    async def failed(self) -> EngineError:
        return await asyncio.Future[EngineError]()

    async def close(self) -> None:
        pass


def serve(flags: dict[str, Any]) -> int:
    def make_engine(config: EngineConfig, listener: Listener) -> Engine:
        return cast(Engine, ReplayEngine(config, listener))

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    settings = Settings(model=SMALL_MODEL, chat_template=TEMPLATE, drain_delay=0, **flags)
    return run(Server(settings, make_engine))


def microseconds_a_token(server: DetachedServer, length: int, *, parsed: bool) -> float:
    """Stream `TOKENS_A_RUN` tokens in replies of this length."""
    body = {"messages": [{"role": "user", "content": "Rain?"}], "max_tokens": length}
    body |= {"stream": True, "tools": [TOOL] if parsed else []}
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))

    def cpu_seconds() -> float:
        connection.request("GET", "/metrics")
        metrics = connection.getresponse().read().decode()
        return float(metrics.partition("\nprocess_cpu_seconds_total ")[2].split()[0])

    began, chunks = cpu_seconds(), 0
    for _ in range(TOKENS_A_RUN // length):
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        events = connection.getresponse().read()
        chunks += events.count(b"data: ")
        if (b'"reasoning"' in events, b'"tool_calls":[' in events) != (parsed, parsed):
            sys.exit(f"The reply was not read as expected: {events[-500:]!r}")
    if chunks < 0.9 * TOKENS_A_RUN:
        sys.exit("Chunks held several tokens, because this client fell behind. Free a core.")
    return (cpu_seconds() - began) / chunks * 1e6


def side_by_side(servers: Mapping[bool, DetachedServer], length: int) -> list[float]:
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(microseconds_a_token, servers[on], length, parsed=on) for on in servers]
        return [run.result() for run in runs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve is not None:
        return serve(options.serve | {"port": options.port})

    with tempfile.TemporaryDirectory() as work:
        servers = {parsed: DetachedServer(Path(work) / str(parsed)) for parsed in (False, True)}
        try:
            for parsed, server in servers.items():
                flags = json.dumps({"reasoning_parser": "qwen3"} if parsed else {})
                module = [sys.executable, "-m", "benchmarks.front_end"]
                server.start([*module, "--serve", flags, "--port", "{port}"])
                server.wait(300)
                microseconds_a_token(server, min(LENGTHS), parsed=parsed)
            print("| Tokens a reply | Plain, µs | With reasoning and tools, µs | Growth |")
            print("|---|---|---|---|")
            for length in LENGTHS:
                runs = [side_by_side(servers, length) for _ in range(options.runs)]
                plain, both = map(statistics.median, zip(*runs, strict=True))
                growth = statistics.median(run[1] / run[0] - 1 for run in runs)
                print(f"| {length:,} | {plain:.1f} | {both:.1f} | {growth:.1%} |")
        finally:
            for server in servers.values():
                server.stop()
    return 0


if __name__ == "__main__":
    sys.exit(main())
