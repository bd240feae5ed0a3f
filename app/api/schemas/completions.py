"""This module defines the body of /v1/completions."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from app.api import limits
from app.api.schemas.base import PACKED, Count, Items, expecting
from app.api.schemas.sampling import Choices, SamplingBody, TopLogprobs
from app.generation.prompts import Prompt

TokenIds = Annotated[Items[int], Field(min_length=1), PACKED]
Prompts = Annotated[
    str
    | TokenIds
    | Annotated[Items[str], Field(min_length=1, max_length=limits.CHOICES)]
    | Annotated[Items[TokenIds], Field(min_length=1, max_length=limits.CHOICES)],
    Field(union_mode="left_to_right"),
    expecting(f"a string, one or more token ids, or a list of 1 to {limits.CHOICES} of either"),
]


def listed_prompts(given: Prompts) -> list[Prompt]:
    single = isinstance(given, str) or isinstance(given[0], int)
    return [given] if single else given  # type: ignore[list-item, return-value]


class CompletionBody(SamplingBody):
    refused: ClassVar[Mapping[str, str]] = {
        **SamplingBody.refused,
        "suffix": "Write the model's fill-in-the-middle tokens into `prompt` instead.",
    }
    harmless: ClassVar[Mapping[str, object]] = {**SamplingBody.harmless, "suffix": ""}

    prompt: Prompts
    max_tokens: Count = 16
    best_of: Choices | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before", json_schema_input_type=TopLogprobs | bool | None)
    @classmethod
    def _count_from_boolean(cls, value: object) -> object:
        """SkyRL sends `true`, which vLLM reads as 1."""
        if isinstance(value, bool):
            return 1 if value else None
        return value

    @property
    def prompts(self) -> list[Prompt]:
        return listed_prompts(self.prompt)
