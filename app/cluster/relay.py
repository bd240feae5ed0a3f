"""This module turns a call of an ASGI app into a generator that Ray can carry, and back."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Scope


async def call_app(
    app: ASGIApp, scope: Scope, body: bytes, marks: Sequence[tuple[bytes, bytes]] = ()
) -> AsyncGenerator[Message | bytes, None]:
    """Yield the message that starts the response, then the parts of its body.

    `marks` are added to the headers. Closing the generator tells the app that its client has left.
    """
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    # A bound would do nothing here, since Ray takes each part at once however slow the client is.
    outbox: asyncio.Queue[Message | None] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    call = asyncio.ensure_future(app(scope, inbox.get, outbox.put))
    call.add_done_callback(lambda _: outbox.put_nowait(None))
    try:
        while message := await outbox.get():
            if message["type"] == "http.response.start":
                # Ray's proxy sends the request's id back itself.
                headers = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                yield {**message, "headers": [*headers, *marks]}
            elif part := message.get("body"):
                yield part
        await call
    finally:
        inbox.put_nowait({"type": "http.disconnect"})


async def as_response(parts: AsyncIterator[Any]) -> StreamingResponse:
    """Wait for the start of what `call_app` yields, and return a response that sends the rest."""
    start = await anext(parts)
    response = StreamingResponse(parts, start["status"])
    response.raw_headers = start["headers"]
    return response
