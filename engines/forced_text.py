"""This module tells from a JSON schema alone that it can never force a long text.

A text is forced where the grammar leaves the model no choice of bytes. Most schemas force only
their keys, and the native engine need not guard against those.
"""

import json
import re
from typing import Any

SHORT_CHARS = 8 * 2**10

_REPEATS = re.compile(
    r'\$ref|minItems|minProperties|pattern|additionalProperties"\s*:\s*\{|\\u00[0-7]'
)
"""Only these keywords make a schema force more text than it has. An escape could hide one."""
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_REFERENCE = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_UNMEASURED = frozenset(
    {"pattern", "patternProperties", "whitespace_pattern", "$id", "$dynamicRef", "$recursiveRef"}
)
"""A pattern can force any length, and the other keywords change what a reference means."""


def forces_only_short_texts(schema_text: str) -> bool:
    """Return True if the schema, with its references and repeats written out, is short.

    False means only that this cannot be shown.
    """
    if len(schema_text) > SHORT_CHARS:
        return False
    if not _REPEATS.search(schema_text):
        return True
    try:
        schema = json.loads(schema_text)
    except (ValueError, RecursionError):
        return False
    return isinstance(schema, dict) and _is_short_when_expanded(schema)


def _is_short_when_expanded(schema: dict[str, Any]) -> bool:
    """Every repeat counts for the whole schema, since `allOf` can apply it to any other part."""
    chars, repeats = 0, 1.0
    unread: list[Any] = [{key: schema[key] for key in schema if key not in _DEFINITIONS}]
    # A schema that refers to itself has no end, so it leaves the loop by its length.
    while unread and chars * repeats <= SHORT_CHARS:
        part = unread.pop()
        chars += 4  # This stands for its brackets or quotes, and a separator.
        if isinstance(part, list):
            unread += part
        elif not isinstance(part, dict):
            chars += len(str(part))
        elif not _is_measurable(part):
            return False
        else:
            unread += [*part, *part.values()]
            for count in part.get("minItems"), part.get("minProperties"):
                if isinstance(count, int | float):
                    repeats *= min(max(count, 1), SHORT_CHARS)
            if "$ref" in part:
                if (target := definition(schema, part["$ref"])) is None:
                    return False
                unread.append(target)
    return chars * repeats <= SHORT_CHARS


def _is_measurable(part: dict[str, Any]) -> bool:
    # In early drafts of JSON Schema, `$id` was spelled `id`.
    if not _UNMEASURED.isdisjoint(part) or isinstance(part.get("id"), str):
        return False
    # This schema is repeated for each key that is required but not listed.
    others = part.get("additionalProperties")
    return not isinstance(others, dict) or others.keys() <= {"type"}


def definition(schema: dict[str, Any], reference: Any) -> Any:
    """Return what a reference such as `#/$defs/Name` stands for, or None for any other kind."""
    if isinstance(reference, str) and (match := _PLAIN_REFERENCE.fullmatch(reference)):
        definitions = schema.get(match[1])
        if isinstance(definitions, dict):
            return definitions.get(match[2])
    return None
