"""This module defines the body of /v1/chat/completions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from app.api import limits
from app.api.schemas.base import Addressed, Count, Items, Json, Wire, expecting
from app.api.schemas.sampling import SamplingBody, TopLogprobs
from app.api.schemas.structured_outputs import check_schema_size
from app.generation.chat.conversation import check_variables
from app.generation.params import SamplingParams

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Open(Wire):
    """This object allows unknown fields, which SDKs and other servers add to a chat's history."""

    model_config = ConfigDict(extra="allow")


class TextPart(Open):
    type: Literal["text"]
    text: str


class RefusalPart(Open):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class CalledFunction(Open):
    name: str
    arguments: Annotated[str | Json, expecting("JSON text")] = "{}"


class ToolCall(Open):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Open):
    refused: ClassVar[Mapping[str, str]] = {
        "audio": "This server reads text only.",
        "function_call": "Use `tool_calls`.",
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Items[TextPart | RefusalPart],
        expecting("a string or a list of text parts; this server reads no images, audio or files"),
    ] = ""
    refusal: str = ""
    tool_calls: Items[ToolCall] = []

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs `content`")
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content or self.refusal
        return "\n".join(part.text for part in self.content)


class Function(Open):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class ToolDefinition(Wire):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Wire):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[ToolDefinition], Field(min_length=1, max_length=limits.TOOLS)]


class AllowedToolsChoice(Wire):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _check_tools(tools: list[ToolDefinition]) -> list[ToolDefinition]:
    check_schema_size([tool.model_dump() for tool in tools])
    if len({tool.function.name for tool in tools}) < len(tools):
        raise ValueError("Two tools have the same name")
    return tools


class Conversation(Addressed):
    """These fields decide the prompt. /tokenize takes them too."""

    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[
        Items[ToolDefinition], Field(max_length=limits.TOOLS), AfterValidator(_check_tools)
    ] = []
    chat_template_kwargs: Annotated[Json, AfterValidator(check_variables)] = {}
    reasoning_effort: ReasoningEffort | None = None
    documents: Annotated[Items[dict[str, str]], Field(max_length=limits.MESSAGES)] = []
    add_generation_prompt: bool | None = Field(None, description="True unless continuing.")
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatBody(Conversation, SamplingBody):
    inert = SamplingBody.inert | {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
    refused: ClassVar[Mapping[str, str]] = {
        **SamplingBody.refused,
        "audio": "This server writes text only.",
        "modalities": "This server writes text only.",
        "functions": "Use `tools`.",
        "function_call": "Use `tool_choice`.",
        "verbosity": "Ask for it in a system message.",
        "web_search_options": "Offer your own search in `tools`.",
        "moderation": "This server has no moderation model; remove the field.",
        "chat_template": "Put a chat_template.jinja in the adapter's folder.",
    }
    harmless: ClassVar[Mapping[str, object]] = {
        **SamplingBody.harmless,
        "modalities": ["text"],
        "verbosity": "medium",
    }

    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = None
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | ToolDefinition | AllowedToolsChoice,
        expecting('"none", "auto", "required", a named function or allowed tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    echo: bool = False
    return_prompt_text: bool = False

    def sampling_params(self) -> SamplingParams:
        open_ended = self.max_completion_tokens is None and self.max_tokens is None
        return replace(super().sampling_params(), open_ended=open_ended)
