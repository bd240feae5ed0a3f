"""This module splits one choice's reply into reasoning, content and tool calls."""

from app.generation.chat.calls import CallParser
from app.generation.chat.parts import Part
from app.generation.job import ChoiceDelta


class ReplyParser:
    def __init__(self, calls: CallParser | None) -> None:
        self.reasoning_tokens = 0
        self._calls = calls

    @property
    def call_count(self) -> int:
        return self._calls.count if self._calls else 0

    def push(self, delta: ChoiceDelta) -> list[Part]:
        """Read a choice's next delta, and return the parts that are now certain. None is empty."""
        if not self._calls:
            return [Part("content", delta.text)] if delta.text else []
        parsed = self._calls.push(delta.text, last=delta.finish_reason is not None)
        parts = [Part("content", parsed.content)] if parsed.content else []
        for call in parsed.calls:
            if call.name is not None:
                parts.append(Part("call", call.name))
            if call.arguments:
                parts.append(Part("arguments", call.arguments))
        return parts
