"""This module joins a request's input items into chat messages.

One turn of the model is several items: its reasoning, its text and each call. Neighbouring items
of any one speaker become one message, since many templates demand that roles alternate, and take
only one system message.
"""

from collections.abc import Sequence
from itertools import groupby

from app.api.responses.tools import CUSTOM_ARGUMENT
from app.api.schemas.base import Json
from app.api.schemas.chat import CalledFunction, Message, ToolCall
from app.api.schemas.response_input import (
    SEND_THE_HISTORY,
    InputCall,
    InputCallOutput,
    InputCustomCall,
    InputFunctionCall,
    InputItem,
    InputMessage,
    InputReasoning,
    text_of,
)
from app.api.schemas.response_tools import full_name
from app.errors import ApiError


def chat_messages(instructions: str | None, given: str | Sequence[InputItem]) -> list[Message]:
    items: list[InputItem] = []
    if instructions:
        items.append(InputMessage(role="system", content=instructions))
    if isinstance(given, str):
        items.append(InputMessage(role="user", content=given))
    else:
        _check_outputs_have_calls(given)
        items += [item for item in given if not isinstance(item, InputReasoning) or item.text]
    if not items:
        raise ApiError(
            "`input` has nothing to answer. Add a message.", param="input", code="invalid_value"
        )
    messages: list[Message] = []
    for speaker, turn in groupby(items, _speaker):
        if speaker == "tool":
            messages += [_tool_message(item) for item in turn if isinstance(item, InputCallOutput)]
        else:
            messages.append(_joined(list(turn)))
    return messages


def _check_outputs_have_calls(items: Sequence[InputItem]) -> None:
    call_ids = set()
    for index, item in enumerate(items):
        if isinstance(item, InputCall):
            call_ids.add(item.call_id)
        elif isinstance(item, InputCallOutput) and item.call_id and item.call_id not in call_ids:
            param = f"input[{index}].call_id"
            raise ApiError(
                f"`{param}` matches no call before it. {SEND_THE_HISTORY}",
                param=param,
                code="invalid_value",
            )


def _speaker(item: InputItem) -> str:
    if isinstance(item, InputMessage):
        return "system" if item.role == "developer" else item.role
    return "tool" if isinstance(item, InputCallOutput) else "assistant"


def _tool_message(item: InputCallOutput) -> Message:
    fields = {"role": "tool", "content": text_of(item.output), "tool_call_id": item.call_id}
    return Message.model_validate(fields)


def _joined(turn: list[InputItem]) -> Message:
    texts = [item for item in turn if isinstance(item, InputMessage)]
    thoughts = [item.text for item in turn if isinstance(item, InputReasoning)]
    calls = [item for item in turn if isinstance(item, InputFunctionCall | InputCustomCall)]
    fields: Json = {
        "role": texts[0].role if texts else "assistant",
        "content": "\n\n".join(filter(None, [text_of(item.content) for item in texts])),
        "tool_calls": [_tool_call(call) for call in calls],
    }
    if thoughts:
        fields["reasoning_content"] = "\n\n".join(thoughts)
    if texts and texts[-1].phase:
        fields["phase"] = texts[-1].phase
    return Message.model_validate(fields)


def _tool_call(call: InputFunctionCall | InputCustomCall) -> ToolCall:
    arguments = {CUSTOM_ARGUMENT: call.input} if call.type == "custom_tool_call" else call.arguments
    function = CalledFunction(name=full_name(call.namespace, call.name), arguments=arguments)
    return ToolCall(id=call.call_id, function=function)
