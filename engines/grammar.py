"""This module builds llguidance's view of the model's tokenizer, for both engines."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from msgspec import structs

from adapters.tokens import AddedToken
from engines.protocol import EngineConfig, InvalidRequestError

log = logging.getLogger("loraplex")


def grammar_tokenizer(
    config: EngineConfig, vocab: int, *, as_saved: bool = False, added: Sequence[AddedToken] = ()
) -> LLTokenizer:
    """Return the tokenizer that grammars are compiled for. This call blocks.

    Text that a grammar forces continues the output, so it must not be padded or cut, or get the
    space that some tokenizers put before a text. Those are turned off unless `as_saved` is true.
    `added` has an adapter's tokens.

    The `InvalidRequestError` that this raises can be shown to a client.
    """
    try:
        description = json.loads(_describe(config))
        if added:
            _add_tokens(description, added)
        if not as_saved:
            description.update(padding=None, truncation=None)
            _drop_leading_space(description.get("normalizer"))
            _drop_leading_space(description.get("pre_tokenizer"))
        # llguidance needs room for every token, and Gemma 3 1B has one more than it has rows.
        size = max(vocab, _count_ids(description))
        return LLTokenizer(json.dumps(description), size, next(iter(config.eos_token_ids), None))
    except BaseException as error:  # A panic in llguidance's Rust is not even an `Exception`.
        log.warning("Structured output cannot use this tokenizer: %s", error)
        raise InvalidRequestError(
            "Structured output does not work with this model's tokenizer; the server's log has "
            "the cause. Send the request without a schema, a grammar or a forced tool call."
        ) from error


def _describe(config: EngineConfig) -> str | bytes:
    """Return the tokenizer in the format of tokenizer.json."""
    folder = Path(config.tokenizer or config.model)
    if (file := folder / "tokenizer.json").is_file():
        return file.read_bytes()
    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    return str(converted.backend_tokenizer.to_str())


def _add_tokens(description: dict[str, Any], added: Sequence[AddedToken]) -> None:
    # Ids are given out in order, so any that only tokenizer_config.json has need a placeholder.
    new_ids = range(_count_ids(description), max(token.id for token in added))
    placeholders = [AddedToken(f"<placeholder {id}>", id, special=True) for id in new_ids]
    tokens = {token["id"]: token for token in description.get("added_tokens", [])}
    tokens |= {token.id: structs.asdict(token) for token in (*placeholders, *added)}
    description["added_tokens"] = [tokens[id] for id in sorted(tokens)]


def _drop_leading_space(step: dict[str, Any] | None) -> None:
    """Change a normalizer or a pre-tokenizer in place, so that it puts nothing before a text."""
    if step is None:
        return
    match step["type"]:
        case "Sequence":
            for inner in step.get("normalizers") or step.get("pretokenizers") or []:
                _drop_leading_space(inner)
        case "Prepend":
            step.clear()
            step.update(type="Sequence", normalizers=[])
        case "Metaspace":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "never"
        case "ByteLevel":
            step["add_prefix_space"] = False


def _count_ids(description: dict[str, Any]) -> int:
    vocabulary = description["model"]["vocab"]
    # A Unigram model lists its pieces in the order of their ids.
    ids = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
    return int(max([*ids, *(token["id"] for token in description.get("added_tokens", []))])) + 1
