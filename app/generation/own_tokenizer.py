"""This module gives an adapter that adds tokens a tokenizer of its own.

That tokenizer shares the base model's vocabulary and merges, so it takes little time and memory.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import tokenizers
from msgspec import structs

from adapters.errors import AdapterError
from adapters.formats.peft.resizing import SavedRows, read_saved_rows
from adapters.sources.files import find_files
from adapters.sources.peft_config import MERGE
from adapters.sources.tokenizer_files import read_end_token_ids, read_saved_tokens
from adapters.tokens import MAX_ADDED_TOKENS, MAX_TOKEN_CHARS, AddedToken, AddedTokens
from app.generation.tokenizer import Tokenizer

CACHED_TOKENIZERS = 256

_STEPS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class OwnTokenizer(Tokenizer):
    """This is the base model's tokenizer after `add_tokens` and `add_special_tokens`."""

    def __init__(self, base: Tokenizer, added: AddedTokens) -> None:
        vars(self).update(vars(base))
        self.own_tokens = added
        self.adds_only_markers = all(_is_marker(t) and not base.knows(t.id) for t in added.tokens)
        """If this is true, a grammar allows one of its tokens only by naming it."""
        self._base = base
        self._texts = {token.id: token.content for token in added.tokens}
        self._backend = _extended(base._backend, added)
        kept = {text: id for text, id in base.added_tokens.items() if id not in self._texts}
        self.added_tokens = kept | {token.content: token.id for token in added.tokens}
        special = {token.id for token in added.tokens if token.special}
        self.special_ids = base.special_ids.difference(self._texts) | special
        roles = dict(added.roles)
        self.template_variables = {**base.template_variables, **roles}
        self.eos_token_ids = tuple(dict.fromkeys((*base.eos_token_ids, *added.end_token_ids)))
        self.bos_token_id = self.added_tokens.get(roles.get("bos_token", ""), base.bos_token_id)
        self.token_bytes = self._token_bytes

    def knows(self, token: int) -> bool:
        return token in self._texts or self._base.knows(token)

    def vocab_size(self, model_rows: int) -> int:
        return max(model_rows, max(self._texts) + 1)

    def token_name(self, token: int) -> str:
        return self._texts.get(token) or self._base.token_name(token)

    def _token_bytes(self, token: int) -> bytes:
        if token not in self._texts:
            return self._base.token_bytes(token)
        # A byte-level decoder would take the "é" of an added token for a lone byte.
        text = self._text_inside(token)
        return (self._texts[token] if "\ufffd" in text else text).encode()


@lru_cache(maxsize=CACHED_TOKENIZERS)
def own_tokenizer(base: Tokenizer, added: AddedTokens) -> OwnTokenizer:
    """Return the tokenizer with these tokens, whichever adapters have them. This call blocks."""
    return OwnTokenizer(base, added)


def read_added_tokens(folder: Path, base: Tokenizer) -> AddedTokens | None:
    """Return the tokens that an adapter adds, or None if the base model's tokenizer serves it.

    This call blocks. It raises `AdapterError` if the tokens cannot be served.
    """
    saved = read_saved_tokens(folder)
    new = [token for token in saved.added if base.token_name(token.id) != token.content]
    if not new:
        return None
    tables = read_saved_rows(find_files(folder))
    rows = max(base.model_rows, tables.count or 0, max(tables.trained_ids, default=0) + 1)
    # Trainers add a padding token that appears in no prompt and no answer, and may give it no row.
    if (padding := saved.roles.get("pad_token")) != saved.roles.get("eos_token"):
        new = [token for token in new if token.content != padding or token.id < rows]
        if all(t.content == padding and not _is_in_tables(t, tables, base) for t in new):
            return None
    if rowless := [token for token in new if token.id >= rows]:
        raise AdapterError(
            f"The adapter's tokenizer adds tokens that its embedding has no rows for "
            f"({_some(rowless)}). If they were trained, save the model again with "
            "save_pretrained(save_embedding_layers=True). If not, delete its tokenizer files."
        )
    # A word that the vocabulary already has keeps its id, but a text is now split around it.
    words = [
        t
        for t in saved.added
        if base.token_name(t.id) == t.content and t.content not in base.added_tokens
    ]
    tokens = sorted(new + words, key=lambda token: token.id)
    _check_limits(tokens, base)
    ids = {token.content: token.id for token in saved.added}
    ends = [ids.get(saved.roles.get("eos_token", ""), -1), *read_end_token_ids(folder)]
    known = {token.id for token in tokens}
    added = AddedTokens(
        tuple(tokens),
        tuple((role, text) for role, text in saved.roles.items() if _is_short_text(text)),
        tuple(sorted({id for id in ends if id in known or (base.knows(id) and id < rows)})),
    )
    # Adapters that have the same tokens then share one copy of them.
    return own_tokenizer(base, added).own_tokens


def _is_in_tables(token: AddedToken, tables: SavedRows, base: Tokenizer) -> bool:
    """Return whether the adapter trained this token's row, or resized the tables to hold it."""
    is_resized_for_it = tables.count != base.model_rows and token.id < (tables.count or 0)
    return is_resized_for_it or token.id in tables.trained_ids


def _check_limits(tokens: list[AddedToken], base: Tokenizer) -> None:
    count = max(len(tokens), tokens[-1].id + 1 - base.model_rows)
    if count > MAX_ADDED_TOKENS:
        raise AdapterError(
            f"The adapter's tokenizer adds {count} tokens, and the limit is {MAX_ADDED_TOKENS}. "
            + MERGE
        )
    if unfit := [token for token in tokens if token.id < 0 or not _is_short_text(token.content)]:
        raise AdapterError(
            f"The adapter's tokenizer adds {_some(unfit)}, but a token needs an id, and a valid "
            f"text of 1 to {MAX_TOKEN_CHARS} characters. Correct the tokenizer's files."
        )


def _is_marker(token: AddedToken) -> bool:
    """Return whether llguidance keeps the token out of a grammar's strings and patterns."""
    return token.special or (token.content.startswith("<") and token.content.endswith(">"))


def _is_short_text(text: str) -> bool:
    has_surrogate = text.encode(errors="replace").decode() != text
    return 0 < len(text) <= MAX_TOKEN_CHARS and not has_surrogate


def _extended(backend: Any, added: AddedTokens) -> Any:
    """Return a new back end with the added tokens. It shares the model of `backend`."""
    if backend is None:
        raise AdapterError(
            f"The adapter's tokenizer adds tokens ({_some(list(added.tokens))}), and the base "
            f"model's runs code of its own, which cannot be given any. {MERGE}"
        )
    extended = tokenizers.Tokenizer(backend.model)
    for step in _STEPS:
        if (value := getattr(backend, step)) is not None:
            setattr(extended, step, value)
    extended.encode_special_tokens = backend.encode_special_tokens
    by_id = backend.get_added_tokens_decoder() | dict(_library_tokens(added))
    # The library numbers the tokens itself, in the order that it gets them.
    extended.add_tokens([by_id[id] for id in sorted(by_id)])
    if misplaced := [t for t in added.tokens if extended.token_to_id(t.content) != t.id]:
        raise AdapterError(
            f"The adapter's tokenizer is not the base model's with tokens added: it has other ids "
            f"for {_some(misplaced)}. Serve the base model that the adapter was trained on. If "
            "this is it, merge the adapter and serve the result with its own tokenizer."
        )
    return extended


def _library_tokens(added: AddedTokens) -> Iterator[tuple[int, tokenizers.AddedToken]]:
    for token in added.tokens:
        fields = structs.asdict(token)
        yield fields.pop("id"), tokenizers.AddedToken(**fields)


def _some(tokens: list[AddedToken]) -> str:
    shown = ", ".join(ascii(token.content[:64]) for token in tokens[:3])
    return f"{shown}, …" if len(tokens) > 3 else shown
