"""This module parses JSON of any size up to the body's limit, without holding the GIL for long.

A parser in C holds the GIL until it returns, even in a thread. So what would make one call slow
is counted first and refused, except for token ids, which are parsed a piece at a time. Even
`bytes.replace` and `bytes.translate` take 50 ms for a whole body, so they get pieces too.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec

from app.api import limits
from app.errors import ApiError

_TOKEN_ID_FIELDS = ("prompt", "tokens")
_PIECE_BYTES = 32 * 2**10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))


def parse_json(raw: bytes | bytearray) -> Any:
    """Return the value, or raise an `ApiError`. Very many token ids come as an `array`."""
    values, parts = 0, bytearray()
    for marks in _structural_marks(raw):
        values += marks.count(b",")
        parts += marks.translate(None, b",")
        if len(parts) > 2 * limits.JSON_PARTS:
            break
    _check_parts(parts)
    try:
        if values <= limits.JSON_VALUES:
            return msgspec.json.decode(raw)
        return _parse_with_token_ids(raw, values)
    except (msgspec.MsgspecError, ValueError) as error:
        raise ApiError(f"The body is not valid UTF-8 JSON: {error}", code="invalid_json") from None


def _pieces(text: bytes | bytearray | msgspec.Raw) -> Iterator[bytes]:
    view = memoryview(text)
    for start in range(0, len(view), _PIECE_BYTES):
        yield bytes(view[start : start + _PIECE_BYTES])


def _structural_marks(raw: bytes | bytearray) -> Iterator[bytes]:
    """Yield the brackets, colons and commas that lie outside strings, for one piece at a time."""
    in_string, escape = False, b""
    for piece in _pieces(raw):
        # Once the escapes are gone, every quote opens or closes a string.
        piece = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        # Most strings are now empty, and dropping those keeps the split below short.
        stretches = piece.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        yield b"".join(stretches[1::2] if in_string else stretches[::2])
        if len(stretches) % 2 == 0:
            in_string = not in_string


def _check_parts(marks: bytearray) -> None:
    """Refuse JSON that has too many parts or is nested too deeply, from its brackets and colons."""
    # Each object and array has two marks, and each key has one.
    if len(marks) > 2 * limits.JSON_PARTS or len(marks.translate(None, b"]}")) > limits.JSON_PARTS:
        raise ApiError(
            f"The body has more than {limits.JSON_PARTS} objects, arrays and keys. "
            "Split the request."
        )
    brackets = marks.translate(None, b":")
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > limits.JSON_DEPTH:
        raise ApiError(f"The body is nested more than {limits.JSON_DEPTH} deep. Flatten it.")


def _parse_with_token_ids(raw: bytes | bytearray, values: int) -> dict[str, Any]:
    """Parse an object that is within the limit on values only if its token ids are left out."""
    fields: dict[str, msgspec.Raw] = {}
    with suppress(msgspec.ValidationError):
        # This checks the syntax of the whole, but makes no objects of the fields' values.
        fields = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    parsed: dict[str, Any] = {}
    for name in fields.keys() & _TOKEN_ID_FIELDS:
        text = b"".join(piece.translate(None, b" \t\r\n") for piece in _pieces(fields[name]))
        # Anything but token ids stays in `fields`, and counts.
        with suppress(msgspec.MsgspecError, ValueError, OverflowError):
            if text.startswith(b"[[") and text.endswith(b"]]"):
                parsed[name] = [_token_ids(row) for row in text[2:-2].split(b"],[")]
            elif text.startswith(b"["):
                parsed[name] = _token_ids(text[1:-1])
        if name in parsed:
            del fields[name]
            values -= text.count(b",")
    if values > limits.JSON_VALUES:
        raise ApiError(
            f"The body has more than {limits.JSON_VALUES} values that are not token ids. "
            "Split the request."
        )
    return parsed | {name: msgspec.json.decode(text) for name, text in fields.items()}


def _token_ids(text: bytes) -> "array[int]":
    """Parse integers between commas. An array of them costs the garbage collector nothing."""
    ids, start = array("i"), 0
    while start < len(text):
        end = text.find(b",", start + _PIECE_BYTES)
        if end < 0:
            end = len(text)
        ids.fromlist(msgspec.json.decode(b"[%b]" % text[start:end], type=list[int]))
        start = end + 1
    return ids
