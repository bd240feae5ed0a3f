"""This module reads a tool's JSON schema, for the formats whose arguments are not JSON.

Their grammars spell out the common kinds of value. Any other value must be written as JSON, which
llguidance constrains and every format's reader takes.
"""

import json
from typing import Any

from app.errors import ApiError
from app.generation.chat.lark import Lark
from app.generation.chat.tools import Tool
from app.generation.json_schema import schema_text
from engines.forced_text import definition

Schema = dict[str, Any]

_NOTES = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$defs", "definitions", "$schema"}
)
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MOST_ALTERNATIVES = 32


def keywords(schema: Schema) -> set[str]:
    """Return the keywords that limit a value."""
    return schema.keys() - _NOTES


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the schemas of which a value must match one, with references and unions resolved."""
    found: list[Schema] = []
    unread = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        part = unread.pop()
        if not isinstance(part, dict):
            part = {} if part else {"not": {}}
        used = keywords(part)
        if not used:
            found += [{"type": name} for name in _ALL_TYPES]
        elif used == {"$ref"} and (target := definition(root, part["$ref"])) is not None:
            unread.append(target)
        elif used == {"anyOf"} and isinstance(part["anyOf"], list) and part["anyOf"]:
            unread += part["anyOf"]
        elif used == {"type"} and isinstance(part["type"], list) and part["type"]:
            unread += [{"type": name} for name in part["type"]]
        else:
            found.append(part)
        if not unread:
            return found
    return [schema]


def is_any(schema: Schema, kind: str) -> bool:
    """Return whether the schema allows exactly the values of this JSON type."""
    return keywords(schema) == {"type"} and schema["type"] == kind


def words(schema: Schema) -> list[str]:
    """Return the strings that the schema lists, if it allows nothing else."""
    used = keywords(schema) - {"type"}
    values = [schema["const"]] if used == {"const"} else schema["enum"] if used == {"enum"} else []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        return []
    return values


def members(schema: Schema) -> list[tuple[str, Any, bool]] | None:
    """Return each property's name and schema, and whether it is required.

    The result is None unless the schema is an object that only lists its properties.
    """
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return None
    needed = set(map(str, required))
    if not keywords(schema) <= _OBJECT_KEYWORDS or not needed <= properties.keys():
        return None
    if schema.get("type") != "object" or schema.get("additionalProperties", False) is not False:
        return None
    return [(name, part, name in needed) for name, part in properties.items()]


def arguments_of(tool: Tool) -> list[tuple[str, Any, bool]] | None:
    """Return the `members` of a tool's arguments, or None if the grammar must allow any."""
    listed = members(tool.schema)
    if listed is None and tool.strict:
        raise ApiError(
            f"The strict tool {tool.name!r} must list all its parameters in `properties`, with no "
            "other condition on them as a whole, because this model does not write its arguments "
            "as JSON. Simplify the schema, or remove `strict`.",
            param="tools",
            code="unsupported_value",
        )
    return listed


def json_rule(lark: Lark, schema: Any, tool: Tool) -> str:
    """Return the rule for one value of the tool's arguments, written as JSON."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    lenient = not tool.strict
    if '"$ref"' not in json.dumps(schema):
        return lark.rule(f"%json {schema_text(schema, lenient=lenient)}")
    # References start from the tool's whole schema, which here becomes a definition.
    text = schema_text({**schema, "$defs": {"tool": tool.schema}}, lenient=lenient)
    return lark.rule("%json " + text.replace('"$ref": "#', '"$ref": "#/$defs/tool'))


def sequence_rule(lark: Lark, parts: list[tuple[str, bool]], separator: str) -> str:
    """Return the rule for these parts in order, where only the required ones must be there."""
    # `first` matches the later parts if none came before them, and `rest` if one did.
    first = rest = lark.rule('""')
    for part, required in reversed(parts):
        if required:
            first, rest = lark.rule(f"{part} {rest}"), lark.rule(f"{separator} {part} {rest}")
        else:
            first = lark.rule(f"{part} {rest} | {first}")
            rest = lark.rule(f"({separator} {part})? {rest}")
    return first
