"""Recognises transformers' modules of experts, and sends them to a function of ours.

This goes through `ExpertsInterface`, which transformers 4 does not have.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adapters.spec import ExpertSizes
from engines.native.weights.experts import Activation

RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes [tokens, hidden], then each token's experts and their weights as [tokens, top_k]."""

_IMPLEMENTATION = "loraplex"
_LAYOUT = {"has_bias": False, "has_gate": True, "is_concatenated": True, "is_transposed": False}
"""transformers describes a module of experts by these attributes. We serve these values."""


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _LAYOUT)


def unusual_layout(module: nn.Module) -> str | None:
    for name, usual in _LAYOUT.items():
        if getattr(module, name) != usual:
            return f"{name}={not usual}"
    return None


def expert_sizes(module: Any) -> ExpertSizes:
    return ExpertSizes(*module.down_proj.shape)


def expert_activation(module: Any) -> Activation | None:
    """Run the module's gate on large and small values, and find the formula that agrees."""
    generator, width = torch.Generator().manual_seed(0), expert_sizes(module).width
    x = torch.randn(2, 2 * width, generator=generator) * torch.tensor([[1.0], [100.0]])
    gate, up = x.chunk(2, dim=1)
    candidates: dict[Activation, Tensor] = {
        "silu": F.silu(gate) * up,
        "gelu": F.gelu(gate, approximate="tanh") * up,
    }
    expected = module._apply_gate(x)
    for name, found in candidates.items():
        if torch.allclose(found, expected, rtol=1e-5, atol=1e-5):
            return name
    return None


def redirect_experts(module: Any, run: RunExperts) -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
    vars(module)["loraplex_experts"] = run
    # The rest of the model shares the config, and may have experts that are not redirected.
    module.config = copy.copy(module.config)
    module.config._experts_implementation = _IMPLEMENTATION


def _run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    out: Tensor = module.loraplex_experts(hidden_states, top_k_index, top_k_weights)
    return out
