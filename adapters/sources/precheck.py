"""These checks of a folder need no tensors. They block, and do not import torch."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources.faults import is_file, raise_if_passing
from adapters.sources.files import ADDED_TOKENS, TOKENIZER, TOKENIZER_CONFIG, find_files, read_json
from adapters.sources.peft_config import MERGE, read_peft_config


class _Token(Struct):
    content: str
    id: int = -1


class _Tokenizer(Struct):
    added_tokens: list[_Token] = []


class _TokenizerConfig(Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    pad_token: str | _Token | None = None
    eos_token: str | _Token | None = None


def check_files(folder: Path) -> None:
    files = find_files(folder)
    if files.format == "peft":
        read_peft_config(files.config)


def check_tokens(folder: Path, token_name: Callable[[int], str]) -> None:
    """Refuse an adapter whose own tokenizer has tokens that the server's lacks.

    `token_name` spells an id as the server's tokenizer does. A model with spare embedding rows
    takes new tokens without being resized, so the tensors' shapes do not reveal them.
    """
    config, added = _TokenizerConfig(), {}
    try:
        if is_file(file := folder / TOKENIZER_CONFIG):
            config = msgspec.convert(read_json(file), _TokenizerConfig, str_keys=True)
            added = {token.content: id for id, token in config.added_tokens_decoder.items()}
        if not added and is_file(file := folder / ADDED_TOKENS):
            added = msgspec.convert(read_json(file), dict[str, int])
        # tokenizer.json is tried last because it holds the whole vocabulary, which msgspec has to
        # skip over.
        if not added and is_file(file := folder / TOKENIZER):
            tokens = msgspec.json.decode(file.read_bytes(), type=_Tokenizer).added_tokens
            added = {token.content: token.id for token in tokens}
    except AdapterUnavailableError:
        raise
    except (AdapterError, OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise_if_passing(error)
        # PEFT never opens these files, so a damaged one or an LFS pointer is no reason to refuse.
        return
    # Trainers add a padding token of their own, which appears in no prompt and no answer.
    if _text(config.pad_token) != _text(config.eos_token):
        added.pop(_text(config.pad_token), None)
    if new := [text for text, id in added.items() if token_name(id) != text]:
        shown = ", ".join(map(ascii, new[:3])) + (", …" if len(new) > 3 else "")
        raise AdapterError(
            f"The adapter's tokenizer adds tokens that the base model's lacks ({shown}), and "
            f"adapters that add tokens are not served. {MERGE} If it never saw them in training, "
            "delete its tokenizer files."
        )


def _text(token: str | _Token | None) -> str:
    return token.content if isinstance(token, _Token) else token or ""
