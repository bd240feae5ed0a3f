"""This module bounds what one HTTP connection can cost: its headers, and its time to send or read.

uvicorn limits none of these, so its protocol class is extended here.
"""

import asyncio
import time
from http import HTTPStatus
from typing import Any, Literal, Protocol

import msgspec
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.api import limits
from app.api.content_length import declared_length
from app.api.errors import error_body
from app.errors import ApiError

Phase = Literal["idle", "receiving", "answering"]

_SLICE_BYTES = 4096
"""The parser gets this much at a time, and the limits are checked in between."""
_TURN_SECONDS = 0.001
"""Input that takes longer to parse, such as very many tiny chunks, waits for the next turn."""
_CHUNK_FRAME_BYTES = 16
"""This much of each chunk's size line is not counted as headers."""
_CHECKS_PER_DEADLINE = 9
_GIVE_WAY_SECONDS = 0.01
"""A TLS connection that gives way has this long to write its last bytes to the socket."""
_SHUTDOWN_SECONDS = 1.0
"""An idle TLS connection has this long to close when the server stops."""


class Owner(Protocol):
    """The owner keeps track of all connections."""

    def moved(self, connection: "Connection", phase: Phase | None) -> None:
        """Note that the connection has entered a phase. None means that it has closed."""

    def refusal(self) -> ApiError | None:
        """Return an error if there is no room to answer one more request."""


class _Flow(FlowControl):
    """This also holds what was read but not yet parsed, and reads no more while that is much."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__(transport)
        self.unparsed = bytearray()

    def resume_reading(self) -> None:
        if len(self.unparsed) <= HIGH_WATER_LIMIT:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, owner: Owner, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._owner = owner
        self._phase: Phase | None = None
        self._in_request = False
        """This is true from a request's first byte to its last."""
        self._refused = False
        self._header_bytes = 0
        self._body_bytes_left = 0
        """These bytes of a body with a declared length have yet to be parsed."""
        self._client_deadline = 0.0
        self._unsent = 0
        self._last_read_by_client = 0.0
        self._next_parse: asyncio.Handle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._update_phase()
        self._check_deadlines()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._next_check.cancel()
        self.flow.unparsed.clear()
        self._owner.moved(self, None)

    def give_way(self, error: ApiError) -> None:
        """Close now, to free the descriptor. A client that awaits an answer gets `error`."""
        if self.transport.get_write_buffer_size():
            self.transport.abort()
            return
        if self._in_request or self.cycle is None:
            self._refuse(error)
        self.transport.close()
        self._limit_tls_close(_GIVE_WAY_SECONDS)

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():
            self._limit_tls_close(_SHUTDOWN_SECONDS)

    def data_received(self, data: bytes) -> None:
        if not self._refused:
            self.flow.unparsed += data
            if self._next_parse is None:
                self._parse()
            elif len(self.flow.unparsed) > HIGH_WATER_LIMIT:
                self.flow.pause_reading()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        self._client_deadline = time.monotonic() + limits.REQUEST_SECONDS

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._body_bytes_left = declared_length(self.headers)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._body_bytes_left -= len(body)
        self._header_bytes -= len(body) + _CHUNK_FRAME_BYTES
        # The rest of a body that has been refused is thrown away, and earns no time.
        if not self.cycle.response_complete:
            earned = self._client_deadline + len(body) / limits.UPLOAD_BYTES_PER_SECOND
            self._client_deadline = min(earned, time.monotonic() + limits.REQUEST_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_request = False
        self._header_bytes = self._body_bytes_left = 0
        if self._phase != "answering" and (refusal := self._owner.refusal()):
            # `read_body` raises this. Routes without a body, such as /health, end at once anyway.
            self.scope["state"]["refusal"] = refusal
            self.cycle.keep_alive = False

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.transport.is_closing():
            self._update_phase()
            if self.flow.unparsed and self._next_parse is None:
                self._next_parse = self.loop.call_soon(self._parse)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._last_read_by_client = time.monotonic()

    def _parse(self) -> None:
        """Parse what has arrived. A pipelined request waits until the one before is answered."""
        self._next_parse = None
        unparsed, stop = self.flow.unparsed, time.monotonic() + _TURN_SECONDS
        while unparsed and self._phase != "answering" and not self.transport.is_closing():
            if time.monotonic() > stop:
                self._next_parse = self.loop.call_soon(self._parse)
                break
            # What is known to be body costs the parser nothing, so it needs no slices.
            size = max(_SLICE_BYTES, self._body_bytes_left)
            piece = bytes(unparsed[:size])
            del unparsed[:size]
            # The parser reports no header until it ends, so all bytes count, and `on_body` takes
            # the body's off again.
            self._header_bytes += len(piece)
            super().data_received(piece)
            self._header_bytes = max(self._header_bytes, 0)
            self._update_phase()
            if self._has_too_many_headers():
                self._refuse(_headers_too_large())
        if self.transport.is_closing():
            return
        if len(unparsed) > HIGH_WATER_LIMIT:
            self.flow.pause_reading()
        elif self.flow.read_paused and not self._has_unread_body():
            self.flow.resume_reading()

    def _has_too_many_headers(self) -> bool:
        if self._phase == "answering":
            return False
        fields = len(self.headers) if self._in_request else 0
        return self._header_bytes > limits.HEADER_BYTES or fields > limits.HEADER_FIELDS

    def _has_unread_body(self) -> bool:
        """Return whether the route has yet to take much of the body that was parsed."""
        if self.cycle is None or self.cycle.response_complete or self._refused:
            return False
        return len(self.cycle.body) > HIGH_WATER_LIMIT

    def _update_phase(self) -> None:
        cycle = self.cycle
        phase: Phase = "receiving" if self._in_request else "idle"
        if self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete):
            phase = "answering"
        if phase != self._phase:
            self._phase = phase
            self._owner.moved(self, phase)
            between_requests = phase == "idle" and cycle is not None
            seconds = self.timeout_keep_alive if between_requests else limits.REQUEST_SECONDS
            self._client_deadline = time.monotonic() + seconds

    def _check_deadlines(self) -> None:
        """Drop a client that is too slow. This repeats, which is cheaper than a timer a request."""
        now = time.monotonic()
        interval = limits.REQUEST_SECONDS / _CHECKS_PER_DEADLINE
        self._next_check = self.loop.call_later(interval, self._check_deadlines)
        unsent = self.transport.get_write_buffer_size()
        if unsent == 0 or unsent != self._unsent:
            self._unsent, self._last_read_by_client = unsent, now
        if now - self._last_read_by_client > limits.STALLED_READER_SECONDS:
            # `close` would wait for ever to send what is buffered.
            self.transport.abort()
        elif self._phase == "answering" or self.flow.read_paused:
            # It is the server's turn, so this time does not count against the client.
            self._client_deadline += interval
        elif now > self._client_deadline:
            if self._in_request:
                self._refuse(_too_slow())
            self.transport.close()

    def _refuse(self, error: ApiError) -> None:
        """Answer the request that is arriving with `error`, and throw away all further input.

        The socket stays open until the client closes it or its deadline passes. Closing it with
        input unread would reset it, and the client could lose the answer.
        """
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        self.flow.unparsed.clear()
        # A request has a cycle only once its head is complete.
        cycle = self.cycle if self.cycle and self.cycle.scope is self.scope else None
        if cycle is None or not cycle.response_started:
            self.transport.write(_response(error))
        if cycle is not None:
            cycle.disconnected = True
            cycle.message_event.set()
        # TLS cannot close one direction alone. The answer's length tells the client where it ends.
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _limit_tls_close(self, seconds: float) -> None:
        """Closing TLS waits for the client to confirm, which one that is not reading never does."""
        if self.scheme == "https":
            self.loop.call_later(seconds, self.transport.abort)


def _response(error: ApiError) -> bytes:
    body = msgspec.json.encode(error_body(error))
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    headers |= {"Connection": "close", **(error.headers or {})}
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
    lines += [f"{name.lower()}: {value}" for name, value in headers.items()]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def _headers_too_large() -> ApiError:
    return ApiError(
        "The URL, headers, chunk extensions and trailers are over the limit of "
        f"{limits.HEADER_BYTES >> 10} KiB and {limits.HEADER_FIELDS} fields. Send fewer.",
        status=431,
        code="headers_too_large",
    )


def _too_slow() -> ApiError:
    return ApiError(
        f"The request stalled for {limits.REQUEST_SECONDS:g} s, or arrived at under "
        f"{limits.UPLOAD_BYTES_PER_SECOND} bytes a second. Send it again.",
        status=408,
        code="request_timeout",
    )
