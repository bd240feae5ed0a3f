"""These types describe the tools that a client offers, and the calls that a model makes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from app.generation.json_schema import without_patterns_and_bounds

_MORE_KEYS = frozenset(
    {
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
    }
)
"""With these keywords, an object's schema can ask for keys beyond its `properties`."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Return the JSON schema of the arguments."""
        schema: dict[str, Any] = {**(self.parameters or {"properties": {}}), "type": "object"}
        # JSON Schema allows further keys by default, but a function takes only those that it lists.
        listed, required = schema.get("properties"), schema.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list):
            complete = all(str(name) in listed for name in required)
            if complete and _MORE_KEYS.isdisjoint(schema):
                schema["additionalProperties"] = False
        return schema

    def loosened(self) -> "Tool":
        """Return the tool without the patterns and bounds of its schema, unless it is strict."""
        if self.strict:
            return self
        return replace(self, parameters=without_patterns_and_bounds(self.parameters))


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """This is always the text of a valid JSON object."""

    @classmethod
    def of(cls, name: str, arguments: object) -> "Call":
        """Return the call with these arguments, or raise `ValueError` if JSON cannot hold them."""
        if not isinstance(arguments, dict):
            raise ValueError("The arguments are not an object")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # This raises for half a surrogate pair, which no response could carry.
        text.encode()
        return cls(name, text)
