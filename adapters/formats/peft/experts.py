"""This module reads the updates of a layer's experts, in whichever layout the file has them.

- *Fused* is PEFT's `target_parameters`. One pair of matrices holds all the experts' gate and up
  projections, and another pair their down projections.
- *Per expert* is that of transformers 4, with an ordinary pair for each projection of each expert.
- *Stacked* is Tinker's. A factor's first axis is the experts, or has size 1 if they all share it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor

from adapters.adapter import LowRank
from adapters.errors import AdapterError
from adapters.formats.peft.contents import SAME_RUN, Contents
from adapters.formats.peft.keys import Key, unwrapped
from adapters.formats.peft.names import OTHER_MODEL
from adapters.formats.peft.options import Options
from adapters.sources.files import PEFT_CONFIG
from adapters.spec import DOWN, GATE, GATE_UP, PROJECTION_NAMES, UP, ExpertSizes

_INNER, _OUTER = ".base_layer", ""
"""PEFT wraps the experts once for each parameter, and its keys name only the wrapper."""
FIRST_KNOWN_ORDER = Version("0.19.0")
"""Before this version, PEFT could take an expert's inputs for its outputs."""
_FREELY_PADDED_RANK = 64
_MOST_PADDING = 16
"""Beyond the rank above, zeros may make an update at most this many times larger."""
_MOST_EXPERTS = 1024
"""Without the base model, an expert with a higher number is taken for a mistake."""

Pair = tuple[Key, Key]
Pairs = dict[str, Pair]
"""The keys of A and B, by what follows `experts` in their names."""


def take_experts(
    contents: Contents, options: Options, sizes_of: Callable[[str, Pairs], ExpertSizes]
) -> dict[str, LowRank]:
    """Return an update for each projection of each module of experts, with the experts stacked."""
    modules: defaultdict[str, Pairs] = defaultdict(dict)
    for key in contents.keys("experts_a", "experts_b"):
        pair = key._replace(role="experts_a"), key._replace(role="experts_b")
        if not all(factor in contents.unused for factor in pair):
            raise contents.error(
                key, "is not part of a complete update: it needs both lora_A and lora_B."
            )
        if options.config.use_dora or options.config.lora_bias:
            raise contents.error(
                key, "adapts experts, which cannot have use_dora or lora_bias. Train plain LoRA."
            )
        modules[key.module][key.parameter] = pair
    updates: dict[str, LowRank] = {}
    for module, pairs in modules.items():
        found = _Reader(contents, options, module, sizes_of(module, pairs)).read(pairs)
        updates |= {f"{module}.{projection}": update for projection, update in found.items()}
    return updates


def is_fused(ending: str) -> bool:
    return ending in (_INNER, _OUTER)


class _Reader:
    def __init__(
        self, contents: Contents, options: Options, module: str, sizes: ExpertSizes
    ) -> None:
        self.contents = contents
        self.options = options
        self.module = module
        self.sizes = sizes

    def read(self, pairs: Pairs) -> dict[str, LowRank]:
        # Endings such as ".w1" have one dot, and those such as ".7.up_proj" have two.
        layouts = {0 if is_fused(ending) else ending.count(".") for ending in pairs}
        if len(layouts) > 1:
            raise AdapterError(
                f"{self.contents.file} has tensors of two layouts for {self.module}. "
                "Save one adapter to a folder."
            )
        return (self._fused, self._stacked, self._per_expert)[layouts.pop()](pairs)

    def _fused(self, pairs: Pairs) -> dict[str, LowRank]:
        parameters, exchanged = self._fused_reading(pairs)
        updates = {}
        for parameter, pair in parameters.items():
            update = self._take_fused(pair, parameter, exchanged)
            if parameter == DOWN:
                updates[DOWN] = update
            else:
                gate, up = update.b.chunk(2, dim=1)
                updates |= {GATE: replace(update, b=gate), UP: replace(update, b=up)}
        return updates

    def _fused_reading(self, pairs: Pairs) -> tuple[dict[str, Pair], bool]:
        """Tell from the shapes which parameter each pair is for, and if its sides are exchanged."""
        meanings = [{_INNER: GATE_UP, _OUTER: DOWN}]
        if _INNER not in pairs:
            meanings.append({_OUTER: GATE_UP})
        readings = [
            ({meaning[ending]: pair for ending, pair in pairs.items()}, exchanged)
            for exchanged in (False, True)
            for meaning in meanings
        ]
        fitting = [
            (parameters, exchanged)
            for parameters, exchanged in readings
            if all(self._fits(pair, name, exchanged) for name, pair in parameters.items())
        ]
        if len(fitting) > 1 and not has_known_order(self.options.config.peft_version):
            raise self.contents.error(
                next(iter(pairs.values()))[0],
                "is for square experts, and PEFT 0.18 and earlier could exchange their inputs and "
                f"outputs. If a later version trained it, put that in {PEFT_CONFIG} as "
                "peft_version.",
            )
        return (fitting or readings)[0]

    def _fits(self, pair: Pair, parameter: str, exchanged: bool) -> bool:
        a, b = (self.contents.unused[key] for key in pair)
        return b.shape[:1] + a.shape[1:] == self._sides(parameter, exchanged)

    def _sides(self, parameter: str, exchanged: bool) -> tuple[int, int]:
        outputs, inputs = self.sizes.shape_of(parameter)
        return (inputs, outputs) if exchanged else (outputs, inputs)

    def _take_fused(self, pair: Pair, parameter: str, exchanged: bool) -> LowRank:
        count, (outputs, inputs) = self.sizes.count, self._sides(parameter, exchanged)
        rank = max(self.contents.unused[pair[0]].numel() // (count * inputs), 1)
        a = self.contents.take(pair[0], count * rank, inputs).view(count, rank, inputs)
        b = self.contents.take(pair[1], outputs, count * rank)
        if self.options.config.lora_B_layout == "grouped_by_expert":
            b = b.view(outputs, count, rank).permute(1, 0, 2)
        else:
            b = b.view(outputs, rank, count).permute(2, 0, 1)
        scale = self._scale(pair[0], f"{self.module}.{parameter}", rank)
        return LowRank(b.mT, a.mT, scale) if exchanged else LowRank(a, b, scale)

    def _stacked(self, pairs: Pairs) -> dict[str, LowRank]:
        updates = {}
        for ending, (key_a, key_b) in pairs.items():
            projection = PROJECTION_NAMES[ending[1:]]
            outputs, inputs = self.sizes.shape_of(projection)
            stored = self.contents.unused[key_a]
            rank = stored.shape[1] if stored.dim() > 1 else 1
            a, b = self._take_stacked(key_a, rank, inputs), self._take_stacked(key_b, outputs, rank)
            updates[projection] = LowRank(a, b, self._scale(key_a, self._name_in_file(key_a), rank))
        return updates

    def _take_stacked(self, key: Key, *shape: int) -> Tensor:
        is_shared = self.contents.unused[key].shape[:1] == (1,)
        return self.contents.take(key, 1 if is_shared else self.sizes.count, *shape)

    def _per_expert(self, pairs: Pairs) -> dict[str, LowRank]:
        found: defaultdict[str, dict[int, LowRank]] = defaultdict(dict)
        for ending, (key_a, key_b) in pairs.items():
            _, number, name = ending.split(".")
            projection, expert = PROJECTION_NAMES.get(name), int(number)
            if projection is None or expert >= self.sizes.count or expert in found[projection]:
                raise self.contents.error(
                    key_a,
                    f"does not name one projection of one of the model's {self.sizes.count} "
                    f"experts. {OTHER_MODEL}",
                )
            outputs, inputs = self.sizes.shape_of(projection)
            rank = max(self.contents.unused[key_a].numel() // inputs, 1)
            a, b = self.contents.take(key_a, rank, inputs), self.contents.take(key_b, outputs, rank)
            scale = self._scale(key_a, self._name_in_file(key_a), rank)
            found[projection][expert] = LowRank(a, b, scale)
        return {projection: self._stack(updates) for projection, updates in found.items()}

    def _stack(self, updates: dict[int, LowRank]) -> LowRank:
        """An expert that has no update, or one of a lower rank, is padded with zeros."""
        count, ranks = self.sizes.count, [update.rank for update in updates.values()]
        rank, first = max(ranks), next(iter(updates.values()))
        if rank > _FREELY_PADDED_RANK and count * rank > _MOST_PADDING * sum(ranks):
            raise AdapterError(
                f"{self.contents.file} gives rank {rank} to only a few of {self.module}, and all "
                f"would need room for it. Use a rank of at most {_FREELY_PADDED_RANK} for them."
            )
        kinds = {(update.scale, update.a.dtype, update.b.dtype) for update in updates.values()}
        if len(kinds) > 1:
            updates = {
                expert: LowRank(update.a.float(), update.b.float() * update.scale, 1.0)
                for expert, update in updates.items()
            }
            first = next(iter(updates.values()))
        a = torch.zeros(count, rank, first.a.shape[1], dtype=first.a.dtype)
        b = torch.zeros(count, first.b.shape[0], rank, dtype=first.b.dtype)
        for expert, update in updates.items():
            a[expert, : update.rank], b[expert, :, : update.rank] = update.a, update.b
        return LowRank(a, b, first.scale)

    def _scale(self, key: Key, name: str, rank: int) -> float:
        """Return the scale that the config gives to `name`, if it agrees with the tensor."""
        if not self.options.targets_experts(name):
            raise self.contents.error(
                key,
                f"adapts experts that {PEFT_CONFIG} leaves out (target_parameters, "
                f"target_modules), so PEFT would ignore it. {SAME_RUN}",
            )
        if (declared := self.options.rank_of(name)) not in (None, rank):
            raise self.contents.error(
                key,
                f"has rank {rank} for each of {self.sizes.count} experts, but {PEFT_CONFIG} gives "
                f"it {declared} (r, rank_pattern), so its scale is unknown. {SAME_RUN}",
            )
        return self.options.scale_of(name, rank)

    def _name_in_file(self, key: Key) -> str:
        return unwrapped(self.contents.name_of[key]).partition(".lora_")[0]


def has_known_order(peft_version: object) -> bool:
    try:
        # A version that was installed from git is followed by its commit.
        return Version(str(peft_version).partition("@")[0]) >= FIRST_KNOWN_ORDER
    except InvalidVersion:
        return False


def guess_sizes(contents: Contents, options: Options, module: str, pairs: Pairs) -> ExpertSizes:
    """Without the base model, take the experts' sizes from the file's own tensors."""
    ending = _INNER if _INNER in pairs else next(iter(pairs))
    a, b = (torch.atleast_2d(contents.unused[key]) for key in pairs[ending])
    outputs, inputs = b.shape[-2], a.shape[-1]
    if is_fused(ending):
        if ending == _INNER and _OUTER in pairs:
            # With exchanged sides, the down projection's B is half as long as this A is wide.
            down_b = torch.atleast_2d(contents.unused[pairs[_OUTER][1]])
            if 2 * len(down_b) == inputs:
                outputs, inputs = inputs, outputs
        is_down = ending == _OUTER and options.targets_experts(f"{module}.{DOWN}")
        rank = options.rank_of(f"{module}.{DOWN if is_down else GATE_UP}")
        count = max(len(a) // (rank or len(a)), 1)
        outputs = outputs if is_down else max(outputs // 2, 1)
    else:
        is_down = PROJECTION_NAMES.get(ending.rpartition(".")[2]) == DOWN
        numbers = [int(one.split(".")[1]) for one in pairs if one.count(".") == 2]
        count = min(max(numbers) + 1, _MOST_EXPERTS) if numbers else max(len(a), len(b))
    return ExpertSizes(count, *((outputs, inputs) if is_down else (inputs, outputs)))
