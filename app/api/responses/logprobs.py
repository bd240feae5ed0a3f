"""This module finds the log-probabilities that belong to a message's text.

A response has no place for those of reasoning, of calls, or of the tags around them. The reply's
parser returns only text, so it is given one token at a time, and its text is traced back to them.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

from app.api.schemas.base import Json
from app.generation.job import ChoiceDelta
from engines.packed_logprobs import PackedLogprobs
from engines.protocol import Logprobs


class TextLogprobs:
    """This holds a reply's tokens with their log-probabilities. `hidden` ones add no text."""

    def __init__(self, entry: Callable[[int, Logprobs], Json], hidden: frozenset[int]) -> None:
        self._entry = entry
        self._hidden = hidden
        self._tokens = array("q")
        self._offsets = array("q")
        self._scores = PackedLogprobs()
        self._pieces: list[str] = []
        """This is the reply's text so far, with its tags."""
        self._length = 0
        self._located_chars = 0
        self._located_tokens = 0

    def split(self, delta: ChoiceDelta) -> Iterator[ChoiceDelta]:
        """Record the delta, and yield it as one delta for each token. Parse each as it comes."""
        self._tokens += delta.tokens
        self._offsets += delta.offsets
        self._scores.extend(delta.logprobs)
        # Text that may begin a stop string comes later than its tokens, so a cut can be negative.
        cuts = [0, *(max(0, offset - self._length) for offset in delta.offsets[1:])]
        cuts.append(len(delta.text))
        count = len(cuts) - 1
        for i in range(count):
            text = delta.text[cuts[i] : cuts[i + 1]]
            self._pieces.append(text)
            self._length += len(text)
            yield ChoiceDelta(
                delta.index,
                first=delta.first and i == 0,
                text=text,
                tokens=delta.tokens[i : i + 1],
                offsets=delta.offsets[i : i + 1],
                finish_reason=delta.finish_reason if i == count - 1 else None,
            )

    def locate(self, text: str, *, starts_message: bool) -> range:
        """Return the places of the tokens that wrote this next piece of a message."""
        start, first = self._located_chars, self._located_tokens
        if starts_message:
            # The parser returns text as soon as it can, so this is the latest occurrence.
            start = max(start, "".join(self._pieces).rfind(text, start))
            # The tokens of one character share an offset.
            first_offset = self._offsets[bisect_right(self._offsets, start) - 1]
            first = max(first, bisect_left(self._offsets, first_offset))
        self._located_chars = start + len(text)
        self._located_tokens = bisect_left(self._offsets, self._located_chars, first)
        return range(first, self._located_tokens)

    def entries(self, places: range) -> Iterator[Json]:
        """Yield the entries one by one, so that each is made only as it is written."""
        for place in places:
            token = self._tokens[place]
            if token not in self._hidden:
                yield self._entry(token, self._scores[place])
