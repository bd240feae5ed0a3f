"""This module defines the body of /classify, which matches vLLM's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from app.api import limits
from app.api.schemas.base import Items, Word
from app.api.schemas.chat import Conversation, Message
from app.api.schemas.completions import Prompts, listed_prompts
from app.api.schemas.sampling import KeptTokens, Priority
from app.generation.prompts import Prompt


class ClassifyBody(Conversation):
    inert = frozenset({"request_id", "user"})

    input: Prompts | None = None
    messages: Annotated[Items[Message], Field(max_length=limits.MESSAGES)] = []
    use_activation: bool = Field(True, description="With false, `probs` holds the logits.")
    add_generation_prompt: bool | None = False
    add_special_tokens: bool = Field(False, description="True by default with `input`.")
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Literal["left", "right"] = "right"
    priority: Priority = 0
    cache_salt: Word | None = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.input is not None) == bool(self.messages):
            raise ValueError("Send either `input` or `messages`")
        if self.input is not None and (self.tools or self.chat_template_kwargs):
            raise ValueError("`tools` and `chat_template_kwargs` go with `messages`")
        return self

    @property
    def inputs(self) -> list[Prompt]:
        return [] if self.input is None else listed_prompts(self.input)

    @property
    def adds_special_tokens(self) -> bool:
        given = "add_special_tokens" in self.model_fields_set
        return self.add_special_tokens if given else self.input is not None
