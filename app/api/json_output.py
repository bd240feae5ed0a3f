"""This module writes JSON, at once or in pieces. In both, an iterator or `array` is a JSON array.

A route gives a long array as an iterator, so that its items never all exist as objects.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

PIECE_BYTES = 128 * 2**10

_ITEMS_PER_CALL = 128


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Iterator | array):
        return list(value)
    raise NotImplementedError


encode = msgspec.json.Encoder(enc_hook=_as_list).encode


def fragments(value: Any) -> Iterator[bytes]:
    """Yield the bytes of `encode(value)`, doing only a little work for each fragment."""
    if isinstance(value, dict) and value:
        for index, (key, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from fragments(member)
        yield b"}"
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        # Each of these items, such as a choice, can be large itself.
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from fragments(item)
        yield b"]"
    elif isinstance(value, list | Iterator | array):
        yield b"["
        items, separator = iter(value), b""
        while batch := list(islice(items, _ITEMS_PER_CALL)):
            yield separator + encode(batch)[1:-1]
            separator = b","
        yield b"]"
    else:
        yield encode(value)


def pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Join short fragments into pieces of about `PIECE_BYTES`. No piece is empty."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)
