"""This module reads PEFT folders the way that `PeftModel.from_pretrained` applies them.

Where PEFT would skip a tensor, or let one overwrite another, the adapter is refused instead.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from adapters.adapter import Adapter, LowRank, TokenRows
from adapters.errors import AdapterError
from adapters.formats.digest import make_adapter
from adapters.formats.peft import parts, tinker
from adapters.formats.peft.activated import check_activated
from adapters.formats.peft.contents import SAME_RUN, Contents, equal
from adapters.formats.peft.experts import take_experts
from adapters.formats.peft.heads import take_classifier, without_lm_head
from adapters.formats.peft.keys import Key
from adapters.formats.peft.names import OTHER_MODEL, ModelNames
from adapters.formats.peft.options import Options, choose_options
from adapters.formats.peft.resizing import as_trained, check_resized
from adapters.formats.tensors import read_tensors
from adapters.sources.files import PEFT_CONFIG, AdapterFiles
from adapters.sources.peft_config import read_peft_config
from adapters.spec import ModelSpec, layer_of


def read_peft(files: AdapterFiles, spec: ModelSpec, *, regroup: bool = False) -> Adapter:
    """With `regroup`, fused experts are in Unsloth's older order, whatever the config says."""
    config, tensors = read_peft_config(files.config), read_tensors(files.weights)
    if regroup:
        config = structs.replace(config, lora_B_layout="grouped_by_expert")
    hidden_size = spec.modules[spec.head].inputs
    classifier = take_classifier(files.weights.name, tensors, config, hidden_size)
    if classifier is not None:
        config = without_lm_head(config)
    names = ModelNames(spec, tensors)
    contents = Contents(files.weights.name, tensors, names)
    options = choose_options(config, contents, names.spelling)
    trained_on = as_trained(spec, contents, options)
    adapter = _Reader(contents, options, trained_on).read(classifier)
    if trained_on.vocab != spec.vocab:
        adapter = replace(adapter, vocab_size=trained_on.vocab)
    check_resized(adapter, spec, files)
    check_activated(adapter, spec)
    return adapter


class _Reader:
    def __init__(self, contents: Contents, options: Options, spec: ModelSpec) -> None:
        self.contents = contents
        self.options = options
        self.spec = spec
        self.tables = (spec.embedding, spec.head)
        self.table_weights = [f"{module}.weight" for module in self.tables]
        self.ties_copies = spec.tied and options.ties_copies
        self.ties_low_rank = spec.tied and options.ties_low_rank

    def read(self, classifier: Tensor | None) -> Adapter:
        keys = {key.module: key for key in self.contents.keys(*parts.FACTORS)}
        split = [keys.pop(module) for module in list(keys) if tinker.whole_of(module)]
        low_rank = {module: self._low_rank(key) for module, key in keys.items()}
        low_rank |= self._joined(split, low_rank)
        low_rank |= take_experts(self.contents, self.options, lambda m, _: self.spec.experts[m])
        self._tie_low_rank(low_rank)
        self._check_layer_count(low_rank)
        replaced, token_rows = self._replaced(), self._token_rows()
        self.contents.require_empty()
        return make_adapter(
            "peft",
            low_rank,
            replaced,
            token_rows,
            self.contents.tower_tensors,
            classifier=classifier,
            invocation_tokens=self.options.config.alora_invocation_tokens,
        )

    def _is_projection(self, module: str) -> bool:
        return self.spec.modules[module].kind == "linear" and module != self.spec.head

    def _low_rank(self, key: Key) -> LowRank:
        contents, options, module = self.contents, self.options, self.spec.modules[key.module]
        key_a, key_b = parts.pair_factors(contents, options, key, module.kind)
        if not (self.ties_low_rank and key.module in self.tables):
            parts.require_target(
                contents, options, key_a, projection=self._is_projection(key.module)
            )
        return parts.take_low_rank(contents, options, key_a, key_b, module.outputs, module.inputs)

    def _joined(self, split: list[Key], others: Mapping[str, LowRank]) -> dict[str, LowRank]:
        """Take the updates that Tinker has for the parts of a module."""
        contents, options, modules = self.contents, self.options, self.spec.modules
        found = defaultdict(list)
        for key in split:
            whole = tinker.whole_of(key.module)
            assert whole
            if whole in others:
                raise contents.error(
                    key, f"adapts a part of {whole}, which has its own update too."
                )
            key_a, key_b = parts.pair_factors(contents, options, key, "linear")
            parts.require_target(contents, options, key_a, projection=True)
            values = modules[whole.removesuffix("qkv") + "z"].outputs
            rows = tinker.rows_of(key.module, modules[whole].outputs, values)
            sizes = rows.stop - rows.start, modules[whole].inputs
            found[whole].append(
                (rows, parts.take_low_rank(contents, options, key_a, key_b, *sizes))
            )
        return {whole: tinker.joined(own, modules[whole].outputs) for whole, own in found.items()}

    def _check_layer_count(self, low_rank: Mapping[str, LowRank]) -> None:
        """Refuse the adapter of a shallower model.

        Such an adapter fits every shape, but has tensors for fewer layers than its config targets.
        """
        layers = set(map(layer_of, low_rank)) - {None}
        if not layers or layers != set(range(len(layers))):
            return
        for module in filter(self._is_projection, self.spec.modules):
            is_deeper = (layer_of(module) or 0) >= len(layers)
            if is_deeper and self.options.targets(module, projection=True):
                raise AdapterError(
                    f"{self.contents.file} has tensors for {len(layers)} layers, but the model has "
                    f"{self.spec.layers} and {PEFT_CONFIG} also targets {module}. "
                    f"{OTHER_MODEL} If this is it, list the layers in layers_to_transform."
                )

    def _tie_low_rank(self, low_rank: dict[str, LowRank]) -> None:
        """With `ensure_weight_tying`, the head's factors are the embedding's, transposed."""
        embedding, head = self.tables
        if not self.ties_low_rank or embedding not in low_rank:
            return
        source = low_rank[embedding]
        a, b = source.b.T.contiguous(), source.a.T.contiguous()
        found = low_rank.setdefault(head, LowRank(a, b, self.options.scale_of(head, source.rank)))
        if not (equal(found.a, a) and equal(found.b, b)):
            raise self._untied("low-rank updates", "Set ensure_weight_tying to false.")

    def _replaced(self) -> dict[str, Tensor]:
        """Take the parameters that the adapter replaces whole.

        A trained copy belongs to one module. Any other tensor overwrites the model's own parameter,
        which a tied embedding and head share.
        """
        base, copies = parts.take_whole(self.contents, self._is_saved, self._take_parameter)
        if self.ties_copies:
            self._share(copies, "Set ensure_weight_tying to false.")
        if self.spec.tied and not copies.keys() >= set(self.table_weights):
            self._share(base, "If they were trained apart, list both in modules_to_save.")
        if self.options.config.modules_to_save:
            for name in self.spec.parameters:
                if name not in copies and self.options.saves(name.rpartition(".")[0]):
                    raise parts.missing_copy(self.contents, name)
        return base | copies

    def _is_saved(self, module: str) -> bool:
        return self.options.saves(module) or (self.ties_copies and module in self.tables)

    def _take_parameter(self, key: Key) -> Tensor:
        size = self.spec.parameters[f"{key.module}.{key.parameter}"]
        if len(size) >= 2 and key.module not in self.tables:
            raise parts.whole_projection(self.contents, key)
        return self.contents.take(key, *size)

    def _share(self, tensors: dict[str, Tensor], remedy: str) -> None:
        if tables := [tensors[name] for name in self.table_weights if name in tensors]:
            if not equal(tables[0], tables[-1]):
                raise self._untied("weights", remedy)
            tensors.update(dict.fromkeys(self.table_weights, tables[0]))

    def _token_rows(self) -> dict[str, TokenRows]:
        embedding, head = self.tables
        ids = {m: self.options.token_ids_of(m, embedding=m == embedding) for m in self.tables}
        # A tied head follows the embedding, unless it has indices of its own.
        follows = self.spec.tied and ids[embedding] and ids[head] in (None, ids[embedding])
        found: dict[str, TokenRows] = {}
        for module, token_ids in ids.items():
            if module == head and follows:
                found[head] = found[embedding]
                # save_embedding_layers writes the shared rows a second time.
                rows = found[head].rows
                if not equal(rows, self.contents.unused.pop(Key(head, "token_rows"), rows)):
                    raise self._untied("trained rows", SAME_RUN)
            elif token_ids:
                found[module] = self._rows(module, token_ids)
        return found

    def _rows(self, module: str, ids: list[int]) -> TokenRows:
        key, option = Key(module, "token_rows"), parts.TOKEN_OPTION
        if max(ids) >= self.spec.vocab:
            raise AdapterError(
                f"{option} has token {max(ids)}, but the tables in {self.contents.file} have "
                f"{self.spec.vocab} rows. {SAME_RUN}"
            )
        parts.check_token_ids(ids)
        if key not in self.contents.unused:
            raise AdapterError(
                f"{self.contents.file} lacks the {module} rows that {option} lists. {SAME_RUN}"
            )
        width = self.spec.modules[module].weight_shape[1]
        return TokenRows(torch.tensor(ids), self.contents.take(key, len(ids), width))

    def _untied(self, what: str, remedy: str) -> AdapterError:
        embedding, head = (module.rpartition(".")[2] for module in self.tables)
        return AdapterError(
            f"{self.contents.file} has different {what} for {embedding} and {head}, which are tied "
            f"here, so PEFT would overwrite one with the other. {remedy}"
        )
