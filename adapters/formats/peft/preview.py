"""This module reads a PEFT folder without its base model, to describe it and not to serve it."""

from functools import partial

import torch
from torch import Tensor

from adapters.adapter import Adapter, LowRank, TokenRows
from adapters.errors import AdapterError
from adapters.formats.digest import make_adapter
from adapters.formats.peft import parts, tinker
from adapters.formats.peft.contents import SAME_RUN, Contents
from adapters.formats.peft.experts import guess_sizes, take_experts
from adapters.formats.peft.heads import take_classifier, without_lm_head
from adapters.formats.peft.keys import Key
from adapters.formats.peft.names import FileNames
from adapters.formats.peft.options import Options, choose_options
from adapters.formats.tensors import read_tensors
from adapters.shape import EMBEDDING, HEAD, HEAD_NAMES
from adapters.sources.files import AdapterFiles
from adapters.sources.peft_config import read_peft_config
from adapters.spec import layer_of


def preview_peft(files: AdapterFiles) -> tuple[Adapter, bool]:
    """Return what the files hold, and whether its digest is the same for every model that it fits.

    It is not if the embedding or the head changes in a way that a tied model passes to the other.
    Nor is it with experts, whose sizes are then only guessed, or with a module in parts.
    """
    config, tensors = read_peft_config(files.config), read_tensors(files.weights)
    classifier = take_classifier(files.weights.name, tensors, config, hidden_size=None)
    if classifier is not None:
        config = without_lm_head(config)
    names = FileNames(tensors)
    contents = Contents(files.weights.name, tensors, names)
    options = choose_options(config, contents, names.spelling)
    keys = {key.module: key for key in contents.keys(*parts.FACTORS)}
    low_rank = {module: _low_rank(contents, options, key) for module, key in keys.items()}
    experts = take_experts(contents, options, partial(guess_sizes, contents, options))
    replaced, token_rows = _replaced(contents, options), _token_rows(contents, options)
    contents.require_empty()
    adapter = make_adapter(
        "peft",
        low_rank | experts,
        replaced,
        token_rows,
        contents.tower_tensors,
        classifier=classifier,
        invocation_tokens=config.alora_invocation_tokens,
    )
    has_table = any(tensor.dim() == 2 for tensor in replaced.values())
    needs_sizes = experts or any(map(tinker.whole_of, low_rank))
    return adapter, not (has_table or token_rows or needs_sizes or config.ensure_weight_tying)


def _low_rank(contents: Contents, options: Options, key: Key) -> LowRank:
    kind = "linear" if key.role in ("a", "b") else "embedding"
    key_a, key_b = parts.pair_factors(contents, options, key, kind)
    may_be_tied = options.ties_low_rank and layer_of(key.module) is None
    if not may_be_tied:
        projection = kind == "linear" and key.module not in HEAD_NAMES
        parts.require_target(contents, options, key_a, projection=projection)
    outputs, inputs = contents.unused[key_b].shape[0], contents.unused[key_a].shape[1]
    return parts.take_low_rank(contents, options, key_a, key_b, outputs, inputs)


def _replaced(contents: Contents, options: Options) -> dict[str, Tensor]:
    def take(key: Key) -> Tensor:
        if contents.unused[key].dim() > 1 and layer_of(key.module) is not None:
            raise parts.whole_projection(contents, key)
        return contents.unused.pop(key)

    base, copies = parts.take_whole(contents, options.saves, take)
    # Models that keep their layers in `model.layers` have these names for the embedding and head.
    if any(key.module.startswith("model.layers.") for key in contents.name_of):
        for module in (EMBEDDING, HEAD):
            name = f"{module}.weight"
            if options.saves(module) and name not in copies and not options.ties_copies:
                raise parts.missing_copy(contents, name)
    return base | copies


def _token_rows(contents: Contents, options: Options) -> dict[str, TokenRows]:
    found: dict[str, TokenRows] = {}
    for key in contents.keys("token_rows"):
        ids = options.token_ids_of(key.module, embedding=key.module not in HEAD_NAMES)
        if ids and contents.unused[key].dim() == 2:
            parts.check_token_ids(ids)
            rows = contents.take(key, len(ids), contents.unused[key].shape[1], remedy=SAME_RUN)
            found[key.module] = TokenRows(torch.tensor(ids), rows)
    indices = options.config.trainable_token_indices
    if found:
        # For a tied model, save_embedding_layers writes the shared rows again under the head.
        contents.unused.pop(Key(HEAD, "token_rows"), None)
    elif any(indices.values()) if isinstance(indices, dict) else indices:
        raise AdapterError(
            f"{contents.file} lacks the rows that {parts.TOKEN_OPTION} lists. {SAME_RUN}"
        )
    return found
