"""This module turns a call of an ASGI app into a generator that Ray can carry, and back."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Scope

PARTS_PER_SECOND = 500
"""One replica's streams together hand Ray about this many parts a second at most.

A part costs Ray far more than a token costs the server, and Ray never makes its sender wait. A GPU
that gave it every token on its own would fill Ray's queues faster than they empty.
"""


class Relay:
    """A relay carries one replica's responses. The more streams, the more chunks in each part."""

    def __init__(self, marks: Sequence[tuple[bytes, bytes]] = ()) -> None:
        """`marks` are added to each response's headers."""
        self._marks = marks
        self._streams = 0

    async def call(
        self, app: ASGIApp, scope: Scope, body: bytes
    ) -> AsyncGenerator[Message | bytes, None]:
        """Yield the message that starts the response, then the parts of its body.

        Closing the generator tells the app that its client has left.
        """
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        # A bound would do nothing here, since Ray takes each part however slow the client is.
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        call = asyncio.ensure_future(app(scope, inbox.get, outbox.put))
        call.add_done_callback(lambda _: outbox.put_nowait(None))
        start = None
        try:
            if start := await outbox.get():
                self._streams += 1
                # Ray's proxy sends the request's id back itself.
                headers = [pair for pair in start["headers"] if pair[0] != b"x-request-id"]
                yield {**start, "headers": [*headers, *self._marks]}
            ended = start is None
            while not ended:
                part, ended = await _take_all(outbox)
                if part:
                    yield part
                if self._streams > 1 and not ended:
                    # The end of the response cuts this wait short.
                    await asyncio.wait([call], timeout=self._streams / PARTS_PER_SECOND)
            await call
        finally:
            if start:
                self._streams -= 1
            inbox.put_nowait({"type": "http.disconnect"})


async def _take_all(outbox: asyncio.Queue[Message | None]) -> tuple[bytes, bool]:
    """Wait for some of the body. Return all that has come, and whether the app has returned."""
    messages = [await outbox.get()]
    while not outbox.empty():
        messages.append(outbox.get_nowait())
    part = b"".join(message.get("body", b"") for message in messages if message)
    return part, messages[-1] is None


async def as_response(parts: AsyncIterator[Any]) -> StreamingResponse:
    """Wait for the start of what `Relay.call` yields, and return a response that sends the rest."""
    start = await anext(parts)
    response = StreamingResponse(parts, start["status"])
    response.raw_headers = start["headers"]
    return response
