"""This module translates a chat body into the neutral request."""

from collections.abc import Sequence
from contextlib import suppress

from app.api.json_input import parse_json
from app.api.schemas.base import Json
from app.api.schemas.chat import (
    AllowedToolsChoice,
    ChatBody,
    Conversation,
    Message,
    ToolCall,
    ToolDefinition,
)
from app.errors import ApiError
from app.generation.chat.conversation import ChatInput, ToolChoice
from app.generation.chat.tools import Tool
from app.generation.job import RequestHead
from app.generation.request import GenerationRequest


def generation_request(
    body: ChatBody, head: RequestHead, *, separate_reasoning: bool
) -> GenerationRequest:
    budget = body.thinking_token_budget
    return GenerationRequest(
        head=head,
        prompt=chat_input(body, [] if body.tool_choice == "none" else body.tools),
        prompt_field="messages",
        add_special_tokens=body.add_special_tokens,
        params=body.sampling_params(),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        tool_choice=tool_choice(body),
        separate_reasoning=separate_reasoning,
        thinking_token_budget=None if budget == -1 else budget,
    )


def chat_input(body: Conversation, tools: Sequence[ToolDefinition]) -> ChatInput:
    """Return the body's conversation, with `tools` as the tools that the prompt shows."""
    add_generation_prompt = body.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not body.continue_final_message
    documents = {"documents": body.documents} if body.documents else {}
    return ChatInput(
        messages=[_plain_message(message) for message in body.messages],
        tools=[{"type": tool.type} | tool.model_dump(exclude_unset=True) for tool in tools],
        add_generation_prompt=add_generation_prompt,
        continue_final_message=body.continue_final_message,
        template_kwargs=documents | body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
    )


def tool_choice(body: ChatBody) -> ToolChoice | None:
    """Return which tools the reply may call, or None if it may call none."""
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    if isinstance(choice, ToolDefinition):
        allowed, optional, parallel = [choice], False, False
    elif isinstance(choice, AllowedToolsChoice):
        allowed, optional = choice.allowed_tools.tools, choice.allowed_tools.mode == "auto"
    else:
        allowed, optional = body.tools, choice == "auto"
    names = {tool.function.name for tool in allowed}
    functions = [tool.function for tool in body.tools if tool.function.name in names]
    if not names or len(functions) < len(names):
        raise ApiError(
            "`tool_choice` asks for a tool that is not in `tools`. Define it there.",
            param="tool_choice",
            code="invalid_value",
        )
    tools = [Tool(f.name, f.parameters, f.strict) for f in functions]
    return ToolChoice(tools, optional=optional, parallel=parallel, explicit=choice != "auto")


def _plain_message(message: Message) -> Json:
    """Return a message as templates expect it. Its extra keys, such as `name`, are kept."""
    plain: Json = {**(message.model_extra or {}), "role": message.role, "content": message.text}
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    return plain


def _plain_call(call: ToolCall) -> Json:
    """Return a past tool call with its arguments parsed.

    Templates serialise the arguments themselves, so JSON text would be quoted twice.
    """
    arguments = call.function.arguments
    if isinstance(arguments, str):
        # The arguments of a call that was cut short are not JSON, and stay as text.
        with suppress(ApiError):
            arguments = parse_json(arguments.encode() or b"{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
