"""This module collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from app.errors import ApiError
from engines.protocol import Grammar

ANY_TEXT = "/(?s:.*)/"
MAX_CHARS = 4 * 2**20


class Lark:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._chars = 0

    def reserve(self) -> str:
        """Return the name of a rule that will be defined later, so that rules can recurse."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self._rules[name] = f"{name}[{attributes}]: {body}" if attributes else f"{name}: {body}"
        self._chars += len(body)
        if self._chars > MAX_CHARS:
            raise ApiError(
                f"The grammar for these tools is over the limit of {MAX_CHARS >> 20} MiB. Send "
                "fewer tools, or fewer parameters with `$ref`.",
                param="tools",
            )

    def rule(self, body: str, attributes: str = "") -> str:
        """Return the name of the rule with this body, which is added if it is new."""
        if (body, attributes) not in self._names:
            name = self._names[body, attributes] = self.reserve()
            self.define(name, body, attributes)
        return self._names[body, attributes]

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(bodies))

    def embed(self, grammar: Grammar) -> str:
        if grammar.kind == "json_schema":
            return self.rule(f"%json {grammar.text}")
        return self.rule(f"%lark {{\n{grammar.text}}}")

    def is_token(self, tag: str) -> bool:
        return tag in self._added_tokens

    def tag(self, tag: str) -> str:
        """Return what matches a tag. A grammar's strings do not match added tokens."""
        return f"<[{self._added_tokens[tag]}]>" if self.is_token(tag) else literal(tag)

    def text_then(self, tag: str, text: str = ANY_TEXT) -> str:
        """Return what matches a `text` and the tag after it. The text ends at the first tag."""
        if self.is_token(tag):
            return f"{self.terminal(f'{text} & {without(tag)}')} {self.tag(tag)}"
        ended = self.terminal(f"{text} & {ANY_TEXT[:-1]}{escape(tag)}/")
        return self.rule(ended, "lazy")

    def terminal(self, body: str) -> str:
        """Return the name of a terminal. Only a terminal can hold `&` and `~`."""
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = f"TERMINAL_{len(self._rules)}"
            self.define(name, body)
        return self._names[body, "terminal"]

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values(), ""])


def literal(text: str) -> str:
    """Return what matches exactly this text. That is nothing at all if the text is empty."""
    return json.dumps(text) if text else ""


def escape(text: str) -> str:
    """Return the text as part of a regex between slashes."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


def without(tag: str) -> str:
    """Return the terminal for all texts that do not hold the tag."""
    return f"~/(?s:.*){escape(tag)}(?s:.*)/"
