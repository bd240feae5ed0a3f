import json

import pytest
from pydantic import BaseModel, Field

from app.generation.chat.call_formats import HERMES
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.tools import Tool
from app.generation.json_schema import json_grammar, schema_text
from engines.forced_text import forces_only_short_texts
from tests.support.schemas import forced_text


class Address(BaseModel):
    """The pattern of an address differs by country."""

    id: int
    street: str | None


class Person(BaseModel):
    home: Address
    earlier: list[Address] = Field(min_length=1)
    scores: dict[str, int]


class Tree(BaseModel):
    branches: list["Tree"]


def doubling(levels):
    """Each level forces the next one twice."""
    parts = {f"d{levels}": {"const": "x"}}
    for level in range(levels):
        inner = {"$ref": f"#/$defs/d{level + 1}"}
        parts[f"d{level}"] = {"properties": {"a": inner, "b": inner}, "required": ["a", "b"]}
    return {"$defs": parts, "$ref": "#/$defs/d0"}


SHORT = [{"type": "object"}, Person.model_json_schema(), doubling(2), {"minItems": 3}]
TEN = {"$ref": "#/$defs/ten"}
UNKNOWN = {
    "long": {"const": "x" * 10_000},
    "repeated": forced_text(100),
    "doubling": doubling(20),
    "recursive": Tree.model_json_schema(),
    "pattern": {"type": "string", "pattern": "^a{9999999}$"},
    "repeat from another branch": {"allOf": [{"minItems": 50}, {"items": {"const": "x" * 500}}]},
    "one repeat at three levels": {
        "$defs": {"ten": {"minItems": 10}},
        **TEN | {"items": TEN | {"items": TEN | {"items": {"const": "x" * 50}}}},
    },
    "unlisted keys": {"required": list("abcdefgh"), "additionalProperties": {"const": "x" * 5000}},
    "huge repeat": {"minItems": 10**400},
    "reference to the root": {"items": {"$ref": "#"}},
    "missing definition": {"$ref": "#/$defs/absent"},
    "another base": {"$defs": {"ten": {}}, "items": {"$id": "inner", **TEN}},
}


@pytest.mark.parametrize("schema", SHORT)
def test_ordinary_schemas_are_known_to_force_little(schema):
    assert forces_only_short_texts(schema_text(schema))


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_schema_that_may_force_much_is_not(name):
    assert not forces_only_short_texts(schema_text(UNKNOWN[name]))


def test_an_escape_does_not_hide_a_keyword():
    text = json.dumps(UNKNOWN["pattern"]).replace("pattern", "p\\u0061ttern")
    assert not forces_only_short_texts(text)


def test_a_tool_grammar_forces_little_only_if_all_its_schemas_do():
    def forces_little(parameters, answer=None):
        tools = [Tool("f", SHORT[1], True), Tool("g", parameters, True)]
        options = {"parallel": True, "optional": True, "answer": answer and json_grammar(answer)}
        return call_grammar(HERMES, tools, {}, **options).forces_little

    assert forces_little(None) and forces_little(SHORT[1], SHORT[1])
    assert not forces_little(forced_text(100)) and not forces_little(None, forced_text(100))
