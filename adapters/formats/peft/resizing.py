"""This module checks an adapter that was trained after `resize_token_embeddings`.

That call gives the embedding and the head, the two tables, a row for each token of the adapter's
own tokenizer. It adds random rows, or drops the spare rows of a padded model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from adapters.adapter import Adapter
from adapters.errors import AdapterError
from adapters.formats.peft.contents import SAME_RUN, Contents
from adapters.formats.peft.keys import Key, parse_key
from adapters.formats.peft.names import OTHER_MODEL, FileNames
from adapters.formats.peft.options import Options
from adapters.formats.peft.parts import WHOLE
from adapters.formats.tensors import read_shapes
from adapters.shape import HEAD_NAMES
from adapters.sources.files import TOKENIZER, AdapterFiles
from adapters.sources.peft_config import MERGE, read_peft_config
from adapters.sources.tokenizer_files import read_saved_tokens, read_vocabulary_size
from adapters.spec import ModelSpec, layer_of
from adapters.tokens import MAX_ADDED_TOKENS

SAVE_THE_TABLES = "Save the trained model again with save_pretrained(save_embedding_layers=True)."
_SAVE_THE_TOKENIZER = "Save the tokenizer that it was trained with into the adapter's folder."


def as_trained(spec: ModelSpec, contents: Contents, options: Options) -> ModelSpec:
    """Return the model with as many rows in its tables as it had in training."""
    tables = (spec.embedding, spec.head)
    sizes = {
        size: key
        for key, tensor in contents.unused.items()
        if key.module in tables and (size := _rows_of(key, tensor.shape, key.module == spec.head))
    }
    if len(sizes) > 1:
        (size, key), (other_size, other) = list(sizes.items())[:2]
        raise contents.error(
            key,
            f"is for {size} tokens, but {contents.name_of[other]!r} is for {other_size}. Resize "
            "the model with resize_token_embeddings before get_peft_model, and save it again.",
        )
    trained = [options.token_ids_of(m, embedding=m == spec.embedding) or [0] for m in tables]
    rows = next(iter(sizes), max(spec.vocab, 1 + max(map(max, trained))))
    if rows == spec.vocab:
        return spec
    resized = {
        spec.embedding: replace(spec.modules[spec.embedding], inputs=rows),
        spec.head: replace(spec.modules[spec.head], outputs=rows),
    }
    return replace(spec, modules={**spec.modules, **resized})


def check_resized(adapter: Adapter, spec: ModelSpec, files: AdapterFiles) -> None:
    """Refuse the adapter unless its files say what each new row is. `spec` is the base model's."""
    rows, file = adapter.vocab_size, files.weights.name
    if rows is None:
        return
    if rows < spec.vocab:
        check_dropped_rows(rows, spec.used_rows)
        return
    found = f"{file} is for {rows} tokens, where the model has {spec.vocab}"
    if rows - spec.vocab > MAX_ADDED_TOKENS:
        raise AdapterError(
            f"{found}, and the limit is {MAX_ADDED_TOKENS} added tokens. {OTHER_MODEL} If this is "
            "it, merge the adapter and serve the result as the model."
        )
    # Gemma 4 also has `embed_tokens_per_layer`, which PEFT does not save.
    if other := next((name for name in spec.fixed if name.startswith(spec.embedding)), None):
        raise AdapterError(f"{found}. Added tokens need rows in {other} too. {MERGE}")
    if missing := _missing_row(adapter, spec, rows):
        raise AdapterError(
            f"{found}, but has no {missing}. resize_token_embeddings gave that random values, "
            f"which are lost unless they are saved. {SAVE_THE_TABLES}"
        )
    _check_named(adapter, spec, rows, files.config.parent, found)


def check_dropped_rows(rows: int, used_rows: int | None) -> None:
    """Refuse tables that lack tokens of the base model. Only its spare rows may be dropped."""
    if used_rows is not None and rows < used_rows:
        raise AdapterError(
            f"The adapter's tables have rows for {rows} tokens, but the model's tokenizer needs "
            f"{used_rows}. {OTHER_MODEL}"
        )


def _missing_row(adapter: Adapter, spec: ModelSpec, rows: int) -> str | None:
    # A classifier never uses the head.
    modules = [spec.embedding] if adapter.classifier is not None else [spec.embedding, spec.head]
    for module in modules:
        if spec.modules[module].bias and f"{module}.bias" not in adapter.replaced:
            return f"entry of {module}.bias for token {spec.vocab}"
        untrained = set(range(spec.vocab, rows)) - _trained_ids(adapter, module)
        if untrained and f"{module}.weight" not in adapter.replaced:
            return f"row of {module} for token {min(untrained)}"
    return None


def _check_named(adapter: Adapter, spec: ModelSpec, rows: int, folder: Path, found: str) -> None:
    """Refuse new rows that stand for tokens of which the server would not know."""
    named = {token.id for token in read_saved_tokens(folder).added}
    trained = _trained_ids(adapter, spec.embedding) | _trained_ids(adapter, spec.head)
    if unnamed := [id for id in trained - named if id >= spec.vocab]:
        raise AdapterError(
            f"{found}, but no tokenizer in its folder says which text token {min(unnamed)} stands "
            f"for. {_SAVE_THE_TOKENIZER} If it is there: {SAME_RUN}"
        )
    if max(named, default=0) >= spec.vocab:
        return
    size = read_vocabulary_size(folder)
    if size is not None and size > spec.vocab:
        raise AdapterError(
            f"{found}. Its {TOKENIZER} has a larger vocabulary of its own, and only tokens from "
            f"add_tokens or add_special_tokens are served. {MERGE}"
        )
    # A single row is taken for a padding token, which appears in no prompt and no answer.
    if size is None and rows > spec.vocab + 1:
        raise AdapterError(
            f"{found}, but its folder has no readable {TOKENIZER} to say which texts the new ones "
            f"stand for. {_SAVE_THE_TOKENIZER}"
        )


def _trained_ids(adapter: Adapter, module: str) -> set[int]:
    trained = adapter.token_rows.get(module)
    return set(trained.token_ids.tolist()) if trained else set()


@dataclass(frozen=True)
class SavedRows:
    """This is what a folder shows of its tables without the base model, and without any values."""

    count: int | None
    """The tables have this many rows. It is None if no tensor shows that."""
    trained_ids: frozenset[int]


def read_saved_rows(files: AdapterFiles) -> SavedRows:
    """Read the config and the weights' header. Only the reader can tell for sure what they mean."""
    if files.format != "peft":
        return SavedRows(None, frozenset())
    shapes = read_shapes(files.weights)
    names = FileNames(shapes)
    sizes = [
        _rows_of(key, shape, key.module.rpartition(".")[2] in HEAD_NAMES) or 0
        for name, shape in shapes.items()
        if layer_of(name) is None and not names.is_tower(name) and (key := parse_key(name))
    ]
    indices = read_peft_config(files.config).trainable_token_indices
    lists = indices.values() if isinstance(indices, dict) else [indices]
    return SavedRows(max(sizes, default=0) or None, frozenset().union(*lists))


def _rows_of(key: Key, shape: Sequence[int], is_head: bool) -> int | None:
    """Return how many tokens this matrix of a table is for, if it shows that."""
    if len(shape) != 2:
        return None
    if key.role in WHOLE or (is_head and key.role == "b"):
        return shape[0]
    return shape[1] if key.role == "embedding_a" else None
