"""This module turns the parts of a reply into a response's output items, and their events."""

from app.api.responses.items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    Status,
)
from app.api.responses.logprobs import TextLogprobs
from app.api.schemas.base import Json
from app.api.schemas.response_tools import CustomTool, flattened, full_name
from app.api.schemas.responses import ResponseBody
from app.generation.chat.parts import Part
from app.generation.chat.reply import ReplyParser
from app.generation.job import ChoiceDelta


class Output:
    """Only the last item is open. A part of another kind closes it, and opens the next."""

    def __init__(
        self, body: ResponseBody, parser: ReplyParser, logprobs: TextLogprobs | None
    ) -> None:
        self.status: Status = "in_progress"
        self.stop_reason: str | int | None = None
        self._parser = parser
        self._logprobs = logprobs
        self._include_reasoning = body.include_reasoning
        self._tools = {
            full_name(namespace, tool.name): (namespace, tool)
            for namespace, tool in flattened(body.tools)
        }
        self._items: list[OutputItem] = []
        self._has_calls = False
        self._open_kind: str | None = None
        """The open item takes the parts of this kind."""

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens

    def push(self, delta: ChoiceDelta) -> list[Json]:
        """Read the reply's next delta, and return the events that it causes."""
        events: list[Json] = []
        for piece in self._logprobs.split(delta) if self._logprobs else (delta,):
            for part in self._parser.push(piece):
                events += self._add(part)
        if delta.finish_reason:
            self.stop_reason = delta.stop_reason
            events += self._finish("incomplete" if delta.finish_reason == "length" else "completed")
        return events

    def abandon(self) -> None:
        """Leave the items as a failed response shows them: without log-probabilities."""
        for item in self._items:
            if item.status == "in_progress":
                item.status = "incomplete"
            if isinstance(item, MessageItem):
                item.logprobs = None

    def as_json(self) -> list[Json]:
        return [item.as_json() for item in self._items]

    def _add(self, part: Part) -> list[Json]:
        if part.kind == self._open_kind:
            return self._items[-1].add(part.text)
        index = len(self._items)
        if part.kind == "call":
            self._has_calls = True
            namespace, tool = self._tools[part.text]
            call = CustomCallItem if isinstance(tool, CustomTool) else FunctionCallItem
            return self._open(call(index, namespace, tool.name), "arguments")
        item: OutputItem
        if part.kind == "content":
            item = MessageItem(index, self._logprobs)
        elif self._include_reasoning:
            item = ReasoningItem(index)
        else:
            return []
        return self._open(item, part.kind) + item.add(part.text)

    def _open(self, item: OutputItem, kind: str) -> list[Json]:
        events = self._close("completed")
        self._items.append(item)
        self._open_kind = kind
        return events + item.open()

    def _close(self, status: Status) -> list[Json]:
        if not self._items:
            return []
        item = self._items[-1]
        if isinstance(item, MessageItem) and status == "completed":
            item.phase = "commentary" if self._has_calls else "final_answer"
        return item.close(status)

    def _finish(self, status: Status) -> list[Json]:
        self.status = status
        events = []
        if status == "completed" and self._open_kind in (None, "reasoning"):
            # Agents take a response with neither a message nor a call as a reason to ask again.
            events = self._open(MessageItem(len(self._items), None), "content")
        return events + self._close(status)
