"""These types hold a conversation, in a form that belongs to no one route."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from app.generation.chat.shape import Json, Shape, reshape
from app.generation.chat.templates import ChatTemplate
from app.generation.chat.tools import Tool
from app.generation.tokenizer import Tokenizer
from app.sandbox.messages import RenderJob

_NOT_VARIABLES = frozenset(
    [
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "self",
        "template",
        "tokenize",
        "tokenizer",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    ]
)
"""A template's variables may not have these names, which control the rendering itself."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Each template looks for a past message's reasoning under one of these."""


@dataclass(frozen=True)
class ChatInput:
    """This is all that a chat template is given. Messages and tools have transformers' shape."""

    messages: Sequence[Json]
    tools: list[Json]
    add_generation_prompt: bool
    continue_final_message: bool
    template_kwargs: Mapping[str, Any]
    reasoning_effort: str | None = None

    @property
    def involves_tools(self) -> bool:
        return bool(self.tools) or any(
            message["role"] == "tool" or "tool_calls" in message for message in self.messages
        )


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


def check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := _NOT_VARIABLES & variables.keys():
        raise ValueError(f"`{min(taken)}` cannot be set here")
    return variables


def render_job(
    tokenizer: Tokenizer,
    template: ChatTemplate,
    chat: ChatInput,
    shape: Shape,
    default_kwargs: Mapping[str, Any],
) -> RenderJob:
    """Return the job that renders the conversation in the template's shape."""
    knows_developer = template.mentions("developer")
    given = [_for_any_template(message, knows_developer) for message in chat.messages]
    messages, tools = reshape(given, chat.tools, shape)
    variables = {**tokenizer.template_variables, **template.special_tokens, **default_kwargs}
    if effort := chat.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= {
        **chat.template_kwargs,
        "tools": tools,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message,
    }
    return RenderJob(template.text, messages, variables)


def _for_any_template(message: Json, knows_developer: bool) -> Json:
    if message["role"] == "developer" and not knows_developer:
        return message | {"role": "system"}
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if message["role"] == "assistant" and isinstance(reasoning, str):
        return dict.fromkeys(_REASONING_KEYS, reasoning) | message
    return message
