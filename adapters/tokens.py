"""This module describes the tokens that an adapter adds. It does not import torch."""

from collections.abc import Iterable

from msgspec import Struct

MAX_ADDED_TOKENS = 4096
"""An adapter's tokenizer may add this many tokens, and its tables this many rows."""
MAX_TOKEN_CHARS = 256


class AddedToken(Struct, frozen=True, omit_defaults=True):
    """This is an entry of `added_tokens` in tokenizer.json, with the same fields."""

    content: str
    id: int = -1
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = True


class AddedTokens(Struct, frozen=True, cache_hash=True):
    """This is all that an adapter's tokenizer changes in the base model's."""

    tokens: tuple[AddedToken, ...]
    """These are new, or replace the base model's added token of the same id."""
    roles: tuple[tuple[str, str], ...] = ()
    """These pairs, such as `("eos_token", "<end>")`, say which token has which role."""
    end_token_ids: tuple[int, ...] = ()
    """These end a choice, as the base model's end tokens still do."""


def rowless_token(added: AddedTokens, rows: int) -> str | None:
    """Return why tables with this many rows cannot serve these tokens, or None if they can."""
    if (highest := max(token.id for token in added.tokens)) < rows:
        return None
    return (
        f"The adapter's tokenizer has token {highest}, but its embedding has only {rows} rows. "
        "Use the tokenizer that it was trained with."
    )


def used_rows(rows: int, unknown_token_ids: Iterable[int]) -> int:
    """Return how many of a model's rows come before its spare ones, which have no token."""
    unknown = set(unknown_token_ids)
    while rows - 1 in unknown:
        rows -= 1
    return rows
