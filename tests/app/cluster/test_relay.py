import asyncio

import pytest

from app.cluster import relay
from app.cluster.relay import Relay

START = {"type": "http.response.start", "status": 200, "headers": []}


class Stream:
    """An ASGI app that sends what the test gives it, and the parts that the relay makes of that."""

    def __init__(self, through):
        self._chunks = asyncio.Queue()
        self.parts = through.call(self._app, {}, b"")

    async def _app(self, scope, receive, send):
        await send(START)
        while chunk := await self._chunks.get():
            if isinstance(chunk, Exception):
                raise chunk
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def next_part_after(self, *chunks):
        """Send the chunks, each in a turn of its own. None ends the response."""
        part = asyncio.ensure_future(anext(self.parts))
        for chunk in chunks:
            self._chunks.put_nowait(chunk)
            for _ in range(5):
                await asyncio.sleep(0)
        return await asyncio.wait_for(part, 30)


@pytest.fixture
def slow_relay(monkeypatch):
    monkeypatch.setattr(relay, "PARTS_PER_SECOND", 1e-3)
    return Relay()


async def test_beside_others_a_stream_joins_chunks_but_delays_neither_end(slow_relay):
    one, other = Stream(slow_relay), Stream(slow_relay)
    assert [await anext(one.parts), await anext(other.parts)] == [START, START]
    assert await one.next_part_after(b"a", b"b") == b"a"
    assert await one.next_part_after(b"c", b"d", None) == b"bcd"
    assert await anext(one.parts, "end") == "end"
    # The other is now alone, and so never waits.
    for chunk in (b"x", b"y", b"z"):
        assert await other.next_part_after(chunk) == chunk
    with pytest.raises(StopAsyncIteration):
        await other.next_part_after(None)


async def test_an_apps_failure_follows_what_it_sent(slow_relay):
    stream = Stream(slow_relay)
    await anext(stream.parts)
    assert await stream.next_part_after(b"a", OSError("lost")) == b"a"
    with pytest.raises(OSError, match="lost"):
        await anext(stream.parts)
