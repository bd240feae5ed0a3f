"""This module wraps JSON schemas as grammars. The sandbox or the engine refuses a bad one."""

import json
from collections.abc import Mapping
from typing import Any

from app.generation.plain_schema import is_plain_schema
from engines.protocol import Grammar

ANY_OBJECT: Mapping[str, Any] = {"type": "object"}

# With free whitespace a weak model can write blanks until `max_tokens`, and never close its JSON.
# Separators are literal in older llguidance and patterns in newer; these read the same in both.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BARE_SEPARATORS = {"item_separator": ",", "key_separator": ":"}

_HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
)
_HOLD_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


def schema_text(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """Serialise a schema for llguidance.

    With `lenient`, llguidance skips the keywords that it cannot enforce instead of refusing them.
    """
    return json.dumps({**schema, "x-guidance": _ONE_LINE | {"lenient": lenient}})


def json_grammar(schema: Mapping[str, Any], *, whitespace_pattern: str | None = None) -> Grammar:
    """Return the schema's grammar. `whitespace_pattern` is a regex for the gaps in the JSON."""
    if whitespace_pattern is None:
        text = schema_text(schema)
        return Grammar("json_schema", text, plain=is_plain_schema(text))
    layout: dict[str, Any] = {"whitespace_flexible": False, **_BARE_SEPARATORS}
    if whitespace_pattern:
        layout["whitespace_pattern"] = whitespace_pattern
    return Grammar("json_schema", json.dumps({**schema, "x-guidance": layout}))


def without_additional_properties(schema: Any) -> Any:
    """Return a copy in which an object that lists properties has no others, unless it says so."""
    if isinstance(schema, list):
        return list(map(without_additional_properties, schema))
    if not isinstance(schema, Mapping):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            closed[keyword] = without_additional_properties(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            closed[keyword] = {name: without_additional_properties(value[name]) for name in value}
    if "properties" in schema or "patternProperties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed
