"""This module recognises the schemas that are too plain to be costly, and so skip the sandbox.

Their keywords cannot multiply one another, and they are small even with references written out.
"""

import json
from typing import Any

from engines.forced_text import definition

PLAIN_CHARS = 4096
_PLAIN_PARTS = 128
"""Each subschema, required name and value of an `enum` is one part."""

_NOTES = frozenset({"title", "description", "default", "examples"})
_SHAPES = frozenset({"type", "properties", "required", "additionalProperties", "items", "enum"})


def is_plain_schema(text: str) -> bool:
    if len(text) > PLAIN_CHARS:
        return False
    schema = json.loads(text)
    definitions = schema.get("$defs", {})
    if not isinstance(definitions, dict):
        return False
    root = {key: schema[key] for key in schema if key not in ("$defs", "x-guidance")}
    unread = [root, *definitions.values()]
    # A schema that refers to itself has no end, so it runs out of parts.
    for _ in range(_PLAIN_PARTS):
        if (inner := _inner_parts(unread.pop(), schema)) is None:
            return False
        unread += inner
        if not unread:
            return True
    return False


def _inner_parts(part: Any, schema: dict[str, Any]) -> list[Any] | None:
    """Return the parts directly inside this one, or None if it is not plain."""
    if not isinstance(part, dict):
        return None if isinstance(part, list) else []
    # A keyword beside `$ref` or `anyOf` would be intersected with all that they hold.
    keywords = part.keys() - _NOTES
    if keywords == {"$ref"}:
        target = definition(schema, part["$ref"])
        return None if target is None else [target]
    if keywords == {"anyOf"}:
        return part["anyOf"] if isinstance(part["anyOf"], list) else None
    properties = part.get("properties", {})
    names, values = part.get("required", []), part.get("enum", [])
    is_plain = (
        keywords <= _SHAPES
        and isinstance(part.get("type", ""), str)
        and isinstance(part.get("additionalProperties", False), bool)
        and isinstance(properties, dict)
        and _is_list_of_texts(names)
        and _is_list_of_texts(values)
    )
    if not is_plain:
        return None
    items = [part["items"]] if "items" in part else []
    return [*properties.values(), *items, *names, *values]


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
