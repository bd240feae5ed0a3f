"""This module splits one choice's reply into reasoning, content and tool calls."""

from array import array
from bisect import bisect_left

from app.generation.chat.calls import CallParser
from app.generation.chat.parts import Kind, Part
from app.generation.chat.thinking import ThinkingSplitter
from app.generation.job import ChoiceDelta


class ReplyParser:
    """Calls are looked for only in the answer, so one that a model drafts in thought is none."""

    def __init__(
        self, thinking: ThinkingSplitter | None, calls: CallParser | None, *, separate: bool
    ) -> None:
        self._thinking = thinking
        self._calls = calls
        self._thought_kind: Kind = "reasoning" if separate else "content"
        self._offsets = array("q")
        """These say where each token starts in the reply's text, until the answer begins."""

    @property
    def call_count(self) -> int:
        return self._calls.count if self._calls else 0

    @property
    def reasoning_tokens(self) -> int:
        """Count the tokens that start between the thought's tags."""
        if not self._thinking or not self._thinking.span:
            return 0
        start, end = self._thinking.span
        after = len(self._offsets) if end is None else bisect_left(self._offsets, end)
        return after - bisect_left(self._offsets, start)

    def push(self, delta: ChoiceDelta) -> list[Part]:
        """Read a choice's next delta, and return the parts that are now certain. None is empty."""
        text, last, thinking = delta.text, delta.finish_reason is not None, self._thinking
        thought = ""
        if thinking and thinking.stage != "answer":
            self._offsets += delta.offsets
            thought, text = thinking.push(text, last=last)
        if self._calls and (text or last):
            parts = self._calls.push(text, last=last)
        else:
            parts = [Part("content", text)] if text else []
        return [Part(self._thought_kind, thought), *parts] if thought else parts
