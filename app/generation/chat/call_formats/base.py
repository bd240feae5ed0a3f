"""A call format is one way in which models are trained to write tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Call, Tool

Function = Mapping[str, Any]
"""A past call has a `name` and `arguments`, as chat templates take it."""


class CallFormat(ABC):
    """A format writes, reads and constrains blocks: an opening tag, a body and a closing tag."""

    opening = ""
    closing = ""
    bare = ""
    """At the start of an answer, a body that begins with this character needs no opening tag."""
    inner_tags: tuple[str, ...] = ()
    """These tags inside a body may be special tokens, which the parser must see."""
    separator = ""
    """This stands between two blocks."""
    trailer = ""
    """A model may write this after any block, the last one too."""
    one_block = False
    """This is true if all of a reply's calls are in one block."""
    takes_json = True
    """This is true if the arguments are written as one JSON object."""

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, *self.inner_tags)))

    def write(self, calls: Sequence[Function]) -> str:
        """Return the calls as a model would write them."""
        blocks = [calls] if self.one_block else [[call] for call in calls]
        opening = "" if self.bare else self.opening
        texts = [opening + self.write_body(block) + self.closing for block in blocks]
        return (self.separator or self.trailer).join(texts)

    def after_opening(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Return the rule for all that follows a reply's first opening tag."""
        trailer = f"{literal(self.trailer)}?" if self.trailer else ""
        body = self.body_rule(lark, tools, parallel=parallel)
        block = lark.rule(f"{body} {lark.tag(self.closing)} {trailer}")
        if self.one_block or not parallel:
            return block
        return lark.rule(f"{block} ({literal(self.separator)} {lark.tag(self.opening)} {block})*")

    @abstractmethod
    def write_body(self, calls: Sequence[Function]) -> str: ...

    @abstractmethod
    def read_body(self, cursor: Cursor, tools: Mapping[str, Tool]) -> list[Call]:
        """Read a body and move the cursor past it, or raise `ValueError`."""

    @abstractmethod
    def body_rule(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Return the rule for a body with valid calls to these tools."""
