import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.generation.chat.call_formats import (
    GEMMA4,
    GLM,
    HERMES,
    LFM2,
    LLAMA3,
    MISTRAL,
    MISTRAL_LIST,
    PYTHONIC,
    QWEN_XML,
)
from app.generation.chat.calls import CallParser
from app.generation.chat.tools import Tool
from tests.app.generation.chat.samples import OSLO, TIME, TOOLS, TWO_CALLS, name_of

CITY = ("weather", {"city": "Oslo"})
CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
SAME = None
"""The content is the whole reply."""


def weather(**arguments):
    return [("weather", arguments)]


def xml(**texts):
    parameters = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, text in texts.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


def hermes(arguments):
    return f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'


CASES = [
    *((form, text, "", [OSLO, TIME]) for form, text in TWO_CALLS.items()),
    *(
        (form, f"Let me see.\n\n{text}\n", "Let me see.", [OSLO, TIME])
        for form, text in TWO_CALLS.items()
        if not form.bare
    ),
    (HERMES, "1 < 2, <tool and {braces}\n", SAME, []),
    (HERMES, "It ends in <tool_ca", SAME, []),
    (HERMES, f"<<tool_call>{CALL}</tool_call> Done.", "< Done.", [CITY]),
    (HERMES, f"<tool_call>{CALL}", "", [CITY]),
    (HERMES, f"<tool_call>{CALL}<tool_call>{CALL}</tool_call> And", " And", [CITY, CITY]),
    (HERMES, '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}', "", [CITY]),
    (HERMES, '<tool_call>{"name": "weather"}</tool_call>', "", weather()),
    (HERMES, '<tool_call>{"name": "other", "arguments": {}}</tool_call>', SAME, []),
    (HERMES, f"Use <tool_call> so:\n<tool_call>{CALL}", "Use <tool_call> so:", [CITY]),
    (HERMES, hermes(r'{"a": "\"}</tool_call>\\"}'), "", weather(a='"}</tool_call>\\')),
    (HERMES, hermes('{"city": "two\nlines"}'), "", weather(city="two\nlines")),
    (HERMES, hermes(r'"{\"city\": \"Oslo\"}"'), "", [CITY]),
    (HERMES, hermes('{"city": "say "hi""}'), SAME, []),
    (HERMES, hermes('{"days": NaN}'), SAME, []),
    (HERMES, hermes(r'{"city": "\ud83d"}'), SAME, []),
    (HERMES, hermes("[1]"), SAME, []),
    (LLAMA3, f"<|python_tag|>{CALL}", "", [CITY]),
    (LLAMA3, '\n{"type": "function", ' + CALL[1:], "", [CITY]),
    (LLAMA3, f"Write {CALL} to call it.", SAME, []),
    (LLAMA3, '{"name": "Ada", "age": 36}', SAME, []),
    (MISTRAL, '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}', "", [CITY]),
    (MISTRAL_LIST, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1B2c3D4e"}}]', "", [CITY]),
    (QWEN_XML, xml(city="  42\n", days="42"), "", weather(city="  42\n", days=42)),
    (QWEN_XML, xml(city='"a"', days="soon"), "", weather(city='"a"', days="soon")),
    (QWEN_XML, xml(other="[1, True, 'a']"), "", weather(other=[1, True, "a"])),
    (QWEN_XML, xml(city="</tool_call>"), "", weather(city="</tool_call>")),
    (
        GLM,
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
        "",
        [CITY],
    ),
    (
        GEMMA4,
        '<|tool_call>call:weather{a-b:[{c:<|"|>x,y:"}\\n\n<|"|>},null,-1.5]}<tool_call|>',
        "",
        weather(**{"a-b": [{"c": 'x,y:"}\\n\n'}, None, -1.5]}),
    ),
    (
        PYTHONIC,
        r"""<|python_start|>[weather(from='it\'s\n\d', b=(None, true), c={'d': ""},)]"""
        "<|python_end|>",
        "",
        weather(**{"from": "it's\n\\d", "b": [None, True], "c": {"d": ""}}),
    ),
    (PYTHONIC, r'[weather(city="""a"b\ud83e\udd9c""")]', "", weather(city='a"b🦜')),
    (PYTHONIC, "[1] is a note.", SAME, []),
    (PYTHONIC, "[weather('Oslo')]", SAME, []),
    (LFM2, "<|tool_call_start|>[weather(days=1 + 1)]<|tool_call_end|>", SAME, []),
]


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def parse(form, pieces, tools=TOOLS):
    parser, content, calls = CallParser(form, tools), "", []
    for i, piece in enumerate(pieces):
        for part in parser.push(piece, last=i == len(pieces) - 1):
            assert part.text
            if part.kind == "content":
                content += part.text
            elif part.kind == "call":
                name = part.text
            else:
                calls.append((name, json.loads(part.text.encode(), parse_constant=refuse)))
    assert parser.count == len(calls)
    return content, calls


@pytest.mark.parametrize(("form", "text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_a_reply_splits_the_same_wherever_it_is_cut(form, text, content, calls):
    expected = (text if content is SAME else content, calls)
    assert parse(form, list(text)) == expected
    for at in range(len(text) + 1):
        assert parse(form, [text[:at], text[at:]]) == expected


@pytest.mark.parametrize("form", TWO_CALLS, ids=name_of)
def test_a_reply_that_ends_early_has_only_its_complete_calls(form):
    text = TWO_CALLS[form]
    for end in range(1, len(text)):
        content, calls = parse(form, [text[:end]])
        assert (content, calls) == parse(form, list(text[:end]))
        assert calls == [OSLO, TIME][: len(calls)]
        assert calls or content == text[:end]


@pytest.mark.parametrize("form", TWO_CALLS, ids=name_of)
def test_a_format_writes_past_calls_as_the_model_does(form):
    calls = [{"name": name, "arguments": arguments} for name, arguments in (OSLO, TIME)]
    assert form.write(calls) == TWO_CALLS[form]


@given(data=st.data(), form=st.sampled_from(list(TWO_CALLS)))
def test_any_mixture_of_tags_and_calls_streams_as_it_reads_whole(data, form):
    whole = TWO_CALLS[form]
    atoms = [*form.tags, whole, whole[: len(whole) // 2], *'{}[]"\\ \n<;a']
    text = "".join(data.draw(st.lists(st.sampled_from(atoms), min_size=1)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    content, calls = parse(form, [text])
    assert parse(form, pieces) == (content, calls)
    assert calls or content == text


def test_content_and_each_closed_call_are_passed_on_at_once():
    parser = CallParser(HERMES, TOOLS)
    assert [part.text for part in parser.push("Well, \n<tool", last=False)] == ["Well,"]
    parts = parser.push(f"_call>{CALL}</tool_call>", last=False)
    assert [part.text for part in parts] == ["weather", '{"city": "Oslo"}']


def test_a_number_keeps_every_digit():
    arguments = '{"days": 0.12345678901234567890123}'
    assert CallParser(HERMES, TOOLS).push(hermes(arguments), last=True)[1].text == arguments


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["true", "1"]}, "true", "true"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12345", "12345"),
        ({"type": "string", "pattern": "^[0-9]+$"}, '"12345"', "12345"),
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"type": "boolean"}, "False", False),
    ],
)
def test_the_schema_gives_an_unquoted_value_its_type(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}}
    tools = {"weather": Tool("weather", parameters, strict=False)}
    assert parse(QWEN_XML, [xml(a=text)], tools) == ("", weather(a=value))


@pytest.mark.parametrize("form", TWO_CALLS, ids=name_of)
def test_deep_nesting_and_endless_openings_are_content(form):
    head = TWO_CALLS[form].partition("Oslo")[0]
    for text in (head * 20_000, head.rstrip('"<|>') + "[" * 100_000):
        assert parse(form, [text]) == (text, [])


@pytest.mark.parametrize(
    ("form", "family"), [(HERMES, "qwen3"), (QWEN_XML, "qwen3_5"), (GEMMA4, "gemma4")]
)
def test_transformers_own_parser_finds_the_same_calls(form, family):
    parsing = pytest.importorskip("transformers.utils.chat_parsing")
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as known

    (template,) = [template for families, template in known.items() if family in families]
    # Its pattern for Gemma's names has no hyphen.
    text = TWO_CALLS[form].replace("get-time", "weather")
    tools = [{"name": "weather", "parameters": TOOLS["weather"].parameters}]
    theirs = parsing.parse_response(text, template, prefix="", tools=tools)["tool_calls"]
    assert parse(form, [text])[1] == [tuple(call["function"].values()) for call in theirs]
