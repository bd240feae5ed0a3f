"""This module reads the tokenizer that a trainer saved beside an adapter.

It reads JSON only, so no code in the folder ever runs. It blocks, and does not import torch.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, structs

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.faults import is_file, raise_if_passing
from adapters.sources.files import (
    ADDED_TOKENS,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    read_json,
)
from adapters.tokens import AddedToken

T = TypeVar("T")

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_OTHER_SPECIAL_TOKENS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class SavedTokens:
    added: list[AddedToken]
    """These are all of the tokenizer's added tokens, so those of the base model too."""
    roles: dict[str, str]
    """This has the text of each token that has a role, under names such as `eos_token`."""


class _AddedTokens(Struct):
    added_tokens: list[AddedToken] = []


class _Model(Struct):
    vocab: dict[str, int] | list[Raw]


class _Vocabulary(Struct):
    model: _Model


class _GenerationConfig(Struct):
    eos_token_id: int | list[int] | None = None


def read_saved_tokens(folder: Path) -> SavedTokens:
    """Return the tokenizer's added tokens. There are none if its files are absent or damaged."""
    with _skipping_damage():
        config: dict[str, Any] = {}
        if is_file(file := folder / TOKENIZER_CONFIG):
            config = msgspec.convert(read_json(file), dict[str, Any])
        roles = {role: _text(config[role]) for role in _ROLES if config.get(role)}
        special = {*roles.values(), *_other_special_tokens(config)}
        added = [
            structs.replace(token, special=True) if token.content in special else token
            for token in _added_tokens(folder, config, special)
        ]
        return SavedTokens(added, roles)
    return SavedTokens([], {})


def read_vocabulary_size(folder: Path) -> int | None:
    """Return how many tokens tokenizer.json has without its added ones, if that can be read."""
    with _skipping_damage():
        if is_file(file := folder / TOKENIZER):
            return len(_read_tokenizer(file, _Vocabulary).model.vocab)
    return None


def read_end_token_ids(folder: Path) -> list[int]:
    """Return the end tokens that the folder's generation_config.json lists."""
    with _skipping_damage():
        if is_file(file := folder / GENERATION_CONFIG):
            ids = msgspec.convert(read_json(file), _GenerationConfig).eos_token_id
            return [ids] if isinstance(ids, int) else ids or []
    return []


def _added_tokens(folder: Path, config: dict[str, Any], special: set[str]) -> list[AddedToken]:
    if listed := config.get("added_tokens_decoder"):
        by_id = msgspec.convert(listed, dict[int, AddedToken], str_keys=True)
        return [structs.replace(token, id=id) for id, token in by_id.items()]
    if is_file(file := folder / ADDED_TOKENS) and (listed := read_json(file)):
        ids = msgspec.convert(listed, dict[str, int])
        return [AddedToken(text, id, normalized=text not in special) for text, id in ids.items()]
    # tokenizer.json is tried last because it holds the whole vocabulary, which msgspec has to skip
    # over.
    if is_file(file := folder / TOKENIZER):
        return _read_tokenizer(file, _AddedTokens).added_tokens
    return []


def _other_special_tokens(config: dict[str, Any]) -> Iterator[str]:
    for key in _OTHER_SPECIAL_TOKENS:
        if isinstance(tokens := config.get(key), dict | list):
            yield from map(_text, tokens.values() if isinstance(tokens, dict) else tokens)


def _text(token: Any) -> str:
    return token if isinstance(token, str) else msgspec.convert(token, AddedToken).content


def _read_tokenizer(file: Path, part: type[T]) -> T:
    return msgspec.json.decode(file.read_bytes().removeprefix(BOM_UTF8), type=part)


@contextmanager
def _skipping_damage() -> Iterator[None]:
    """PEFT never opens these files, so a damaged one or an LFS pointer is no reason to refuse."""
    try:
        yield
    except AdapterUnavailableError:
        raise
    except (AdapterError, OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise_if_passing(error)
