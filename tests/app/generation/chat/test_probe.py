"""A template's shape is found by rendering, so each of these has one real template's quirk."""

from dataclasses import replace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from app.generation.chat import call_formats as formats
from app.generation.chat.flags import check_chat_flags, with_format
from app.generation.chat.probe import probe_text, probe_tools
from app.generation.chat.shape import Shape, reshape
from app.settings import Settings
from engines.protocol import StartupError

TOOL = {"type": "function", "function": {"name": "clock"}}
USER = {"role": "user", "content": "time?"}
SYSTEM = {"role": "system", "content": "rule"}
TEXT = "[{{ m.role }}]{{ m.content or '' }}"
CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
CALLS = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
WRITTEN = '<tool_call>{"name": "clock", "arguments": {"zone": "é"}}</tool_call>'
AS_TEXT = WRITTEN.replace(">{", ">\n{").replace("}<", "}\n<")


def template(turn, tools="{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"):
    return tools + "{% for m in messages %}" + turn + "{% endfor %}"


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def history(*ids, text="", arguments=None):
    function = {"name": "clock", "arguments": arguments or {"zone": "é"}}
    calls = [{"id": i, "type": "function", "function": function} for i in ids]
    results = [{"role": "tool", "tool_call_id": i, "content": f"noon {i}"} for i in reversed(ids)]
    return [USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


async def prompt(text, messages, tools=(TOOL,), parser="auto"):
    def write(messages, tools, shape):
        messages, tools = reshape(messages, list(tools), shape)
        return render_jinja_template([messages], tools, chat_template=text)[0][0]

    async def render(*arguments):
        try:
            return write(*arguments)
        except Exception:
            return None

    shape = await probe_text(render)
    if tools:
        shape = with_format(await probe_tools(render, shape, text), parser, {})
    return write(messages, tools, shape)


@pytest.mark.parametrize(
    "turn",
    [
        TEXT + CALLS,
        TEXT + "{% if m.content is none %}" + CALLS + "{% endif %}",
        "[{{ m.role }}]{{ m.content + '' }}" + CALLS,
        TEXT
        + '{% for c in m.tool_calls %}{{ \'<tool_call>{"name": "\' + c.function.name'
        + " + '\", \"arguments\": ' + c.function.arguments + '}</tool_call>' }}{% endfor %}",
        TEXT
        + '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
        + '"arguments": {{ c.function.arguments }}}</tool_call>{% endfor %}',
        "[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS,
        TEXT + refuse_if("m.tool_call_id and m.tool_call_id | length != 9") + CALLS,
    ],
    ids=["plain", "null content", "no null", "joins", "prints", "parts", "short ids"],
)
async def test_a_call_and_its_result_reach_the_prompt_whatever_the_template_expects(turn):
    expected = f"(clock)[user]time?[assistant]{WRITTEN}[tool]noon call_1"
    assert await prompt(template(turn), history("call_1")) == expected


async def test_a_call_beside_text_becomes_text_if_the_template_would_drop_it():
    text = template(TEXT + "{% if m.content is none %}" + CALLS + "{% endif %}")
    assert f"[assistant]Wait.\n{AS_TEXT}[tool]" in await prompt(text, history("a", text="Wait."))


@pytest.mark.parametrize(
    "calls",
    [
        refuse_if("m.tool_calls | length > 1") + CALLS,
        CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
    ],
)
async def test_calls_take_turns_with_their_results_if_a_message_holds_only_one(calls):
    assert await prompt(template(TEXT + calls), history("a", "b")) == (
        f"(clock)[user]time?[assistant]{WRITTEN}[tool]noon a[assistant]{WRITTEN}[tool]noon b"
    )


async def test_results_become_a_user_message_if_the_template_has_no_tool_role():
    text = template(refuse_if("m.role == 'tool'") + TEXT + CALLS)
    assert (await prompt(text, history("a"))).endswith(f"{WRITTEN}[user]Tool result: noon a")


async def test_a_format_that_the_template_only_asks_for_is_used_for_the_history():
    text = "Call with <tool_call>." + template(TEXT)
    assert (await prompt(text, history("a"))).endswith(f"[assistant]{AS_TEXT}[tool]noon a")


async def test_an_unknown_format_gives_way_to_the_one_that_is_taught():
    text = template(TEXT + CALLS.replace(CALL, "<go>{{ c.function.arguments }}</go>"))
    written = await prompt(text, history("a"))
    assert written.startswith('[user]You have these tools:\n{"name": "clock"}\nTo call one')
    assert '[assistant]{"name": "clock", "arguments": {"zone": "é"}}[user]Tool result' in written
    assert "<go>" in await prompt(text, history("a"), parser="hermes")


async def test_a_named_format_is_taught_to_a_template_that_knows_no_tools():
    written = await prompt(template(TEXT, ""), history("a", arguments="{cut"), parser="pythonic")
    assert 'answer with [NAME(PARAMETER="VALUE")].' in written
    assert '[assistant][clock(arguments="{cut")][tool]noon a' in written


async def test_a_tool_gets_the_optional_keys_that_its_template_needs():
    tools = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    assert await prompt(template(TEXT + CALLS, tools), [USER]) == "clock[user]time?"


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        ("false", "[system]rule[system]rule[user]time?[system]rule[user]time?"),
        ("m.role == 'system' and not loop.first", "[system]rule\n\nrule[user]time?[user]@"),
        ("m.role == 'system'", "[user]rule\n\nrule\n\ntime?[user]@"),
        ("(m.role == 'user') != (loop.index is odd)", "[user]rule\n\nrule\n\ntime?\n\n@"),
    ],
)
async def test_system_messages_move_only_where_the_template_refuses_them(refusal, expected):
    messages = [SYSTEM, SYSTEM, USER, SYSTEM, USER]
    written = await prompt(template(refuse_if(refusal) + TEXT), messages, tools=())
    assert written == expected.replace("@", "rule\n\ntime?")


async def test_tools_in_text_are_not_dropped_with_the_system_message():
    text = template("{% if m.role != 'system' %}" + TEXT + "{% endif %}", "")
    assert await prompt(text, [SYSTEM, USER], tools=()) == "[user]time?"
    assert "clock" in await prompt(text, [SYSTEM, USER])


def test_a_name_that_covers_two_formats_goes_by_the_template_and_then_the_tokenizer():
    tags, listed = {"[TOOL_CALLS]": 1, "[ARGS]": 2}, replace(Shape(), form=formats.MISTRAL_LIST)
    assert with_format(listed, "mistral", tags).form is formats.MISTRAL_LIST
    assert with_format(Shape(), "mistral", tags).form is formats.MISTRAL
    assert with_format(Shape(), "mistral", {"[TOOL_CALLS]": 1}).form is formats.MISTRAL_LIST


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reasoning_parser": "openai_gptoss"}, "--reasoning-parser openai_gptoss .* qwen3"),
        ({"tool_call_parser": "xlam"}, "--tool-call-parser xlam .* Give auto.* hermes"),
        ({"default_chat_template_kwargs": '{"tools": []}'}, "kwargs: `tools` cannot be set"),
    ],
)
def test_a_bad_flag_stops_the_start_with_a_remedy(flags, message):
    with pytest.raises(StartupError, match=message):
        check_chat_flags(Settings(model="m", **flags))
