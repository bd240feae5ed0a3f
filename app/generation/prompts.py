"""This module encodes and checks prompts, and builds the text that `echo` shows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from app.errors import ApiError
from app.generation.detokenizer import Detokenizer
from app.generation.tokenizer import Tokenizer

Prompt = str | Sequence[int]

_WINDOW_CHARACTERS = 2**16


@dataclass(frozen=True)
class Echo:
    """An echo is a prompt as the response repeats it."""

    text: str
    offsets: list[int]
    """Each offset says where one of the prompt's tokens starts in `text`."""


def max_characters(limit: int) -> int:
    """Return the longest text that is tokenized where `limit` tokens are allowed.

    A tokenizer's time and memory follow the characters, and a token can stand for very many.
    """
    return max(2**21, 8 * limit)


def encode(
    tokenizer: Tokenizer, text: str, *, add_special_tokens: bool, limit: int
) -> list[int] | None:
    """Return the text's token ids, or None if it is far over `limit` tokens or `max_characters`.

    A text that may be too long is first counted a window at a time, which takes little memory and
    stops as soon as the answer is plain.
    """
    if len(text) > max_characters(limit):
        return None
    if len(text.encode(errors="replace")) > 4 * limit:
        window, count = min(8 * limit, _WINDOW_CHARACTERS), 0
        for start in range(0, len(text), window):
            count += len(tokenizer.encode(text[start : start + window], add_special_tokens=False))
            # The margin covers the tokens that the windows' edges split.
            if count > 1.25 * limit + 64:
                return None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def check_token_ids(tokens: Collection[int], vocab_size: int, param: str) -> None:
    if not tokens:
        return
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ApiError(
                f"`{param}` has the token id {token}, outside the model's vocabulary. "
                f"Ids run from 0 to {vocab_size - 1}.",
                param=param,
                code="invalid_value",
            )


def check_fits(length: int, max_tokens: int, max_model_len: int, param: str) -> None:
    if length + max_tokens > max_model_len:
        raise ApiError(
            f"This model's maximum context length is {max_model_len} tokens, but the request needs "
            f"{length + max_tokens}: {length} in `{param}` and {max_tokens} to generate. "
            f"Shorten `{param}` or lower `max_tokens`.",
            param=param,
            code="context_length_exceeded",
        )


def or_bos(tokenizer: Tokenizer, tokens: list[int], param: str) -> list[int]:
    """Return the tokens, or BOS alone if there are none, since a model needs one to start from."""
    if tokens:
        return tokens
    if tokenizer.bos_token_id is None:
        raise ApiError(
            f"`{param}` is empty, and this model has no BOS token to start from. Send some text.",
            param=param,
            code="invalid_value",
        )
    return [tokenizer.bos_token_id]


def echo(
    tokenizer: Tokenizer,
    prompt: Prompt,
    tokens: list[int],
    hidden: frozenset[int],
    *,
    add_special_tokens: bool,
) -> Echo:
    """Return a prompt's echo. A text stays as it was sent, even if the tokenizer normalises it.

    A text keeps the special tokens that it spells out, so token ids keep theirs too.
    """
    if isinstance(prompt, str):
        offsets = tokenizer.offsets(prompt, add_special_tokens=add_special_tokens)
        if offsets:
            return Echo(prompt, offsets)
    else:
        hidden = frozenset()
    texts = list(map(Detokenizer(tokenizer, hidden).push, tokens))
    offsets = list(accumulate(map(len, texts[:-1]), initial=0))
    return Echo(prompt if isinstance(prompt, str) else "".join(texts), offsets)
