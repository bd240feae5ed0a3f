import jsonschema
import pytest

from app.errors import ApiError
from app.generation.chat.call_formats import GEMMA4, LFM2, LLAMA3, QWEN_XML
from app.generation.chat.call_grammar import call_grammar
from app.generation.chat.tools import Tool
from app.generation.json_schema import json_grammar
from app.generation.lark_grammar import choice_grammar
from tests.app.generation.chat.samples import OSLO, TOOLS, TWO_CALLS, name_of
from tests.app.generation.chat.test_calls import parse

every_format = pytest.mark.parametrize("form", TWO_CALLS, ids=name_of)
ORDER = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"enum": ["small", "it's 2", "true"]},
        "zip-code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "gift": {"type": "boolean"},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
        "pair": {"type": "array", "items": {"$ref": "#/properties/gift"}, "maxItems": 2},
    },
    "required": ["size", "count"],
    "additionalProperties": False,
    "$defs": {
        "item": {
            "type": "object",
            "properties": {"a b": {"type": "string"}, "inner": {"$ref": "#/$defs/item"}},
            "additionalProperties": False,
        }
    },
}


def grammar_for(writer, form, tools=TOOLS, **options):
    options = {"parallel": True, "optional": False} | options
    return call_grammar(form, list(tools.values()), writer.added, **options)


def one_call(form, name=OSLO[0], arguments=OSLO[1]):
    return form.write([{"name": name, "arguments": arguments}])


@every_format
def test_a_grammar_allows_the_calls_that_the_model_would_write_anyway(writer, form):
    required, single = grammar_for(writer, form), grammar_for(writer, form, parallel=False)
    assert writer.allows(required, TWO_CALLS[form]) == (form is not LLAMA3)
    assert writer.allows(single, one_call(form)) and not writer.allows(single, TWO_CALLS[form])
    for wrong in ({"days": 2}, {"city": "Oslo", "days": "x"}, {"city": "Oslo", "other": 1}):
        assert not writer.allows(required, one_call(form, arguments=wrong))
    assert not writer.allows(required, "No.")


@every_format
def test_an_optional_call_may_follow_text_or_give_way_to_it(writer, form):
    grammar = grammar_for(writer, form, optional=True)
    assert writer.allows(grammar, "No, 1 < 2.") and writer.allows(grammar, one_call(form))
    assert not writer.allows(grammar, one_call(form, "other"))
    if not form.bare:
        assert writer.allows(grammar, f"Let me see.\n{one_call(form)}")


@every_format
def test_with_structured_output_the_other_way_out_is_that_output(writer, form):
    schema = {"type": "object", "properties": {"name": {}, "a": {}}, "required": ["a"]}
    for answer, text in [
        (json_grammar(schema), '{"name": "weather", "a": 1}'),
        (choice_grammar(["yes", "no"]), "yes"),
    ]:
        grammar = grammar_for(writer, form, optional=True, answer=answer)
        assert writer.allows(grammar, text) and writer.allows(grammar, one_call(form))
        assert not writer.allows(grammar, "Perhaps.")


@every_format
def test_whatever_a_grammar_allows_is_read_as_valid_calls(writer, form):
    tools = {"order": Tool("order", ORDER, strict=True)}
    grammar = grammar_for(writer, form, tools)
    texts = [text for seed in range(8) if (text := writer.ramble(grammar, seed))]
    assert len(texts) >= 4
    for text in texts:
        content, calls = parse(form, [text], tools)
        assert calls and not content, text
        for _, arguments in calls:
            jsonschema.validate(arguments, ORDER)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (GEMMA4, '{count:3,items:[{inner:{}}],note:<|"|>"a"\n<|"|>,size:<|"|>small<|"|>}'),
        (LFM2, "(note=None, size='small', gift=True, count=3, items=[{'a b': 'c'}])"),
    ],
)
def test_nested_values_keep_the_models_own_spelling(writer, form, text):
    grammar = grammar_for(writer, form, {"order": Tool("order", ORDER, strict=True)})
    body = f"call:order{text}" if form is GEMMA4 else f"[order{text}]"
    assert writer.allows(grammar, form.opening + body + form.closing)


@pytest.mark.parametrize("form", [QWEN_XML, GEMMA4, LFM2], ids=name_of)
def test_arguments_that_are_not_listed_are_free_unless_the_tool_is_strict(writer, form):
    parameters = {"type": "object", "additionalProperties": True}
    grammar = grammar_for(writer, form, {"f": Tool("f", parameters, strict=False)})
    assert writer.allows(grammar, one_call(form, "f", {"a": "b", "c": [1, {"d": None}]}))
    with pytest.raises(ApiError, match="must list all its parameters"):
        grammar_for(writer, form, {"f": Tool("f", parameters, strict=True)})


def test_references_cannot_multiply_a_grammars_size(writer):
    properties = {f"p{i}": {"$ref": "#/$defs/a", "minimum": i} for i in range(3000)}
    tool = Tool("f", {"properties": properties, "$defs": {"a": {"type": "integer"}}}, False)
    with pytest.raises(ApiError, match="over the limit of 4 MiB"):
        grammar_for(writer, QWEN_XML, {"f": tool})


@every_format
def test_a_loosened_tool_keeps_parameters_that_are_named_like_keywords(writer, form):
    properties = {"maximum": {"type": "integer"}, "pattern": {"$ref": "#/$defs/word"}}
    parameters = {"properties": properties, "required": [*properties]}
    parameters["$defs"] = {"word": {"type": "string", "pattern": "^(?!a)"}}
    grammar = grammar_for(writer, form, {"f": Tool("f", parameters, strict=False).loosened()})
    assert writer.allows(grammar, one_call(form, "f", {"maximum": 1, "pattern": "a"}))
    assert not writer.allows(grammar, one_call(form, "f", {"maximum": "x", "pattern": "a"}))
