"""This module decodes tokens one at a time into whole characters, and matches stop strings."""

import codecs
from collections.abc import Sequence

from app.generation.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_TAIL = 8
"""The detokenizer reads this many of the context's last tokens. A character spans at most four."""


class Detokenizer:
    """A detokenizer gives the text that each token adds after `context`, or none for `hidden` ones.

    This works on the tokens' bytes. tokenizers' DecodeStream raises when a run of fallback bytes
    turns out not to be UTF-8, and repeats the context when that ends within a character.
    """

    def __init__(
        self, tokenizer: Tokenizer, hidden: frozenset[int], context: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._decode = _Utf8Decoder("replace").decode
        tail = [token for token in context[-_TAIL:] if token not in hidden]
        self._decode(b"".join(map(tokenizer.token_bytes, tail)))
        self._at_start = not tail and len(context) <= _TAIL

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        text = self._decode(self._tokenizer.token_bytes(token))
        if self._at_start:
            self._at_start = False
            # SentencePiece puts a space before a text's first word, and drops it in decoding.
            if not self._tokenizer.decode([token]).startswith(" "):
                return text.removeprefix(" ")
        return text


class StopStrings:
    """This filter holds text back until it can no longer be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self.stopped = False
        self.found: str | None = None
        """This is the stop string, once `stopped` is true."""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._keep = keep
        self._held = ""

    def push(self, text: str, *, armed: bool = True) -> str:
        """Return the text that can be shown now.

        Stop strings are ignored unless `armed` is true.
        """
        seen, text = len(self._held), self._held + text
        if armed:
            spans = [
                (start + len(stop), start)
                for stop in self._stops
                if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
            ]
            if spans:
                # The match that ends first wins, so the cut does not depend on token boundaries.
                end, start = min(spans)
                self.stopped, self.found, self._held = True, text[start:end], ""
                return text[: end if self._keep else start]
        cut = self._first_open_match(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return the text that was held back. Call this when the choice ends."""
        held, self._held = self._held, ""
        return held

    def _first_open_match(self, text: str) -> int:
        """Return where the longest suffix that could begin a stop string starts."""
        for start, letter in enumerate(text):
            if letter in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
