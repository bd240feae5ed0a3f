"""This is the neutral request, which chat, Responses and Triton's routes all translate into."""

from dataclasses import dataclass

from app.generation.chat.conversation import ChatInput, ToolChoice
from app.generation.job import RequestHead
from app.generation.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    head: RequestHead
    prompt: str | ChatInput
    """This is a text to continue, or a conversation to reply to."""
    prompt_field: str
    """An error about the prompt names this field of the request."""
    add_special_tokens: bool
    params: SamplingParams
    max_tokens: int | None
    """With None, the output may use the rest of the context."""
    logprobs: int | None = None
    tool_choice: ToolChoice | None = None
    """With None, the reply may call no tool."""
    separate_reasoning: bool = False
    """If this is false, a model's thinking stays in the content, with its tags."""
    thinking_token_budget: int | None = None
