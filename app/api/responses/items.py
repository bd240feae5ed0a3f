"""These are the items of a response's `output`. Each writes the events of its own life cycle."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from app.api.call_ids import new_call_id
from app.api.responses.logprobs import TextLogprobs
from app.api.responses.tools import custom_input
from app.api.schemas.base import Json

Status = Literal["in_progress", "completed", "incomplete"]


class OutputItem(ABC):
    """An item is opened, gets its text in pieces, and is closed."""

    id_prefix: str

    def __init__(self, index: int) -> None:
        self.status: Status = "in_progress"
        self._id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._index = index
        self._pieces: list[str] = []

    def open(self) -> list[Json]:
        return [self._item_event("response.output_item.added"), *self._opening_events()]

    @abstractmethod
    def add(self, text: str) -> list[Json]:
        """Add a piece of text. The work must not depend on how much text there is already."""

    def close(self, status: Status) -> list[Json]:
        self.status = status
        return [*self._closing_events(), self._item_event("response.output_item.done")]

    def as_json(self) -> Json:
        return {"id": self._id, **self._fields(), "status": self.status}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def _fields(self) -> Json:
        """Return the item's `type`, and the fields that go with it."""

    def _opening_events(self) -> list[Json]:
        return []

    @abstractmethod
    def _closing_events(self) -> list[Json]:
        """Return the events that repeat the whole text."""

    def _item_event(self, kind: str) -> Json:
        return {"type": kind, "output_index": self._index, "item": self.as_json()}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "item_id": self._id, "output_index": self._index, **fields}


class _TextItem(OutputItem):
    """This item holds its text in one content part, which has events of its own."""

    @abstractmethod
    def _part(self) -> Json: ...

    def _content(self) -> list[Json]:
        # The part is announced after the item, so a newly opened item has none.
        return [] if self.status == "in_progress" else [self._part()]

    def _opening_events(self) -> list[Json]:
        return [self._part_event("response.content_part.added")]

    def _part_event(self, kind: str) -> Json:
        return self._event(kind, content_index=0, part=self._part())


class ReasoningItem(_TextItem):
    id_prefix = "rs"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("response.reasoning_text.delta", content_index=0, delta=text)]

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}

    def _closing_events(self) -> list[Json]:
        done = self._event("response.reasoning_text.done", content_index=0, text=self._text)
        return [done, self._part_event("response.content_part.done")]


class MessageItem(_TextItem):
    id_prefix = "msg"

    def __init__(self, index: int, logprobs: TextLogprobs | None) -> None:
        super().__init__(index)
        self.phase: Literal["commentary", "final_answer"] | None = None
        """This is known only when the message ends, since a call may follow it."""
        self.logprobs = logprobs
        self._tokens = range(0)
        """These are the places of the message's tokens among all those of the reply."""

    def add(self, text: str) -> list[Json]:
        entries: Iterable[Json] = ()
        if self.logprobs:
            tokens = self.logprobs.locate(text, starts_message=not self._pieces)
            self._tokens = range(self._tokens.start, tokens.stop) if self._pieces else tokens
            entries = self.logprobs.entries(tokens)
        self._pieces.append(text)
        kind = "response.output_text.delta"
        return [self._event(kind, content_index=0, delta=text, logprobs=entries)]

    def _fields(self) -> Json:
        fields: Json = {"type": "message", "role": "assistant", "content": self._content()}
        if self.phase:
            fields["phase"] = self.phase
        return fields

    def _part(self) -> Json:
        entries = self._entries()
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": entries}

    def _closing_events(self) -> list[Json]:
        kind = "response.output_text.done"
        done = self._event(kind, content_index=0, text=self._text, logprobs=self._entries())
        return [done, self._part_event("response.content_part.done")]

    def _entries(self) -> Iterable[Json]:
        return self.logprobs.entries(self._tokens) if self.logprobs else ()


class _CallItem(OutputItem):
    """The text of a call is its arguments, in JSON."""

    def __init__(self, index: int, namespace: str, name: str) -> None:
        super().__init__(index)
        self._call: Json = {"call_id": new_call_id(), "name": name}
        if namespace:
            self._call["namespace"] = namespace


class FunctionCallItem(_CallItem):
    id_prefix = "fc"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("response.function_call_arguments.delta", delta=text)]

    def _fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self._text}

    def _closing_events(self) -> list[Json]:
        kind = "response.function_call_arguments.done"
        return [self._event(kind, name=self._call["name"], arguments=self._text)]


class CustomCallItem(_CallItem):
    """Its input is taken out of the arguments once they are complete."""

    id_prefix = "ctc"

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": custom_input(self._text)}

    def _closing_events(self) -> list[Json]:
        text = custom_input(self._text)
        return [
            self._event("response.custom_tool_call_input.delta", delta=text),
            self._event("response.custom_tool_call_input.done", input=text),
        ]
