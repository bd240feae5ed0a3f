"""This module stores many tokens' log-probabilities in flat arrays.

As `Logprobs` objects they take ten times the memory, and millions of them stall the event loop
whenever they are made, visited by the garbage collector or freed.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, overload

from engines.protocol import Logprobs


class PackedLogprobs(Sequence[Logprobs]):
    """This reads as a list of `Logprobs` does, but makes each object when it is asked for."""

    def __init__(self, scores: Iterable[Logprobs] = ()) -> None:
        self._logprobs = array("d")
        self._ranks = array("i")
        """This stays empty if the tokens have no ranks. Either all have one, or none."""
        self._top_ends = array("q")
        """Each of these says where a token's alternatives end in the two arrays below."""
        self._top_tokens = array("i")
        self._top_logprobs = array("d")
        self.extend(scores)

    @classmethod
    def from_buffers(cls, buffers: Iterable[bytes | memoryview]) -> Self:
        """Rebuild what `to_buffers` returned, in another process of the same machine."""
        packed = cls()
        for values, buffer in zip(packed._arrays(), buffers, strict=True):
            values.frombytes(buffer)
        return packed

    def to_buffers(self) -> list[memoryview]:
        """Return views of the arrays. Nothing can be added while those views exist."""
        return [memoryview(values).cast("B") for values in self._arrays()]

    def extend(self, scores: Iterable[Logprobs]) -> None:
        for score in scores:
            self._logprobs.append(score.logprob)
            if score.rank:
                self._ranks.append(score.rank)
            if score.top:
                tokens, logprobs = zip(*score.top, strict=True)
                self._top_tokens.extend(tokens)
                self._top_logprobs.extend(logprobs)
            self._top_ends.append(len(self._top_tokens))

    def __len__(self) -> int:
        return len(self._logprobs)

    def __iter__(self) -> Iterator[Logprobs]:
        return map(self._at, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Logprobs: ...

    @overload
    def __getitem__(self, index: slice) -> list[Logprobs]: ...

    def __getitem__(self, index: int | slice) -> Logprobs | list[Logprobs]:
        chosen = range(len(self))[index]
        return self._at(chosen) if isinstance(chosen, int) else list(map(self._at, chosen))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedLogprobs) and list(self) == list(other)

    def _at(self, index: int) -> Logprobs:
        top = slice(self._top_ends[index - 1] if index else 0, self._top_ends[index])
        pairs = zip(self._top_tokens[top], self._top_logprobs[top], strict=True)
        rank = self._ranks[index] if self._ranks else None
        return Logprobs(self._logprobs[index], list(pairs), rank)

    def _arrays(self) -> "list[array[int] | array[float]]":
        return [self._logprobs, self._ranks, self._top_ends, self._top_tokens, self._top_logprobs]
