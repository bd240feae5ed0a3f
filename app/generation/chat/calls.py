"""This module splits a reply into content and tool calls while it is being generated.

It reads one character at a time, so a stream and a whole reply come out the same.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from app.generation.chat.tools import CallFormat

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


@dataclass
class CallPart:
    """A part is a tool call or, in a stream, the next stretch of its arguments."""

    index: int
    name: str | None
    """Only a call's first part has the name."""
    arguments: str = ""


@dataclass
class Parsed:
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class CallParser:
    """This parser finds calls to `names`. Everything else is content, exactly as it was written."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self.count = 0
        self._form = form
        self._names = names
        self._content: list[str] = []
        self._calls: list[tuple[CallPart, list[str]]] = []
        """These are the calls of one `push`, each with the pieces of its arguments."""
        self._held: list[str] = []
        """This whitespace or start of a tag is held back, because a call may follow it."""
        self._lead = ""
        """This is the held text without the whitespace around it."""
        self._has_content = False
        self._after_call = False
        self._object: _Object | None = None
        self._named = False
        self._in_arguments = False

    def push(self, text: str, *, last: bool) -> Parsed:
        """Read more text, and return the content and calls that are now certain."""
        for letter in text:
            if self._object:
                self._inside(self._object, letter)
            else:
                self._outside(letter)
        if last and not self._after_call:
            self._release(self._object.text if self._object else "")
        for part, pieces in self._calls:
            part.arguments += "".join(pieces)
        parsed = Parsed("".join(self._content), [part for part, _ in self._calls])
        self._content, self._calls = [], []
        return parsed

    def _outside(self, letter: str) -> None:
        """Read a character outside a JSON object, where a call or its tags may begin."""
        form = self._form
        openings: tuple[str, ...] = ()
        if form.closing:
            openings = (form.opening,)
        elif not self._has_content:
            # A format without a closing tag allows a call only before any content.
            openings = ("", form.opening)
        if letter == "{" and self._lead in openings:
            self._object, self._named, self._after_call = _Object(), False, False
            return
        closings: tuple[str, ...] = ()
        if self._after_call:
            # A format without a closing tag separates its calls with semicolons.
            closings = (form.closing or ";",)
        lead = self._lead if letter.isspace() else "".join([*self._held, letter]).strip()
        if lead in closings:
            self._held, self._lead = [], ""
        elif any(tag.startswith(lead) for tag in (*openings, *closings)):
            self._held.append(letter)
            self._lead = lead
        elif self._held:
            self._release("")
            self._outside(letter)
        else:
            self._release(letter)

    def _inside(self, found: "_Object", letter: str) -> None:
        """Read a character of a JSON object, and stream the arguments if it is a call."""
        found.add(letter)
        if found.depth == 2 and not found.has_nested:
            found.has_nested = True
            head = _HEAD.fullmatch(found.text)
            if head and head[1] in self._names:
                self._begin(head[1])
                self._in_arguments = True
        if self._in_arguments:
            if not self._calls:
                self._calls.append((CallPart(self.count - 1, None), []))
            self._calls[-1][1].append(letter)
            self._in_arguments = found.depth > 1
        if found.depth == 0:
            self._object = None
            if not self._named:
                self._read_whole(found.text)

    def _read_whole(self, text: str) -> None:
        """Parse a finished object that was not recognised as a call while it was written.

        That happens if its keys are in another order, or if it has no arguments.
        """
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
            self._begin(name, json.dumps(arguments))
        else:
            self._release(text)

    def _begin(self, name: str, arguments: str = "") -> None:
        self._calls.append((CallPart(self.count, name, arguments), []))
        self.count += 1
        self._held, self._lead, self._named, self._after_call = [], "", True, True

    def _release(self, text: str) -> None:
        """Make content of the held text, and of `text` after it."""
        self._content += [*self._held, text]
        self._held, self._lead, self._has_content, self._after_call = [], "", True, False


class _Object:
    """This tracks the text and the brace depth of a JSON object that is still being generated."""

    def __init__(self) -> None:
        self.depth = 1
        self.has_nested = False
        """This is true once an object has begun inside it. Only the first can be arguments."""
        self._letters = ["{"]
        self._quoted = self._escaped = False

    @property
    def text(self) -> str:
        return "".join(self._letters)

    def add(self, letter: str) -> None:
        self._letters.append(letter)
        if self._escaped:
            self._escaped = False
        elif letter == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = letter == "\\"
        elif letter == "{":
            self.depth += 1
        elif letter == "}":
            self.depth -= 1
