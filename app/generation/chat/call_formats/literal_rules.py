"""This module writes the rules for a tool's arguments as Python or Gemma spells them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from app.generation.chat.call_formats import schema_walk
from app.generation.chat.call_formats.schema_walk import Schema
from app.generation.chat.lark import Lark, literal
from app.generation.chat.tools import Tool

_ANY: Schema = {}


class LiteralRules(ABC):
    """A subclass says how strings and keys are spelled."""

    comma: str
    scalars: ClassVar[Mapping[str, str]] = {}
    """These rules spell values of a JSON type in another way than JSON does."""
    sorts_keys = False

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self.lark = lark
        self._tool = tool
        self._names: dict[int, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    @abstractmethod
    def any_string(self) -> str: ...

    @abstractmethod
    def string(self, text: str) -> str: ...

    @abstractmethod
    def key(self, name: str | None, *, argument: bool) -> str:
        """Return the rule for a key and the sign after it. With no name, any key matches."""

    def arguments(self) -> str:
        """Return the rule for all that stands between the call's brackets."""
        rule = self._members(schema_walk.arguments_of(self._tool), argument=True)
        # Working from a list needs no recursion, however deep the schema is.
        while self._undefined:
            name, schema = self._undefined.pop()
            choices = schema_walk.alternatives(schema, self._tool.schema)
            self.lark.define(name, " | ".join(map(self._spell, choices)))
        return rule

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self.lark.reserve()
            self._undefined.append((name, schema))
        return self._names[id(schema)]

    def _spell(self, schema: Schema) -> str:
        kind, used = schema.get("type"), schema_walk.keywords(schema)
        if schema_walk.is_any(schema, "string"):
            return self.any_string()
        if words := schema_walk.words(schema):
            return self.lark.either(map(self.string, words))
        if kind == "array" and used <= {"type", "items"}:
            item = self._value(schema.get("items", _ANY))
            return f'"[" ({item} ({literal(self.comma)} {item})*)? "]"'
        listed = schema_walk.members(schema)
        if listed is not None or schema_walk.is_any(schema, "object"):
            return f'"{{" {self._members(listed, argument=False)} "}}"'
        spellings = [
            rule for name, rule in self.scalars.items() if schema_walk.is_any(schema, name)
        ]
        return " | ".join([*spellings, schema_walk.json_rule(self.lark, schema, self._tool)])

    def _members(self, listed: list[tuple[str, Any, bool]] | None, *, argument: bool) -> str:
        comma = literal(self.comma)
        if listed is None:
            member = self.lark.rule(f"{self.key(None, argument=argument)} {self._value(_ANY)}")
            return self.lark.rule(f"({member} ({comma} {member})*)?")
        if self.sorts_keys:
            listed = sorted(listed, key=lambda member: member[0].lower())
        parts = [
            (f"{self.key(name, argument=argument)} {self._value(schema)}", required)
            for name, schema, required in listed
        ]
        return schema_walk.sequence_rule(self.lark, parts, comma)
