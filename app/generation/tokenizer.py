"""This module wraps the model's tokenizer in the few operations that serving needs."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import index
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from engines.checkpoint import decoder_config
from engines.overrides import apply_overrides
from engines.protocol import StartupError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER: dict[str, int] = {letter: byte for byte, letter in bytes_to_unicode().items()}
_SHORT_TEXT = 2048


class Tokenizer:
    """A tokenizer is safe to use from several threads."""

    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        *,
        tokenizer_folder: Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> None:
        """`folder` is the model's. The other arguments replace parts of what it holds."""
        source = tokenizer_folder or folder
        try:
            self._hf: Any = AutoTokenizer.from_pretrained(
                source, trust_remote_code=trust_remote_code
            )
            config = _read_json(folder / "config.json")
            generation = _read_json(folder / "generation_config.json")
            # Some vision checkpoints keep the template only in their processor's file.
            self.chat_templates: str | Mapping[str, str] | None = (
                chat_template
                or self._hf.chat_template
                or _read_json(source / "chat_template.json").get("chat_template")
            )
        # transformers has no error type of its own for a tokenizer that fails to load.
        except Exception as error:
            reason = " ".join(str(error).split())
            remedy = " Pass --trust-remote-code." if "trust_remote_code" in reason else ""
            raise StartupError(
                f"Cannot load the tokenizer in {source}: {reason}{remedy}"
            ) from error
        self.template_variables: Mapping[str, Any] = dict(self._hf.special_tokens_map)
        """transformers gives these special tokens to every chat template."""
        self.has_own_renderer = (
            type(self._hf).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
        )
        # Tokenizers that ship their own code have no Rust back end.
        self._backend: Any = getattr(self._hf, "backend_tokenizer", None)
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()

        vocabulary = self._hf.get_vocab()
        self._known = frozenset(vocabulary.values())
        added = self._hf.added_tokens_decoder
        self.added_tokens: Mapping[str, int] = {token.content: i for i, token in added.items()}
        self.special_ids = frozenset(
            [*self._hf.all_special_ids, *(i for i, token in added.items() if token.special)]
        )
        if self._known <= self.special_ids:
            raise StartupError(
                f"{source} has no tokenizer. Put the model's tokenizer.json there, or name "
                "another folder or Hub id with --tokenizer."
            )
        self._anchor: int = vocabulary.get("a", min(self._known))
        self.token_bytes: Callable[[int], bytes] = cache(self._token_bytes)

        try:
            config = apply_overrides(config, overrides or {})
            decoder = decoder_config(config)
            rows = decoder.get("vocab_size") or max(self._known) + 1
            self.model_rows: int = rows
            self.unknown_token_ids = tuple(i for i in range(rows) if i not in self._known)
            configs = (decoder, config, generation)
            ends = [self._hf.eos_token_id, *(c.get("eos_token_id") for c in configs)]
            self.eos_token_ids = _ids(ends, rows)
            starts = [self._hf.bos_token_id, *(c.get("bos_token_id") for c in configs)]
            self.bos_token_id = next(iter(_ids(starts, rows)), None)
            pads = [decoder.get("pad_token_id"), config.get("pad_token_id")]
            self.config_pad_token_id = next(iter(_ids(pads, rows)), None)
        except TypeError as error:
            raise StartupError(
                "In the model's config, vocab_size and the token ids must be integers, and "
                f"text_config an object. Correct {'--hf-overrides' if overrides else 'the file'}."
            ) from error

    def knows(self, token: int) -> bool:
        return token in self._known

    def vocab_size(self, model_rows: int) -> int:
        """Return how many ids a request may use, where the base model has this many."""
        return model_rows

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not self._backend:
            tokens = self._hf.encode(text, add_special_tokens=add_special_tokens)
        elif len(text) < _SHORT_TEXT:
            tokens = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        # Only the batch calls release the GIL.
        else:
            batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            tokens = batch[0].ids
        if add_special_tokens and self._doubles_bos(text, tokens):
            tokens = tokens[1:]
        return list(tokens)

    def offsets(self, text: str, *, add_special_tokens: bool) -> list[int] | None:
        """Return where each token of `encode(text)` starts in `text`, or None if unknown."""
        if not self._backend:
            return None
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        # A token starts where the one before ended, since some tokenizers trim spaces from spans.
        offsets, reached = [], 0
        for start, end in encoding.offsets:
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        doubled = add_special_tokens and self._doubles_bos(text, encoding.ids)
        return offsets[1:] if doubled else offsets

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of these tokens, special tokens included."""
        if self._backend:
            return str(self._backend.decode(tokens, skip_special_tokens=False))
        return str(self._hf.decode(tokens, clean_up_tokenization_spaces=False))

    def token_name(self, token: int) -> str:
        """Return the token as the vocabulary spells it, such as `Ġthe`."""
        return str(self._hf.convert_ids_to_tokens(token)) if token in self._known else ""

    def token_text(self, token: int) -> str:
        """Return the token's text for log-probabilities.

        A part of a character is spelled as OpenAI does it: `bytes:\\xe4`.
        """
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def render_chat(self, template: str, messages: list[dict[str, Any]], **options: Any) -> str:
        """Render a chat template. transformers runs it in Jinja's immutable sandbox."""
        return str(
            self._hf.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        )

    def _token_bytes(self, token: int) -> bytes:
        """Return the bytes that the token adds inside a text. An unknown id adds none."""
        if token not in self._known:
            return b""
        text = self._text_inside(token)
        if "\ufffd" not in text:
            return text.encode()
        name = self._hf.convert_ids_to_tokens(token)
        if isinstance(name, bytes):
            return name
        if match := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(match[1])
        if all(letter in _BYTE_OF_LETTER for letter in name):
            return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()

    def _text_inside(self, token: int) -> str:
        # Decoded alone, a SentencePiece token would lose its leading space.
        return self.decode([self._anchor, token]).removeprefix(self.decode([self._anchor]))

    def _doubles_bos(self, text: str, tokens: list[int]) -> bool:
        """Return whether the tokenizer put a BOS before one that the text already has."""
        bos = self.bos_token_id
        if bos is None or tokens[:2] != [bos, bos]:
            return False
        return self.encode(text[:256], add_special_tokens=False)[:2] != [bos, bos]


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _ids(values: list[int | list[int] | None], rows: int) -> tuple[int, ...]:
    """Flatten config values, each of which is one id, several or none, into distinct valid ids."""
    flat = [i for value in values for i in (value if isinstance(value, list) else [value])]
    return tuple(dict.fromkeys(i for i in flat if i is not None and 0 <= index(i) < rows))
