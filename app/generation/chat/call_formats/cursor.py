"""A cursor reads a finished text from left to right. It raises `ValueError` at a mismatch."""

import json
import re
from typing import Any

_SPACE = re.compile(r"\s*")
# Models write raw line breaks inside strings, which only a lax decoder takes.
_DECODER = json.JSONDecoder(strict=False)


class Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self.at = at

    @property
    def at_end(self) -> bool:
        return self._next() == len(self.text)

    def sees(self, word: str) -> bool:
        """Return whether the word comes next, after any whitespace."""
        return self.text.startswith(word, self._next())

    def take(self, word: str) -> bool:
        """Move past the word if it comes next, and return whether it did."""
        found = self.sees(word)
        if found:
            self.at = self._next() + len(word)
        return found

    def expect(self, word: str) -> None:
        if not self.take(word):
            raise ValueError(f"{word} is missing")

    def match(self, pattern: re.Pattern[str]) -> str:
        """Return the text that the pattern matches next, after any whitespace."""
        found = pattern.match(self.text, self._next())
        if not found:
            raise ValueError(f"Nothing matches {pattern.pattern}")
        self.at = found.end()
        return found[0]

    def until(self, tag: str) -> str:
        """Return the text up to the tag, with its whitespace, and move past the tag."""
        start, end = self.at, self.text.index(tag, self.at)
        self.at = end + len(tag)
        return self.text[start:end]

    def json(self) -> tuple[Any, str]:
        """Return the next JSON value, and its text."""
        start = self._next()
        value, self.at = _DECODER.raw_decode(self.text, start)
        return value, self.text[start : self.at]

    def _next(self) -> int:
        space = _SPACE.match(self.text, self.at)
        assert space, "the pattern matches an empty text too"
        return space.end()
