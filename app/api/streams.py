"""Every generating route answers through this module, either whole or as a stream."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from adapters.errors import LoraplexError
from adapters.identity import AdapterRef
from app.api.errors import CLIENT_CLOSED, as_api_error, error_body
from app.api.json_output import encode, fragments, pieces
from app.api.schemas.base import Json
from app.api.sender import Sender
from app.api.state import service_of, tenant_of
from app.generation.job import ChoiceDelta, GenerationJob, RequestHead
from app.generation.run import Run
from app.generation.threads import offload, offload_piece
from app.serving.admission import Ticket
from app.serving.submission import submit

logger = logging.getLogger(__name__)

_INLINE_ENTRIES = 4096
_BUFFERED_BYTES = 16 * 2**20
"""An answer up to this size has a Content-Length. A larger one is sent while it is written."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this header, nginx would buffer the events.
    (b"x-accel-buffering", b"no"),
]


class Endpoint(Protocol):
    """An endpoint is a route's own part of generation: it builds the job and the output."""

    end_of_stream: bytes
    """These bytes follow a stream's last event."""

    async def build_job(self, adapter: AdapterRef | None) -> GenerationJob:
        """Build the job for this adapter. It is called again if the adapter's files change."""

    def whole(self, run: Run, choices: list[ChoiceDelta]) -> Json:
        """Return the body of a response that is not streamed. Long arrays may be iterators."""

    def events(self, run: Run, deltas: list[ChoiceDelta]) -> list[Json]:
        """Return the stream events for these deltas. `run.done` is true in the last call."""


class NamedEventEndpoint(Endpoint, Protocol):
    """This endpoint's events each have a `type`, as those of the Responses API do."""

    def failure_events(self, error: Json) -> list[Json]:
        """Return the events that end a stream which failed with this `error` object."""


class Reply(Response):
    """This response runs the generation while it is being sent.

    Only then does ASGI report a client's disconnect, which must cancel the generation.
    """

    def __init__(self, endpoint: Endpoint, head: RequestHead) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._head = head
        self._begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._send_events if self._head.stream else self._send_whole
        # The timeout cancels the work when the client disconnects or stops reading.
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                sender = Sender(send, scope["state"]["direct_send"], timeout)
                watcher = asyncio.create_task(sender.watch_disconnect(receive))
                try:
                    await answer(Request(scope, receive), sender)
                finally:
                    watcher.cancel()
                    sender.close()
        except TimeoutError:
            if not timeout.expired():
                raise
            if not self._begun:
                await Response(status_code=CLIENT_CLOSED)(scope, receive, send)

    async def _send_whole(self, request: Request, sender: Sender) -> None:
        async with self._submit(request) as run:
            choices = await run.whole()
        build = partial(self._endpoint.whole, run, choices)
        if not _is_heavy(run, choices):
            response = json_response(build())
            self._begun = True
            await sender.start(response.raw_headers)
            return await sender.write(bytes(response.body), more=False)
        unwritten = pieces(fragments(await offload(build)))
        written, size = deque[bytes](), 0
        while size <= _BUFFERED_BYTES and (piece := await _next_piece(unwritten)):
            written.append(piece)
            size += len(piece)
        headers = [(b"content-type", b"application/json")]
        if size <= _BUFFERED_BYTES:
            headers.append((b"content-length", b"%d" % size))
        self._begun = True
        await sender.start(headers)
        while piece := written.popleft() if written else await _next_piece(unwritten):
            await sender.write(piece)
        await sender.write(b"", more=False)

    async def _send_events(self, request: Request, sender: Sender) -> None:
        last = b""
        try:
            async with self._submit(request) as run:
                self._begun = True
                # The list is copied because middleware adds to it.
                headers = list(_STREAM_HEADERS)
                await sender.start(headers)
                sender.on_lag = run.read_ahead
                # In a task of its own, a token resumes one coroutine instead of every middleware's.
                last = await asyncio.create_task(self._send_deltas(sender, run))
        except Exception as error:
            if not self._begun:
                raise
            if not isinstance(error, LoraplexError):
                logger.exception("A stream failed")
            # The error is sent as an event, because SDKs take a silent close for success.
            last = self._frames(self._failure_events(error_body(as_api_error(error))))
        sender.on_lag = None
        await sender.write(last + self._endpoint.end_of_stream, more=False)

    async def _send_deltas(self, sender: Sender, run: Run) -> bytes:
        """Send events as they come, and return the last ones unsent.

        Those go out with the end of the stream, once the request is recorded.
        """
        while not run.done:
            deltas = await run.next_deltas()
            if _is_heavy(run, deltas):
                # Writing these takes long, however fast the client reads.
                run.read_ahead()
                events = await offload(partial(self._endpoint.events, run, deltas))
                await self._send_in_pieces(sender, events)
                continue
            events = self._endpoint.events(run, deltas)
            if self._repeats_much(run, events):
                run.read_ahead()
                await self._send_in_pieces(sender, events)
                continue
            frames = self._frames(events)
            if run.done:
                return frames
            await sender.write(frames)
        return b""

    async def _send_in_pieces(self, sender: Sender, events: list[Json]) -> None:
        unwritten = pieces(self._frame_fragments(events))
        while piece := await _next_piece(unwritten):
            await sender.write(piece)

    def _frames(self, events: list[Json]) -> bytes:
        return b"".join([b"%b%b\n\n" % (self._prefix(event), encode(event)) for event in events])

    def _frame_fragments(self, events: list[Json]) -> Iterator[bytes]:
        for event in events:
            yield self._prefix(event)
            yield from fragments(event)
            yield b"\n\n"

    def _prefix(self, event: Json) -> bytes:
        """Return what stands before an event's JSON in the stream."""
        return b"data: "

    def _failure_events(self, body: Json) -> list[Json]:
        return [body]

    def _repeats_much(self, run: Run, events: list[Json]) -> bool:
        """Return whether the events repeat so much earlier output that they need a thread."""
        return False

    def _submit(self, request: Request) -> AbstractAsyncContextManager[Run]:
        def keep_ticket(ticket: Ticket) -> None:
            # The middleware writes the request's log line from the ticket.
            request.state.ticket = ticket

        return submit(
            service_of(request),
            self._head,
            self._endpoint.build_job,
            tenant=tenant_of(request),
            arrived=request.state.arrived,
            on_admitted=keep_ticket,
        )


class NamedEventReply(Reply):
    """This reply's events have `event:` lines, and those that end an item repeat all of it."""

    _endpoint: NamedEventEndpoint

    def __init__(self, endpoint: NamedEventEndpoint, head: RequestHead) -> None:
        super().__init__(endpoint, head)

    def _prefix(self, event: Json) -> bytes:
        return b"event: %b\ndata: " % event["type"].encode()

    def _failure_events(self, body: Json) -> list[Json]:
        return self._endpoint.failure_events(body["error"])

    def _repeats_much(self, run: Run, events: list[Json]) -> bool:
        alternatives = run.job.request.sampling.logprobs
        if alternatives is None or run.completion_tokens * (1 + alternatives) <= _INLINE_ENTRIES:
            return False
        return not all(event["type"].endswith(".delta") for event in events)


def json_response(content: Any) -> Response:
    body = content if isinstance(content, bytes) else encode(content)
    return Response(body, media_type="application/json")


def _is_heavy(run: Run, deltas: list[ChoiceDelta]) -> bool:
    """Return whether writing these deltas could take some milliseconds, and so needs a thread."""
    sampling = run.job.request.sampling
    per_token = 1 + max(sampling.logprobs or 0, sampling.prompt_top_logprobs or 0)
    entries = 0
    for delta in deltas:
        entries += (len(delta.tokens) + len(delta.prompt_logprobs)) * per_token
        entries += len(delta.class_logits)
        if delta.first:
            # A first delta may repeat its prompt, as text or ids, which is far less work.
            entries += len(run.job.prompts[run.prompt_index(delta.index)]) // 32
    return entries > _INLINE_ENTRIES


async def _next_piece(unwritten: Iterator[bytes]) -> bytes:
    """Write the next piece of a large answer. It is empty after the last one."""
    return await offload_piece(lambda: next(unwritten, b""))
