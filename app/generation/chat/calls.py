"""This module splits an answer into content and tool calls while it is being generated.

A call is returned only once it is complete, so its arguments are always valid JSON. Whatever is no
complete call to a known tool is content, exactly as it was written. The result does not depend on
how the text is cut into pieces.
"""

from collections.abc import Mapping

from app.generation.chat.call_formats.base import CallFormat
from app.generation.chat.call_formats.cursor import Cursor
from app.generation.chat.parts import Part
from app.generation.chat.tag_finder import TagFinder
from app.generation.chat.tools import Call, Tool

_MOST_FAILURES = 8
"""After this many blocks that hold no call, the rest is content. Each costs a pass over it."""


class CallParser:
    def __init__(self, form: CallFormat, tools: Mapping[str, Tool]) -> None:
        self.count = 0
        self._form = form
        self._tools = tools
        self._finder = TagFinder(form.opening) if form.opening else None
        self._spaces: list[str] | None = [] if form.bare else None
        """This is the whitespace at the answer's start, for as long as a bare block may follow."""
        self._held: list[str] = []
        """This is the text from the start of a block on."""
        self._tail = ""
        """This is the end of the held text, in which a closing tag may have begun."""
        self._reads_early = bool(form.closing)
        self._after_call = False
        """This is true while only whitespace has followed a call."""

    def push(self, text: str, *, last: bool) -> list[Part]:
        """Read more text, and return the content and calls that are now certain."""
        if self._spaces is not None:
            self._spaces.append(text)
            if not last and not text.strip():
                return []
            text, self._spaces = "".join(self._spaces), None
            if text.lstrip().startswith(self._form.bare):
                self._held, text = [text], ""
        parts: list[Part] = []
        rest: str | None = text
        while rest is not None:
            rest = self._hold(rest, parts) if self._held else self._scan(rest, parts)
        if last:
            self._finish(parts)
        return parts

    def _scan(self, text: str, parts: list[Part]) -> str | None:
        """Pass content on. Return the text from an opening tag on, if there is one."""
        content, rest = self._finder.push(text) if self._finder else (text, None)
        if content:
            parts.append(Part("content", content))
            self._after_call = False
        if rest is not None:
            self._held, self._tail = [""], ""
        return rest

    def _hold(self, text: str, parts: list[Part]) -> str | None:
        """Add to the block. Return the text after it, if it has ended and holds calls."""
        self._held.append(text)
        if not self._reads_early:
            return None
        closing, recent = self._form.closing, self._tail + text
        self._tail = recent[-len(closing) :]
        if closing not in recent:
            return None
        cursor = Cursor("".join(self._held))
        calls = self._read_block(cursor)
        if not calls or not cursor.text.endswith(closing, 0, cursor.at):
            # The tag may be inside a string, so all of this is read again when the reply ends.
            self._reads_early = False
            return None
        self._held = []
        self._add(calls, parts)
        return cursor.text[cursor.at :]

    def _finish(self, parts: list[Part]) -> None:
        text = "".join(self._held) or (self._finder.flush() if self._finder else "")
        cursor, opening = Cursor(text), self._form.opening
        # The text before `done` has been returned.
        done = failures = 0
        while self._held and failures < _MOST_FAILURES:
            start = cursor.at
            if calls := self._read_block(cursor):
                if content := text[done:start].rstrip():
                    parts.append(Part("content", content))
                self._add(calls, parts)
                done = cursor.at
                if self._form.bare:
                    cursor.take(self._form.separator.strip())
                    done = cursor.at
                    if cursor.sees(self._form.bare):
                        continue
            else:
                failures += 1
                cursor.at = start
                cursor.take(opening)
            if not opening or (at := text.find(opening, cursor.at)) < 0:
                break
            cursor.at = at
        if text[done:] and not (self._after_call and text[done:].isspace()):
            parts.append(Part("content", text[done:]))

    def _read_block(self, cursor: Cursor) -> list[Call]:
        """Return the calls of the block at the cursor, or none if anything is wrong with it."""
        cursor.take(self._form.opening)
        try:
            calls = self._form.read_body(cursor, self._tools)
        except (ValueError, RecursionError, OverflowError):
            return []
        if self._form.closing:
            cursor.take(self._form.closing)
        return calls if all(call.name in self._tools for call in calls) else []

    def _add(self, calls: list[Call], parts: list[Part]) -> None:
        for call in calls:
            parts += [Part("call", call.name), Part("arguments", call.arguments)]
        self.count += len(calls)
        self._after_call = True
