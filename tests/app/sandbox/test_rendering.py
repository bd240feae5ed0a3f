"""The sandbox writes exactly the prompt that transformers' `apply_chat_template` writes."""

import pytest

from app.errors import ApiError
from app.generation.chat.conversation import ChatInput, render_job
from app.generation.chat.rendering import render_if_cheap
from app.generation.chat.shape import Shape
from app.generation.chat.templates import ChatTemplate
from tests.support.models import CHAT_TEMPLATE

EVERY_FEATURE = """\
{{ bos_token }}{{ eos_token }}{{ strftime_now('%Y') | length }}
  {% for tool in tools or [] %}
{{ tool | tojson }}{{ tool | tojson(indent=2, sort_keys=true) }}
  {% endfor %}
{{ documents }} {{ number }} {{ add_generation_prompt }} {{ continue_final_message }}
{% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ m.tool_calls }}{{ m.content | trim }}{% endgeneration %}<end>
    {% if loop.index > 9 %}{% break %}{% endif %}
{% endfor %}
"""
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é & 🦜>", "a": 1.0}}]
MESSAGES = [
    {"role": "system", "content": "rules"},
    {"role": "user", "content": " hello\r\n\0"},
    {"role": "assistant", "content": "Well, "},
]


def job_for(tokenizer, template, messages=MESSAGES, tools=(), add=True, carry_on=False, **kwargs):
    chat = ChatInput(messages, list(tools), add, carry_on, kwargs)
    return render_job(tokenizer, ChatTemplate(template, {}), chat, Shape(tools="given"), {})


async def test_prompts_equal_transformers_own(sandbox, byte_tokenizer, tiny_hf):
    variables = {"number": 10**30, "documents": [{"title": "t"}], "eos_token": "mine"}
    for template, tools in [(CHAT_TEMPLATE, []), (EVERY_FEATURE, []), (EVERY_FEATURE, TOOLS)]:
        for add, carry_on in [(True, False), (False, False), (False, True)]:
            for kwargs in ({}, variables):
                job = job_for(byte_tokenizer, template, MESSAGES, tools, add, carry_on, **kwargs)
                assert await sandbox.render(job.pack()) == tiny_hf.apply_chat_template(
                    MESSAGES,
                    tools or None,
                    chat_template=template,
                    add_generation_prompt=add,
                    continue_final_message=carry_on,
                    tokenize=False,
                    **kwargs,
                )


async def test_both_ways_refuse_to_continue_and_begin_a_message(sandbox, byte_tokenizer):
    job = job_for(byte_tokenizer, CHAT_TEMPLATE, carry_on=True)
    with pytest.raises(ApiError, match="not compatible"):
        await sandbox.render(job.pack())
    with pytest.raises(ApiError, match="not compatible"):
        render_if_cheap(byte_tokenizer, job)


def test_only_a_plain_chat_with_the_models_template_skips_the_sandbox(byte_tokenizer):
    def is_cheap(template=CHAT_TEMPLATE, **arguments):
        return bool(render_if_cheap(byte_tokenizer, job_for(byte_tokenizer, template, **arguments)))

    assert is_cheap() and is_cheap(enable_thinking=False, reasoning_effort="low")
    assert not is_cheap("an adapter's")
    assert not is_cheap(tools=TOOLS)
    assert not is_cheap(messages=MESSAGES * 100)
    assert not is_cheap(messages=[{"role": "user", "content": "", "nested": [[]]}])
    assert not is_cheap(eos_token="a" * 1000)
    assert not is_cheap(indent=10**9)
