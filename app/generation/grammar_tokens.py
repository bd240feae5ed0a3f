"""This module decides whether a grammar is compiled with an adapter's added tokens.

That needs a whole new vocabulary in the engine, so it is done only where it changes the masks.
"""

import re

from msgspec import structs

from app.generation.own_tokenizer import OwnTokenizer
from app.generation.tokenizer import Tokenizer
from engines.protocol import Grammar

_TOKEN_IDS = re.compile(r"<\[([\d,\- ]++)\]>")
_TOKEN_NAME = re.compile(r"<[^<>]++>")


def for_tokenizer(grammar: Grammar, tokenizer: Tokenizer) -> Grammar:
    """Return the grammar with the tokenizer's added tokens, if it could allow one of them."""
    if not isinstance(tokenizer, OwnTokenizer):
        return grammar
    if tokenizer.adds_only_markers and not _names_added_token(grammar, tokenizer):
        return grammar
    return structs.replace(grammar, added_tokens=tokenizer.own_tokens)


def _names_added_token(grammar: Grammar, tokenizer: OwnTokenizer) -> bool:
    if grammar.kind != "lark":
        return False
    tokens = tokenizer.own_tokens.tokens
    if not {token.content for token in tokens}.isdisjoint(_TOKEN_NAME.findall(grammar.text)):
        return True
    # A client's string may look like a list of ids too, so the numbers' length is limited.
    numbers = re.findall(r"\d{1,9}", " ".join(_TOKEN_IDS.findall(grammar.text)))
    return max(map(int, numbers), default=-1) >= min(token.id for token in tokens)
