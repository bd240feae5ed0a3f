"""Nobody waits for a neighbour's long request to end. The tests assert on order, not on seconds."""

import asyncio
import json
import shutil
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest

from engines.protocol import StepStats
from tests.engines.contract.harness import PROMPT, Choice, running, until

ENDLESS = 30_000
"""A stream of this many tokens outlasts any test."""
PATIENCE = 30
"""A request that has not been answered after this many seconds is waiting for such a stream."""


class Stream:
    """Reads a generation in the background."""

    def __init__(self, generation):
        self.generation = generation
        self.choices = defaultdict(list)
        self.task = asyncio.create_task(self._read())

    @property
    def length(self):
        return sum(map(len, self.choices.values()))

    async def _read(self):
        async for deltas in self.generation:
            for delta in deltas:
                self.choices[delta.choice] += delta.tokens

    async def goes_on(self):
        length = self.length
        await until(lambda: self.length > length + 5)


@asynccontextmanager
async def streaming(*generations):
    """Yields streams that have all begun, and checks that none of them ends meanwhile."""
    streams = [Stream(generation) for generation in generations]
    try:
        await until(lambda: all(stream.length for stream in streams))
        async with asyncio.timeout(PATIENCE):
            yield streams
        assert not any(stream.task.done() for stream in streams)
    finally:
        for stream in streams:
            stream.generation.close()
            await stream.task


@pytest.fixture(scope="module")
async def shared(kind, model, tmp_path_factory):
    """An engine with four places for sequences, two for adapters, and a long context.

    Its KV cache holds fewer than four such contexts.
    """
    folder = shutil.copytree(model, tmp_path_factory.mktemp("long") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 15}))
    limits = {"max_num_seqs": 4, "max_loras": 2, "kv_cache_memory": 96 << 20}
    async with running(kind, folder, **limits) as harness:
        yield harness


async def test_a_cold_adapter_takes_only_one_place_from_long_streams(shared, adapter, oracle):
    residents, cold = [adapter("plain"), adapter("rslora")], adapter("odd-rank")

    async def ask(ref, **options):
        """Returns the answer, and how many passes it took by the stream that advanced most."""
        before = [stream.length for stream in streams]
        answer = await shared.ask(adapter=ref, **options)
        return answer, max(s.length - length for s, length in zip(streams, before, strict=True))

    async def longest_wait(ref):
        waits = [0]
        while not asking.done():
            waits.append((await ask(ref, max_tokens=1))[1])
        return max(waits)

    long = (shared.submit(adapter=ref, max_tokens=ENDLESS) for ref in residents)
    async with streaming(*long) as streams:
        asking = asyncio.create_task(ask(cold))
        waits = await asyncio.gather(*map(longest_wait, residents))
        for stream in streams:
            await stream.goes_on()
    answer, cold_wait = asking.result()
    shared.check_greedy(oracle(cold), PROMPT, answer.choices[0])
    assert min(waits) <= max(cold_wait / 2, 100), "both resident adapters were held up"
    for ref, stream in zip(residents, streams, strict=True):
        shared.check_greedy(oracle(ref), PROMPT, Choice(stream.choices[0]))


async def test_streams_that_may_fill_the_context_run_together(shared):
    assert shared.engine.info.kv_cache_tokens < 4 * ENDLESS
    await shared.idle()
    async with streaming(*(shared.submit(max_tokens=ENDLESS) for _ in range(4))) as streams:
        await streams[-1].goes_on()
    assert max(step.sequences for step in await shared.events(StepStats)) == 4


async def test_a_small_request_starts_beside_a_huge_one(shared):
    huge = shared.submit(*[PROMPT] * 8, seeds=range(128), temperature=1.0, max_tokens=ENDLESS)
    async with streaming(huge) as [stream]:
        assert len((await shared.ask(max_tokens=1)).tokens) == 1
        await stream.goes_on()


async def test_a_newcomer_starts_beside_as_many_long_streams_as_there_are_places(shared):
    async with streaming(*(shared.submit(max_tokens=ENDLESS) for _ in range(4))) as streams:
        assert len((await shared.ask()).tokens) == 8
        for stream in streams:
            await stream.goes_on()


async def test_an_urgent_request_takes_the_places_of_a_less_urgent_one(shared):
    shared.needs("priority")
    large = shared.submit(seeds=range(4), max_tokens=ENDLESS, priority=1)
    async with streaming(large) as [stream]:
        urgent = shared.submit(seeds=range(4), max_tokens=ENDLESS)
        async with streaming(urgent) as [ahead]:
            await until(lambda: len(ahead.choices) == 4)
            before, start = stream.length, ahead.length
            await until(lambda: ahead.length > start + 200)
            # With equal shares, both would have had as many tokens.
            assert stream.length - before < (ahead.length - start) / 4
        await stream.goes_on()


@pytest.mark.parametrize(
    "sampling", [{"frequency_penalty": 0.5}, {"temperature": 1.0}], ids=["greedy", "sampled"]
)
async def test_paused_sequences_resume_with_the_same_tokens(shared, sampling):
    shared.needs("seed")
    # An engine may reserve all of a sampled choice's max_tokens, and the four must fit together.
    large = shared.submit(seeds=range(4), max_tokens=ENDLESS // 4, **sampling)
    async with streaming(large) as [stream]:
        await until(lambda: len(stream.choices) == 4)
        await shared.ask(max_tokens=1)
        before = {choice: len(tokens) for choice, tokens in stream.choices.items()}
        await until(lambda: all(len(stream.choices[c]) > before[c] + 10 for c in before))
    length = max(map(len, stream.choices.values()))
    alone = await shared.ask(seeds=range(4), max_tokens=length, **sampling)
    for choice, tokens in stream.choices.items():
        assert tokens == alone.choices[choice].tokens[: len(tokens)]
