import json
import sys
from importlib.metadata import version

import jsonschema
import pytest
from packaging.version import Version

from tests.app.api.client import CHAT, chat, chat_stream, parts, post, refusal
from tests.app.api.pieces import ASK, REPLIES, WEATHER

CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
LIGHT = {
    "type": "function",
    "function": {
        "name": "light",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"state": {"$ref": "#/$defs/state"}},
            "required": ["state"],
            "additionalProperties": False,
            "$defs": {"state": {"enum": ["on", "off"]}},
        },
    },
}
TOOLS = {tool["function"]["name"]: tool for tool in (WEATHER, CLOCK, LIGHT)}
OSLO, ROME = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
EVERY_FORMAT = [("server", "red"), ("piece_server", "hermes"), ("piece_server", "llama")]


def calls_of(choice):
    """The choice's calls, each checked against its tool's schema."""
    assert choice["finish_reason"] == "tool_calls"
    calls = choice["message"]["tool_calls"]
    assert len({call["id"] for call in calls}) == len(calls)
    found = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
    for name, arguments in found:
        jsonschema.validate(arguments, TOOLS[name]["function"].get("parameters", {"const": {}}))
    return found


def streamed_calls(pieces):
    calls = []
    for call in (call for piece in pieces for call in piece["delta"].get("tool_calls", [])):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        calls[call["index"]][1] += call["function"]["arguments"]
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(("which", "model"), EVERY_FORMAT)
def test_required_makes_any_model_call_a_tool(request, which, model):
    server = request.getfixturevalue(which)
    body = {"model": model, "tools": [*TOOLS.values()], "tool_choice": "required"}
    body |= {"n": 4, "seed": 2, "parallel_tool_calls": False}
    chunks = chat_stream(server, ASK, **body)
    for index, choice in enumerate(chat(server, ASK, **body)["choices"]):
        assert choice["message"]["content"] is None and len(calls_of(choice)) == 1
        assert streamed_calls(parts(chunks, index)) == calls_of(choice)
        assert parts(chunks, index)[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(("which", "model"), EVERY_FORMAT)
@pytest.mark.parametrize("name", ["light", "clock"])
def test_a_named_tool_is_the_one_called(request, which, model, name):
    named = {"type": "function", "function": {"name": name}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    body = {"model": model, "tools": [*TOOLS.values()], "seed": 1}
    for wish in {"tool_choice": named}, {"tool_choice": allowed, "parallel_tool_calls": False}:
        (choice,) = chat(request.getfixturevalue(which), ASK, **body, **wish)["choices"]
        assert [called for called, _ in calls_of(choice)] == [name]


def test_a_forced_call_has_only_the_arguments_that_its_tool_lists(server):
    function = {"name": "f", "parameters": {"properties": {"on": {"type": "boolean"}}}}
    tool = {"type": "function", "function": function}
    for choice in chat(server, ASK, tools=[tool], tool_choice=tool, n=8, seed=1)["choices"]:
        (call,) = choice["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]).keys() <= {"on"}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("model", "content", "calls"),
    [("hermes", "Let me see.", [OSLO, ROME]), ("llama", None, [OSLO])],
)
def test_auto_finds_the_calls_that_a_model_writes(piece_server, model, content, calls, strict):
    tool = WEATHER | {"function": WEATHER["function"] | {"strict": strict}}
    body = {"model": model, "tools": [tool], "temperature": 0}
    (choice,) = chat(piece_server, ASK, **body)["choices"]
    assert (choice["message"]["content"], calls_of(choice)) == (content, calls)
    pieces = parts(chat_stream(piece_server, ASK, **body))
    assert streamed_calls(pieces) == calls
    assert "".join(piece["delta"].get("content") or "" for piece in pieces) == (content or "")


def test_auto_keeps_to_one_call_when_told_to(piece_server):
    body = {"model": "hermes", "tools": [WEATHER], "temperature": 0, "parallel_tool_calls": False}
    assert calls_of(chat(piece_server, ASK, **body)["choices"][0]) == [OSLO]


def test_a_call_cut_short_is_content_and_ends_with_length(piece_server):
    body = {"model": "llama", "tools": [WEATHER], "temperature": 0, "max_tokens": 42}
    (choice,) = chat(piece_server, ASK, **body)["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert '"parameters": {' in choice["message"]["content"]
    assert REPLIES["llama"].startswith(choice["message"]["content"])


def test_none_offers_no_tools(piece_server):
    body = {"model": "hermes", "seed": 1, "max_tokens": 20}
    offered = chat(piece_server, ASK, tools=[WEATHER], tool_choice="none", **body)
    assert offered["choices"] == chat(piece_server, ASK, **body)["choices"]


CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a":"é"}'}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "wet"}
HISTORY = [*ASK, {"role": "assistant", "content": None, "tool_calls": [CALL]}, RESULT, RESULT]


def rendered(server, model):
    tokens = post(server, "/tokenize", model=model, messages=HISTORY, tools=[CLOCK])["tokens"]
    return post(server, "/detokenize", tokens=tokens)["prompt"]


def test_earlier_calls_reach_the_template_with_their_arguments_as_objects(piece_server):
    assert rendered(piece_server, "hermes") == (
        '(clock)[user]rain?[assistant]<tool_call>{"name": "weather", "arguments": {"a": "é"}}'
        "</tool_call>[tool]wet[tool]wet[assistant]"
    )


def test_a_template_that_knows_no_tools_is_told_of_them_in_text(server):
    text = rendered(server, "base")
    assert '{"name": "clock", "description": "The time."}' in text
    assert 'assistant\n{"name": "weather", "arguments": {"a": "é"}}<|im_end|>' in text
    assert "user\nTool result: wet\nTool result: wet<|im_end|>" in text


def tool_of(schema, *, name="f", strict=False):
    parameters = {"properties": {"a": schema}, "required": ["a"]}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def require(server, *tools):
    body = {"messages": ASK, "tools": tools, "tool_choice": "required", "max_tokens": 2}
    return server.http.post(CHAT, json=body)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)b"}, "look-around"),
        ({"type": "array", "items": {"type": "string", "pattern": r"\bx"}}, "lookarounds"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "integer range"),
        ({"type": "number", "maximum": sys.float_info.max}, "float range"),
        ({"type": "integer", "multipleOf": 2**40}, "multipleOf"),
        ({"type": "string", "maxLength": 2**63}, "regex"),
        ({"type": "object", "patternProperties": {"a": {}, "b": {}}}, "not disjoint"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(server, schema, words):
    assert require(server, tool_of(schema)).status_code == 200
    assert words in refusal(require(server, tool_of(schema, strict=True)))["message"]


def test_patterns_and_bounds_are_given_up_only_where_they_must_be(server):
    def values(*tools):
        body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        choices = chat(server, ASK, **body, n=16, seed=1, max_tokens=60)["choices"]
        calls = [c["function"] for one in choices for c in one["message"].get("tool_calls", [])]
        return {json.loads(call["arguments"])["a"] for call in calls if call["name"] == "f"}

    seven = {"type": "integer", "enum": [5, 6, 7, 8, 9], "minimum": 7, "maximum": 7}
    impossible = tool_of({"type": "string", "pattern": "^(?!a)b"}, name="g")
    assert values(tool_of(seven)) == {7}
    assert values(tool_of(seven, strict=True), impossible) == {7}
    assert {7} != values(tool_of(seven), impossible) <= {5, 6, 7, 8, 9}


def test_a_schema_that_is_invalid_is_refused_in_any_tool(server):
    tool = tool_of({"type": "dict", "pattern": "^(?!a)b"})
    assert "dict" in refusal(require(server, tool))["message"]


def test_the_format_uri_needs_llguidance_1_6_in_a_strict_tool(server):
    link = {"type": "string", "format": "uri"}
    assert require(server, tool_of(link)).status_code == 200
    response = require(server, tool_of(link, strict=True))
    if Version(version("llguidance")) < Version("1.6"):
        assert "Unknown format: uri" in refusal(response)["message"]
    else:
        assert response.status_code == 200


def test_auto_holds_a_model_without_a_format_to_the_one_that_it_is_taught(server):
    brace = str(post(server, "/tokenize", prompt="{", add_special_tokens=False)["tokens"][0])
    body = {"tools": [{"function": WEATHER["function"]}], "seed": 1, "max_tokens": 100}
    (calling,) = chat(server, ASK, logit_bias={brace: 30}, **body)["choices"]
    assert calling["message"]["tool_calls"][0]["function"]["name"] == "weather"
    (answering,) = chat(server, ASK, logit_bias={brace: -100}, **body)["choices"]
    assert answering["message"]["content"] and "tool_calls" not in answering["message"]
