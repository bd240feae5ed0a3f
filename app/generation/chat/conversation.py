"""This module turns a conversation into a prompt, and decides how the reply may call tools."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from app.errors import ApiError
from app.generation.chat.templates import ChatTemplate
from app.generation.chat.tools import PLAIN, CallFormat, Tool, call_format, call_grammar
from app.generation.tokenizer import Tokenizer
from app.sandbox.messages import RenderJob
from engines.protocol import Grammar

Json = dict[str, Any]


@dataclass(frozen=True)
class ChatInput:
    """This is all that a chat template is given. Messages and tools have transformers' shape."""

    messages: Sequence[Json]
    tools: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    template_kwargs: Mapping[str, Any]
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class ToolChoice:
    """This says which tools the client allows the reply to call."""

    tools: Sequence[Tool]
    optional: bool
    """This is true if the reply may be an ordinary answer instead of a call."""
    parallel: bool
    """This is true if the reply may hold several calls."""
    explicit: bool
    """This is true unless `tool_choice` is "auto". A grammar enforces every explicit choice."""


@dataclass(frozen=True)
class CallRules:
    """These rules say how a reply's tool calls are constrained and parsed."""

    form: CallFormat
    names: frozenset[str]
    grammar: Grammar | None
    """This is None if the model writes without a constraint."""


def render_job(tokenizer: Tokenizer, template: ChatTemplate, chat: ChatInput) -> RenderJob:
    """Return the job that renders the conversation, with all that the template drops rewritten."""
    messages = [dict(message) for message in chat.messages]
    if not template.mentions("developer"):
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
    if not template.mentions("tool_calls"):
        messages = _with_calls_as_text(messages)
    if chat.tools and not template.mentions("tools"):
        messages[0]["content"] = f"{_describe(chat.tools)}\n\n{messages[0]['content']}"
    variables = {
        **tokenizer.template_variables,
        **template.special_tokens,
        **chat.template_kwargs,
        "tools": chat.tools or None,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
    }
    return RenderJob(template.text, messages, variables)


def call_rules(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    choice: ToolChoice,
    answer_schema: Mapping[str, Any] | None,
) -> CallRules:
    """Return the rules for a reply's calls. A reply without a call must match `answer_schema`."""
    form = call_format(template.text)
    if choice.optional and form is PLAIN:
        raise ApiError(
            '`tool_choice: "auto"`, the default with `tools`, needs a chat template in the '
            'Hermes/Qwen or Llama 3 format, and this one is neither. Send "required", "none" or '
            "a named tool.",
            param="tool_choice",
            code="unsupported_value",
        )
    names = frozenset(tool.name for tool in choice.tools)
    strict = any(tool.strict for tool in choice.tools)
    if not choice.explicit and choice.parallel and answer_schema is None and not strict:
        return CallRules(form, names, None)
    grammar = call_grammar(
        form,
        choice.tools,
        tokenizer.added_tokens,
        parallel=choice.parallel,
        optional=choice.optional,
        answer_schema=answer_schema,
        end_token=template.end_token,
    )
    return CallRules(form, names, grammar)


def _with_calls_as_text(messages: list[Json]) -> list[Json]:
    """Rewrite tool calls and results as plain text, for a template that would drop them.

    Consecutive results share one user turn, because roles must alternate.
    """
    for message in messages:
        calls = [_json(call["function"]) for call in message.pop("tool_calls", ())]
        if calls:
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    turns: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "\n".join(f"Tool result: {message['content']}" for message in run)
            turns.append({"role": "user", "content": results})
        else:
            turns += run
    return turns


def _describe(definitions: list[Json]) -> str:
    """Describe the tools in plain text, for a template that would drop them."""
    listing = "\n".join(_json(definition["function"]) for definition in definitions)
    usage = 'To call one, answer with {"name": <its name>, "arguments": <a JSON object>}.'
    return f"You have these tools:\n{listing}\n{usage}"


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
