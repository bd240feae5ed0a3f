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


def schema_text(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """Serialise a schema for llguidance.

    With `lenient`, llguidance skips the keywords that it cannot enforce instead of refusing them.
    """
    return json.dumps({**schema, "x-guidance": _ONE_LINE | {"lenient": lenient}})


def json_grammar(schema: Mapping[str, Any]) -> Grammar:
    text = schema_text(schema)
    return Grammar("json_schema", text, plain=is_plain_schema(text))
