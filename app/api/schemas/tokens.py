"""This module defines the bodies of /tokenize and /detokenize, which match vLLM's."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from app.api import limits
from app.api.schemas.base import PACKED, Addressed, Items
from app.api.schemas.chat import Conversation, Message


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(max_length=limits.MESSAGES)] = []
    add_special_tokens: bool = Field(False, description="True by default with `prompt`.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("Send either `prompt` or `messages`")
        if self.prompt is not None and (self.tools or self.chat_template_kwargs):
            raise ValueError("`tools` and `chat_template_kwargs` go with `messages`")
        return self

    @property
    def adds_special_tokens(self) -> bool:
        given = "add_special_tokens" in self.model_fields_set
        return self.add_special_tokens if given else self.prompt is not None


class DetokenizeBody(Addressed):
    tokens: Annotated[Items[int], PACKED]
