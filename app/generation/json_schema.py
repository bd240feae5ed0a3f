"""This module wraps JSON schemas as grammars. The sandbox or the engine refuses a bad one."""

import json
from collections.abc import Callable, Mapping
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
_PATTERN_AND_BOUNDS = frozenset(
    {"pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
)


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

    def close(part: dict[str, Any]) -> None:
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)

    return _edited(schema, close)


def without_patterns_and_bounds(schema: Any) -> Any:
    """Return a copy without the keywords for which llguidance refuses some valid values.

    Even with `lenient` it refuses a pattern that looks ahead, or a bound of the whole int64 range.
    """

    def loosen(part: dict[str, Any]) -> None:
        for keyword in _PATTERN_AND_BOUNDS & part.keys():
            del part[keyword]
        if part.pop("patternProperties", None):
            part["additionalProperties"] = True

    return _edited(schema, loosen)


def _edited(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """Return a copy in which `edit` has changed the schema itself and every one inside it."""
    if isinstance(schema, list):
        return [_edited(part, edit) for part in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            copy[keyword] = _edited(value, edit)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: _edited(value[name], edit) for name in value}
    edit(copy)
    return copy
