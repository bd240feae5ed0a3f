"""The `neighbour` workload against scripted servers that refuse, starve or stall a client."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from app.cli.bench.client import connect
from app.cli.bench.neighbour import measure_neighbour
from app.cli.bench.report import caveats
from app.cli.bench.workloads import BenchError, Flood, FloodPart, Workload

PARTS = (
    FloodPart("many choices", 1, 4, 8, n=16),
    FloodPart("cold adapters", 2, 5, 2, rotates=True),
    FloodPart("slow schemas", 1, 6, 2, schema_objects=1),
)
FLOOD = Flood(PARTS, 5, head_start_seconds=0.3, beside_seconds=0.2, patience_seconds=1)
NEIGHBOUR = Workload("test", 1, 2, 3, 1, adapters=8, pattern="*", flood=FLOOD)
TOKEN = b'data: {"choices": [{"text": "a"}]}\n\n'
USAGE = b'data: {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}\n\n'


async def one_token(request):
    return web.Response(body=TOKEN + USAGE)


async def every_token(body):
    await asyncio.sleep(0.01)
    usage = {"prompt_tokens": 1, "completion_tokens": body["n"] * body["max_tokens"]}
    return web.json_response({"usage": usage})


@asynccontextmanager
async def scripted(*, alone=one_token, beside=one_token, flood=every_token):
    """A client, and the flood's bodies. `beside` answers streams once the flood has begun."""
    bodies = []

    async def complete(request):
        body = await request.json()
        if body["stream"]:
            return await (beside if bodies else alone)(request)
        bodies.append(body)
        return await flood(body)

    async def models(_):
        adapters = [{"id": f"a{index}", "parent": "base"} for index in range(8)]
        return web.json_response({"data": [{"id": "base"}, *adapters]})

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    app.router.add_get("/v1/models", models)
    async with (
        TestServer(app) as server,
        connect(f"http://127.0.0.1:{server.port}", timeout=2) as client,
    ):
        yield client, bodies


async def run(**script):
    async with scripted(**script) as (client, bodies):
        return await measure_neighbour(client, NEIGHBOUR, runs=1), bodies


async def test_the_flood_takes_every_other_adapter_and_never_repeats_a_schema():
    result, bodies = await run()
    assert {body["model"] for body in bodies} == {f"a{index}" for index in range(1, 8)}
    schemas = [json.dumps(body["response_format"]) for body in bodies if "response_format" in body]
    assert len(set(schemas)) == len(schemas) > 1
    choices = result.neighbour.flood[0]
    assert choices.output_tokens == 16 * 8 * choices.answered > 0
    assert sum(part.answered for part in result.neighbour.flood) == len(bodies)


async def test_the_floods_refusals_are_counted_by_status():
    async def refuse(body):
        if "response_format" in body:
            return web.Response(status=400, text="too slow")
        return web.Response(status=429) if body["n"] > 1 else await every_token(body)

    result, bodies = await run(flood=refuse)
    choices, cold, schemas = result.neighbour.flood
    assert choices.failures == {"429": sum(body["n"] > 1 for body in bodies)}
    assert (list(schemas.failures), cold.failures) == (["400"], {})
    assert any("slow schemas" in note and "too slow" in note for note in caveats(result))


async def test_a_server_that_starves_everyone_is_reported_with_the_wait_that_was_given_up():
    async def never(_):
        await asyncio.Event().wait()

    result, _ = await run(beside=never, flood=never)
    alone, beside = result.neighbour.alone, result.neighbour.beside
    assert (alone.requests, alone.no_first_token) == (2, 0)
    assert (beside.requests, beside.no_first_token) == (1, 1)
    assert beside.first_token_ms.median > 900
    assert result.tokens_per_second == 0
    assert result.neighbour.flood[0].failures == {"timed out": 1}
    assert any("lower bounds" in note for note in caveats(result))


async def test_a_stream_that_stalls_after_its_first_token_is_a_failure_of_another_kind():
    async def stall(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(TOKEN)
        await asyncio.Event().wait()

    result, _ = await run(beside=stall)
    beside = result.neighbour.beside
    assert (beside.no_first_token, beside.failures) == (0, {"timed out": 1})
    assert beside.first_token_ms is not None


async def refuse_stream(_):
    return web.Response(status=429)


async def test_a_refused_quiet_request_is_not_a_quick_first_token():
    result, _ = await run(beside=refuse_stream)
    beside = result.neighbour.beside
    assert (beside.first_token_ms, beside.failures) == (None, {"429": beside.requests})


async def test_a_server_that_refuses_the_quiet_client_when_idle_gets_no_figure():
    with pytest.raises(BenchError, match="answered 429"):
        await run(alone=refuse_stream)
