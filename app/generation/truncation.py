"""This module cuts a prompt down, as `truncate_prompt_tokens` and `truncation_side` ask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from app.errors import ApiError
from app.generation import prompts
from app.generation.tokenizer import Tokenizer

WHAT_FITS = -1


@dataclass(frozen=True)
class Truncation:
    tokens: int
    """This many tokens are kept. `WHAT_FITS` keeps as many as leave room for `max_tokens`."""
    side: Literal["left", "right"] = "left"
    """The tokens are dropped from this side."""

    def length(self, max_model_len: int, max_tokens: int) -> int:
        """Return how many tokens a prompt may keep."""
        if self.tokens > max_model_len:
            raise ApiError(
                f"`truncate_prompt_tokens` is {self.tokens}, above this model's maximum context "
                f"length of {max_model_len} tokens. Lower it, or send -1 to keep what fits.",
                param="truncate_prompt_tokens",
                code="invalid_value",
            )
        # If not even one token fits, the request is refused later, as any other too long one is.
        return max(max_model_len - max_tokens, 1) if self.tokens == WHAT_FITS else self.tokens

    def cut(self, tokens: Sequence[int], length: int) -> Sequence[int]:
        return tokens[-length:] if self.side == "left" else tokens[:length]


def encode_whole(
    tokenizer: Tokenizer, text: str, *, add_special_tokens: bool, max_model_len: int, param: str
) -> list[int]:
    """Return all the tokens of a text that will be truncated.

    Where a token starts can depend on text that is far away, as in a long run of digits. So the
    part that is dropped is tokenized too, and the limit on characters is what bounds the work.
    """
    most = prompts.max_characters(max_model_len)
    if len(text) > most:
        raise ApiError(
            f"`{param}` has over {most} characters, which is the limit even with "
            "`truncate_prompt_tokens`. Shorten it.",
            param=param,
            code="context_length_exceeded",
        )
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)
