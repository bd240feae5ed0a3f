"""This module loads the base model's config and tokenizer for the `adapter` commands."""

from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from adapters.adapter import Adapter
from adapters.errors import AdapterError, LoraplexError
from adapters.formats import read_adapter
from adapters.formats.peft.resizing import check_dropped_rows
from adapters.sources.tokenizer_files import read_saved_tokens
from adapters.spec import ModelSpec
from adapters.tokens import rowless_token, used_rows
from app.generation.own_tokenizer import read_added_tokens
from app.generation.tokenizer import Tokenizer
from engines.checkpoint import resolve_config, resolve_tokenizer
from engines.native.models.config import read_spec


def load_spec(model: str) -> ModelSpec:
    """Describe the model's modules. Of a Hub id, only the config is fetched."""
    path = resolve_config(model)
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # transformers has no error type of its own for this.
        raise LoraplexError(f"Cannot read the config of the model {model}: {error}") from None
    # The way in which the weights are stored does not change which adapters fit.
    vars(config).pop("quantization_config", None)
    with TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"))
        return read_spec(folder)


def read_for(folder: Path, model: str, spec: ModelSpec) -> Adapter:
    """Read an adapter with every check that a server of `model` would make."""
    adapter = read_adapter(folder, spec)
    is_shrunk = adapter.vocab_size is not None and adapter.vocab_size < spec.vocab
    if is_shrunk or read_saved_tokens(folder).added:
        try:
            tokenizer = Tokenizer(resolve_tokenizer(model), trust_remote_code=False)
        except LoraplexError as error:
            raise LoraplexError(f"Cannot read the tokenizer of {model}: {error}") from None
        check_dropped_rows(
            adapter.vocab_size or spec.vocab, used_rows(spec.vocab, tokenizer.unknown_token_ids)
        )
        added = read_added_tokens(folder, tokenizer)
        if added and (reason := rowless_token(added, adapter.vocab_size or spec.vocab)):
            raise AdapterError(reason)
    return adapter
