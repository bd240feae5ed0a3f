"""Random adapters, with which the engine checks itself at start-up."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from adapters.adapter import Adapter, LowRank
from adapters.identity import AdapterInfo
from adapters.spec import ModelSpec


def trial_adapter(
    spec: ModelSpec,
    modules: Iterable[str],
    weight_of: Callable[[str], Tensor],
    *,
    rank: int,
    strength: float,
    norms: bool = False,
    dora_and_bias: bool = False,
) -> Adapter:
    """Change the output of each module by about `strength` times its size.

    `weight_of` returns a module's weight, as [outputs, inputs] for a linear one or an expert.
    """
    generator = torch.Generator().manual_seed(rank)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator)

    low_rank, replaced = {}, {}
    for name in dict.fromkeys(modules):
        module, weight = spec.modules[name], weight_of(name)
        if module.kind == "norm":
            if norms:
                changed = weight.float().cpu() * (1 + strength * normal(module.outputs))
                replaced[f"{name}.weight"] = changed + 0.1 * strength * normal(module.outputs)
            if norms and module.bias:
                replaced[f"{name}.bias"] = strength * normal(module.outputs)
            continue
        axis = 0 if module.kind == "embedding" else 1
        sizes = torch.linalg.vector_norm(weight, dim=axis).float().cpu().clamp(min=1e-3)
        if module.kind == "experts":
            # In the adapter with every option, the experts share A.
            a = normal(1 if dora_and_bias else module.experts, rank, module.inputs)
            b = normal(module.experts, module.outputs, rank) * sizes[:, None]
            low_rank[name] = LowRank(a / module.inputs**0.5, b / rank**0.5, strength)
            continue
        low_rank[name] = LowRank(
            normal(rank, module.inputs) / module.inputs**0.5,
            normal(module.outputs, rank) / rank**0.5 * sizes[:, None],
            scale=strength,
            magnitude=sizes * (1 + strength * normal(module.outputs)) if dora_and_bias else None,
            bias=sizes * normal(module.outputs) if dora_and_bias else None,
        )
    return Adapter(AdapterInfo("trial", "", (rank,)), low_rank, replaced)
