"""Connections that send too much, send too little, or are too many."""

import asyncio
from contextlib import AsyncExitStack, suppress

from tests.app.serving.sharing.target import FILE_LIMIT, PATIENCE, completion

DROPPED_WITHIN = 60 + PATIENCE
"""The server's 60 s begin only once it has accepted the connection and read what was sent."""
HALF_A_HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"


def head(length):
    return HALF_A_HEAD + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % length


async def send(writer, piece, times):
    """The server may close the connection before all has been sent."""
    with suppress(ConnectionError):
        for _ in range(times):
            writer.write(piece)
            await writer.drain()


async def wait_until_dropped(reader):
    """Return all that the server sent before it closed the connection."""
    try:
        async with asyncio.timeout(DROPPED_WITHIN):
            return await reader.read()
    except ConnectionError:
        return b""
    except TimeoutError:
        raise AssertionError(f"still open after {DROPPED_WITHIN} s") from None


async def stall_after(target, data):
    async with target.connection() as (reader, writer):
        writer.write(data)
        await wait_until_dropped(reader)


async def huge_headers(target):
    async with target.connection() as (reader, writer), asyncio.timeout(PATIENCE):
        status_line = asyncio.create_task(reader.readline())
        writer.write(b"GET /health HTTP/1.1\r\nHost: test\r\n")
        await send(writer, b"X-Padding: " + b"a" * 2**16 + b"\r\n", 2048)
        await send(writer, b"\r\n", 1)
        assert b" 431 " in await status_line, f"got {status_line.result()}"


async def silent_connection(target):
    await stall_after(target, b"")


async def half_a_head(target):
    await stall_after(target, HALF_A_HEAD)


async def body_without_its_last_byte(target):
    await stall_after(target, head(3) + b"{ ")


async def many_large_unfinished_bodies(target):
    """Together these are 320 MiB, which is more than the server keeps."""

    async def upload():
        async with target.connection() as (reader, writer):
            writer.write(head(127 * 2**16 + 1))
            sending = send(writer, b" " * 2**16, 127)
            _, answer = await asyncio.gather(sending, wait_until_dropped(reader))
            return answer[:12]

    answers = set(await asyncio.gather(*(upload() for _ in range(40))))
    assert b"HTTP/1.1 503" in answers, f"no body was over the budget: {answers}"


async def more_connections_than_descriptors(target):
    async with AsyncExitStack() as connections:
        for _ in range(FILE_LIMIT + 64):
            await connections.enter_async_context(target.connection())
        await asyncio.sleep(1)
        await target.expect((200, 503), completion("rank16-c"))
    await target.expect((200,), completion("rank16-c"))
    assert "file descriptors" in target.server.log, "the shortage was not logged"
    # Another shortage now would close the stalled connections before their own deadline does.
    await asyncio.sleep(50)


CASES = [
    huge_headers,
    silent_connection,
    half_a_head,
    body_without_its_last_byte,
    many_large_unfinished_bodies,
    more_connections_than_descriptors,
]
