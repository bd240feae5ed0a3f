from typing import Literal

import pytest
from pydantic import BaseModel

from app.generation.chat.call_formats import HERMES
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.tools import Tool
from app.generation.json_schema import ANY_OBJECT, json_grammar
from tests.engines.test_forced_text import Tree, doubling
from tests.support.schemas import chain_of_arrays, forced_text, optional_properties


class Address(BaseModel):
    street: str | None = None
    kind: Literal["home", "work"]


class Person(BaseModel):
    """A docstring becomes a description."""

    home: Address
    earlier: list[Address]


COSTLY = {
    "many properties": optional_properties(130),
    "long chain": chain_of_arrays(50),
    "long text": {"enum": ["x" * 5000]},
    "repeats": forced_text(2),
    "doubling": doubling(8),
    "recursive": Tree.model_json_schema(),
    "pattern": {"properties": {"a": {"type": "string", "pattern": "a+"}}},
    "in a definition": {"$defs": {"unused": {"$id": "other"}}},
    "in a list of items": {"items": [{"pattern": "a+"}]},
    "in other keys": {"additionalProperties": {"pattern": "a+"}},
    "intersection": {"type": "object", "anyOf": [{}, {}]},
    "reference to the root": {"items": {"$ref": "#"}},
    "malformed": {"$defs": [], "properties": [], "required": 1},
}


@pytest.mark.parametrize("schema", [ANY_OBJECT, Person.model_json_schema(), chain_of_arrays(3)])
def test_ordinary_schemas_are_plain(schema):
    assert json_grammar(schema).plain


@pytest.mark.parametrize("name", COSTLY)
def test_any_other_schema_goes_to_the_sandbox(name):
    assert not json_grammar(COSTLY[name]).plain


def test_a_tool_grammar_is_plain_only_with_a_few_plain_tools():
    def is_plain(*schemas):
        tools = [Tool(f"f{index}", schema, True) for index, schema in enumerate(schemas)]
        return call_grammar(HERMES, tools, {}, parallel=True, optional=True).plain

    person = Person.model_json_schema()
    assert is_plain(person, None)
    assert not is_plain(person, COSTLY["pattern"])
    assert not is_plain(*[person | {"title": f"Person {index}"} for index in range(20)])
