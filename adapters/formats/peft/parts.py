"""This module takes an adapter's parts out of a PEFT file, with the checks that need no model."""

from collections.abc import Callable

import torch
from torch import Tensor

from adapters.adapter import LowRank
from adapters.errors import AdapterError
from adapters.formats.peft import tinker
from adapters.formats.peft.contents import SAME_RUN, Contents, equal
from adapters.formats.peft.keys import Key, Role
from adapters.formats.peft.names import OTHER_MODEL
from adapters.formats.peft.options import Options
from adapters.sources.files import PEFT_CONFIG
from adapters.sources.peft_config import MERGE

TOKEN_OPTION = f"trainable_token_indices in {PEFT_CONFIG}"
FACTORS: tuple[Role, ...] = ("a", "b", "embedding_a", "embedding_b")
WHOLE: tuple[Role, ...] = ("parameter", "base", "copy")


def pair_factors(contents: Contents, options: Options, key: Key, kind: str) -> tuple[Key, Key]:
    """Return the keys of the two matrices that update `key`'s module, which is of this `kind`."""
    roles = FACTORS[2:] if kind == "embedding" else FACTORS[:2]
    key_a, key_b = (Key(key.module, role) for role in roles)
    if kind in ("norm", "experts") or key_a not in contents.unused or key_b not in contents.unused:
        stem = f"lora_{roles[0][:-1]}"
        raise contents.error(
            key,
            f"is not part of a complete update: a matrix needs both {stem}A and {stem}B. "
            "Save the adapter again.",
        )
    for factor in (key_a, key_b):
        if (stored := contents.unused[factor]).dim() != 2:
            raise contents.error(
                factor,
                f"has shape {list(stored.shape)}, where a matrix is expected. Gather the weights "
                "from DeepSpeed or FSDP before saving.",
            )
    # A BD-LoRA file stores only the diagonal blocks of some factors.
    if blocks := options.config.use_bdlora:
        factors = {key_a: blocks.target_modules_bd_a, key_b: blocks.target_modules_bd_b}
        for factor, names in factors.items():
            if any(name in options.spelled(key.module) for name in names or ()):
                chunks = contents.unused[factor].chunk(blocks.nblocks)
                contents.unused[factor] = torch.block_diag(*chunks)
    return key_a, key_b


def require_target(contents: Contents, options: Options, key: Key, *, projection: bool) -> None:
    if not options.config.names_targets or options.targets(key.module, projection=projection):
        return
    # A regex may be written for the trainer's own names, so try the file's spelling too.
    name = contents.name_of[key].removeprefix("base_model.model.").partition(".lora_")[0]
    if not options.targets(name, projection=projection or tinker.is_tinkers(name)):
        raise contents.error(
            key,
            f"adapts a module that {PEFT_CONFIG} leaves out (target_modules, exclude_modules, "
            f"layers_to_transform), so PEFT would ignore it. {SAME_RUN}",
        )


def take_low_rank(
    contents: Contents, options: Options, key_a: Key, key_b: Key, outputs: int, inputs: int
) -> LowRank:
    rank, remedy = contents.unused[key_a].shape[0], OTHER_MODEL
    if options.config.use_qalora:
        remedy = "Inputs pooled by use_qalora need a GPTQ base. Train it as plain LoRA."
    a = contents.take(key_a, rank, inputs, remedy=remedy)
    b = contents.take(key_b, outputs, rank, remedy=remedy)
    if (declared := options.rank_of(key_a.module)) not in (None, rank):
        raise contents.error(
            key_a,
            f"has rank {rank}, but {PEFT_CONFIG} gives it {declared} (r, rank_pattern), so "
            f"its scale is unknown. {SAME_RUN}",
        )

    def vector(role: Role, option: str) -> Tensor | None:
        key, wanted = Key(key_a.module, role), getattr(options.config, option)
        if key not in contents.unused:
            if wanted:
                raise contents.error(
                    key_a, f"lacks the vector that {option} in {PEFT_CONFIG} needs. {SAME_RUN}"
                )
            return None
        if wanted is False:
            raise contents.error(key, f"needs {option}, which {PEFT_CONFIG} turns off. {SAME_RUN}")
        return contents.take(key, outputs)

    scale = options.scale_of(key_a.module, rank)
    return LowRank(a, b, scale, vector("magnitude", "use_dora"), vector("lora_bias", "lora_bias"))


def take_whole(
    contents: Contents, is_saved: Callable[[str], bool], take: Callable[[Key], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the tensors that overwrite the model's own parameters, and the trained copies."""
    base: dict[str, Tensor] = {}
    copies: dict[str, Tensor] = {}
    for key in contents.keys(*WHOLE):
        name, tensor = f"{key.module}.{key.parameter}", take(key)
        is_copy = key.role == "copy" or (key.role == "parameter" and is_saved(key.module))
        if not equal((copies if is_copy else base).setdefault(name, tensor), tensor):
            raise contents.error(key, f"differs from another tensor for {name}. Save it again.")
    return base, copies


def whole_projection(contents: Contents, key: Key) -> AdapterError:
    return contents.error(
        key,
        "is a projection's whole weight, and of whole weights (modules_to_save) only norms, "
        f"biases, the embedding and the head are served. {MERGE}",
    )


def missing_copy(contents: Contents, name: str) -> AdapterError:
    return AdapterError(
        f"{contents.file} has no tensor for {name}, which modules_to_save in {PEFT_CONFIG} "
        "lists. Save the adapter again, or take an untrained module off that list."
    )


def check_token_ids(ids: list[int]) -> None:
    if min(ids) < 0 or max(ids) >= 2**31 or len(set(ids)) < len(ids):
        raise AdapterError(f"{TOKEN_OPTION} must be distinct and not negative. {SAME_RUN}")
