"""This module translates a chat body into the neutral types of `generation.chat`."""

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


def chat_input(body: Conversation, tools: Sequence[ToolDefinition]) -> ChatInput:
    """Return the body's conversation, with `tools` as the tools that the prompt shows."""
    add_generation_prompt = body.add_generation_prompt
    if add_generation_prompt is None:
        add_generation_prompt = not body.continue_final_message
    return ChatInput(
        messages=[_plain_message(message) for message in body.messages],
        tools=[tool.model_dump(exclude_unset=True) for tool in tools],
        add_generation_prompt=add_generation_prompt,
        continue_final_message=body.continue_final_message,
        template_kwargs=body.chat_template_kwargs,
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
