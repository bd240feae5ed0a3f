"""This module reads values as JSON, Python and Gemma spell them, in any mixture.

Models do mix them, as in `['a', true]`. Python's own parser would also refuse an argument named
`from`, and a tool named `get-time`.
"""

import json
import re
from typing import Any

from app.generation.chat.call_formats.cursor import Cursor

GEMMA_QUOTE = '<|"|>'

_STRING = re.compile(
    r"""
      "{3}(?:\\.|[^\\])*?"{3} | '{3}(?:\\.|[^\\])*?'{3}
    | "(?:\\.|[^"\\])*+"      | '(?:\\.|[^'\\])*+'
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"} | {c: c for c in "\\/'\""}
_SCALAR = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile(r"[^:=,{}()]+")


def read_value(cursor: Cursor) -> Any:
    if cursor.take("{"):
        return read_members(cursor, ":", "}")
    for opening, closing in ("[]", "()"):
        if cursor.take(opening):
            items = []
            while not cursor.take(closing):
                items.append(read_value(cursor))
                _skip_comma(cursor, closing)
            return items
    if _sees_string(cursor):
        return _read_string(cursor)
    word = cursor.match(_SCALAR)
    return json.loads(_PYTHON_WORDS.get(word, word))


def read_members(cursor: Cursor, sign: str, closing: str) -> dict[str, Any]:
    """Read keys and values with `sign` between them, up to and including the closing bracket."""
    members = {}
    while not cursor.take(closing):
        key = _read_string(cursor) if _sees_string(cursor) else cursor.match(_BARE_KEY).rstrip()
        cursor.expect(sign)
        members[key] = read_value(cursor)
        _skip_comma(cursor, closing)
    return members


def _skip_comma(cursor: Cursor, closing: str) -> None:
    if not cursor.sees(closing):
        cursor.expect(",")


def _sees_string(cursor: Cursor) -> bool:
    return any(map(cursor.sees, (GEMMA_QUOTE, '"', "'")))


def _read_string(cursor: Cursor) -> str:
    if cursor.take(GEMMA_QUOTE):
        return cursor.until(GEMMA_QUOTE)
    quoted = cursor.match(_STRING)
    quotes = 3 if len(quoted) >= 6 and quoted.startswith(quoted[0] * 3) else 1
    text = _ESCAPE.sub(_unescape, quoted[quotes:-quotes])
    # This joins the two halves in which JSON escapes a character such as an emoji.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def _unescape(escape: re.Match[str]) -> str:
    if digits := escape[1] or escape[2] or escape[3]:
        return chr(int(digits, 16))
    # As in Python, an unknown escape such as a regex's `\d` stays as it is.
    return _ESCAPED.get(escape[4], escape[0])
