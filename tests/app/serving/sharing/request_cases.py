"""Requests that are large, or whose cost their client chooses. Each asserts its own answer."""

import asyncio
import secrets
from contextlib import suppress

from tests.app.serving.sharing.target import PATIENCE, chat, completion, json_schema

TOO_LARGE = (400, 413, 503)
"""A large body gets the 503 while other cases' bodies fill the server's budget for them."""


def optional_properties(count):
    """One name is new each time, so that no cache knows the schema."""
    names = [secrets.token_hex(4), *(f"p{index}" for index in range(1, count))]
    return {"type": "object", "properties": {name: {"type": "null"} for name in names}}


async def leave_after(seconds, target, statuses, body):
    """An answer that comes before the client leaves must have one of `statuses`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await target.expect(statuses, body, within=None)


async def deeply_nested_schema(target):
    chain = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(3000)
    }
    chain["d3000"] = {"const": secrets.token_hex(4)}
    schema = {"$defs": chain, "$ref": "#/$defs/d0"}
    await target.expect((200, 400), completion(response_format=json_schema(schema)))


async def slow_schemas_whose_clients_leave(target):
    formats = [json_schema(optional_properties(8000)) for _ in range(2)]
    bodies = [completion(response_format=each) for each in formats]
    await asyncio.gather(*(leave_after(1, target, (200, 400), body) for body in bodies))
    await target.expect((200,), chat(response_format={"type": "json_object"}))


async def schema_of_500_optional_properties(target):
    body = completion(max_tokens=8, response_format=json_schema(optional_properties(500)))
    answer = await target.expect((200, 400), body)
    assert "recurs" not in answer.text, f"the advice is about recursion: {answer.text[:200]}"


async def template_with_a_huge_result(target):
    await target.expect((400,), chat("huge-template"))


async def template_that_never_ends(target):
    await target.expect((400,), chat("endless-template"))


async def a_thousand_long_choices(target):
    async with target.streaming(completion(max_tokens=4000, prompt=["the"] * 8, n=128)):
        await asyncio.sleep(3)
        await target.expect((200,), completion())


async def cancel_behind_a_long_queue(target):
    body = completion(max_tokens=4000, prompt=[[5, 6]] * 1024, ignore_eos=True)

    async def cancel_the_last():
        await asyncio.sleep(1)
        await leave_after(1, target, (429,), body)
        await target.expect((200,), completion())

    await asyncio.gather(
        cancel_the_last(), *(leave_after(5, target, (429,), body) for _ in range(19))
    )


async def tokenize_millions_of_spaces(target):
    body = b'{"prompt": "' + b" " * 8_300_000 + b'"}'
    await asyncio.gather(*(target.expect(TOO_LARGE, body, "/tokenize") for _ in range(4)))
    await target.expect((200,), chat())


async def millions_of_token_ids(target):
    body = b'{"model": "base", "prompt": [' + b"5," * 4_000_000 + b"5]}"
    await target.expect(TOO_LARGE, body, "/v1/completions")


async def huge_echo_with_logprobs(target):
    body = completion(prompt=[5, 6, 7, 8] * 370, n=128, echo=True, logprobs=20)
    size, ending = 0, b""
    async with asyncio.timeout(4 * PATIENCE), target.open(body) as response:
        assert response.status == 200, f"got {response.status}: {await response.text()}"
        # Parsing this answer would hold up the clients of all the other cases.
        async for piece in response.content.iter_any():
            size, ending = size + len(piece), piece
    entries = 1480 * 128 * 20
    assert size > entries and ending.endswith(b"}"), f"the answer was cut at {size} bytes"


async def too_many_logprobs(target):
    body = completion(max_tokens=8000, prompt=["the"] * 8, n=128, logprobs=20)
    answer = await target.expect((400,), body)
    assert "limit" in answer.text, f"no limit is stated: {answer.text[:200]}"


CASES = [
    deeply_nested_schema,
    slow_schemas_whose_clients_leave,
    schema_of_500_optional_properties,
    template_with_a_huge_result,
    template_that_never_ends,
    a_thousand_long_choices,
    cancel_behind_a_long_queue,
    tokenize_millions_of_spaces,
    millions_of_token_ids,
    huge_echo_with_logprobs,
    too_many_logprobs,
]
