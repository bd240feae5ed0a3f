"""This module defines the items in the `input` of /v1/responses.

Clients send a response's output back as it came, so items may have other fields, such as `id`.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from app.api import limits
from app.api.schemas.base import Items
from app.api.schemas.chat import Open, RefusalPart
from app.api.schemas.unions import by_type, text_or

SEND_THE_HISTORY = (
    "This server stores nothing. Send the whole conversation in `input`, with the items of each "
    "earlier response's `output`."
)


class InputText(Open):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_PARTS: dict[str, type[Open]] = {
    "input_text": InputText,
    "output_text": InputText,
    "text": InputText,
    "refusal": RefusalPart,
}
_READS_TEXT = "This server reads no images, audio or files. Send their text as `input_text`."
_Parts = Items[Annotated[InputText | RefusalPart, by_type(_PARTS, _READS_TEXT)]]
Content = Annotated[str | _Parts, text_or(_Parts)]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class InputMessage(Open):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Literal["commentary", "final_answer"] | None = None


class InputReasoning(Open):
    """Only the server that wrote an item's `encrypted_content` can read it, so it is left out."""

    type: Literal["reasoning"]
    content: Items[InputText] = []
    summary: Items[InputText] = []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content or self.summary)


class InputCall(Open):
    call_id: str
    name: str
    namespace: str = ""


class InputFunctionCall(InputCall):
    type: Literal["function_call"]
    arguments: str


class InputCustomCall(InputCall):
    type: Literal["custom_tool_call"]
    input: str


class InputCallOutput(Open):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content


InputItem = InputMessage | InputReasoning | InputFunctionCall | InputCustomCall | InputCallOutput

_ITEMS: dict[str, type[Open]] = {
    "message": InputMessage,
    "reasoning": InputReasoning,
    "function_call": InputFunctionCall,
    "function_call_output": InputCallOutput,
    "custom_tool_call": InputCustomCall,
    "custom_tool_call_output": InputCallOutput,
}
_OTHER_ITEMS = "Send messages, reasoning, and the calls and outputs of function or custom tools."


def _refuse_reference(item: Any) -> Any:
    # A reference may leave its type out, as a message may.
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(f"It refers to a stored item. {SEND_THE_HISTORY}")
    return item


_Item = Annotated[
    InputItem, by_type(_ITEMS, _OTHER_ITEMS, default="message"), BeforeValidator(_refuse_reference)
]
_Items = Annotated[Items[_Item], Field(max_length=limits.MESSAGES)]
Input = Annotated[str | _Items, text_or(_Items)]
