"""This module defines the body of /v1/responses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from app.api.schemas.base import Count, Items, Json, Wire, Word
from app.api.schemas.chat import ReasoningEffort
from app.api.schemas.response_input import SEND_THE_HISTORY, Input
from app.api.schemas.response_tools import ToolChoiceField, Tools
from app.api.schemas.sampling import SamplingBody, TopLogprobs
from app.api.schemas.structured_outputs import Schema
from app.api.schemas.unions import by_type
from app.generation.chat.conversation import check_variables
from app.generation.json_schema import ANY_OBJECT
from app.generation.params import SamplingParams

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class SimpleFormat(Wire):
    type: Literal["text", "json_object"]


class SchemaFormat(Wire):
    """The schema is always enforced, whatever `strict` says."""

    type: Literal["json_schema"]
    name: Word = "response"
    description: str | None = None
    definition: Schema = Field(alias="schema")
    strict: bool = True


_FORMATS: dict[str, type[Wire]] = {
    "text": SimpleFormat,
    "json_object": SimpleFormat,
    "json_schema": SchemaFormat,
}


class TextOptions(Wire):
    refused: ClassVar[Mapping[str, str]] = {"verbosity": "Ask for it in `instructions`."}
    harmless: ClassVar[Mapping[str, object]] = {"verbosity": "medium"}

    format: Annotated[
        SimpleFormat | SchemaFormat,
        by_type(_FORMATS, "Use `text`, `json_object` or `json_schema`."),
    ] = SimpleFormat(type="text")

    @property
    def required_schema(self) -> Mapping[str, Any] | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.definition
        return ANY_OBJECT if self.format.type == "json_object" else None


class ReasoningOptions(Wire):
    # The reasoning comes whole, so there is no summary of it.
    inert = frozenset({"summary", "generate_summary"})
    refused: ClassVar[Mapping[str, str]] = {
        "context": "The chat template decides which earlier reasoning the model sees.",
        "mode": "Use `reasoning.effort`.",
    }
    harmless: ClassVar[Mapping[str, object]] = {"context": "auto", "mode": "standard"}

    effort: ReasoningEffort | None = None


class ResponseBody(SamplingBody):
    inert = SamplingBody.inert | {
        "client_metadata",
        "max_tool_calls",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream_options",
    }
    refused: ClassVar[Mapping[str, str]] = {
        **SamplingBody.refused,
        "previous_response_id": SEND_THE_HISTORY,
        "conversation": SEND_THE_HISTORY,
        "background": "This server stores nothing. Wait for the response, or stream it.",
        "prompt": "This server stores no prompts. Send the text in `instructions` and `input`.",
        "truncation": "Leave early items out of `input` yourself.",
        "context_management": "Shorten `input` yourself.",
        "moderation": "This server has no moderation model; remove the field.",
        # These belong to chat.
        "n": "A response has one answer. Send several requests, or use /v1/chat/completions.",
        "messages": "Use `input`.",
        "max_tokens": "Use `max_output_tokens`.",
        "max_completion_tokens": "Use `max_output_tokens`.",
        "response_format": "Use `text.format`.",
        "reasoning_effort": "Use `reasoning.effort`.",
        "logprobs": f'Put "{_INCLUDE_LOGPROBS}" in `include`.',
        "prompt_logprobs": "Use /v1/chat/completions.",
    }
    harmless: ClassVar[Mapping[str, object]] = {
        **SamplingBody.harmless,
        "background": False,
        "truncation": "disabled",
        "context_management": [],
        "n": 1,
        "logprobs": False,
    }

    input: Input
    instructions: str | None = None
    tools: Tools = []
    tool_choice: ToolChoiceField = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    include: Items[Word] = Field([], description=f"Only `{_INCLUDE_LOGPROBS}` has an effect.")
    top_logprobs: TopLogprobs = 0
    metadata: Json = Field({}, description="Sent back in the response.")
    chat_template_kwargs: Annotated[Json, AfterValidator(check_variables)] = {}

    @property
    def wants_logprobs(self) -> bool:
        return (
            bool(self.top_logprobs or self.logprob_token_ids) or _INCLUDE_LOGPROBS in self.include
        )

    def sampling_params(self) -> SamplingParams:
        return replace(
            super().sampling_params(),
            open_ended=self.max_output_tokens is None,
            logprobs_field="top_logprobs",
        )

    def _constraints(self) -> dict[str, Any]:
        schema = self.text.required_schema
        own = {} if schema is None else {"text.format": schema}
        return own | super()._constraints()
