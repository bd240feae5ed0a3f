"""Recognises Qwen3.5's Gated DeltaNet in transformers, and sends its recurrence to our function.

transformers has no interface for recurrent layers, so this replaces the module's forward pass. The
proof at start-up shows whether that is right for a family.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engines.native.weights.delta_net import PROJECTIONS, DeltaNet, DeltaNetSpec

Recur = Callable[[Tensor], Tensor]
"""It takes the rows of `PROJECTIONS`, side by side."""

_PARTS = {*PROJECTIONS, "conv1d", "norm", "out_proj"}


def is_delta_net(module: Any) -> bool:
    return (
        {name for name, _ in module.named_children()} == _PARTS
        and {name for name, _ in module.named_parameters(recurse=False)} == {"A_log", "dt_bias"}
        and getattr(module, "activation", None) == "silu"
        and getattr(module.norm, "activation", "silu") == "silu"
        and module.conv1d.bias is None
    )


def delta_net_spec(module: Any) -> DeltaNetSpec:
    return DeltaNetSpec(
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        taps=module.conv_kernel_size,
    )


def read_delta_net(
    module: Any, state_layer: int, device: torch.device, dtype: torch.dtype
) -> DeltaNet:
    def copied(parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return parameter.data.to(device, dtype, copy=True).contiguous()

    return DeltaNet(
        delta_net_spec(module),
        state_layer,
        convolution=copied(module.conv1d.weight[:, 0].T, dtype),
        decay=-copied(module.A_log, torch.float32).exp(),
        dt_bias=copied(module.dt_bias, torch.float32),
        norm=copied(module.norm.weight, dtype),
        eps=module.norm.variance_epsilon,
    )


def redirect_recurrence(module: nn.Module, recur: Recur) -> None:
    module.forward = partial(_forward, module, recur)


def _forward(module: Any, recur: Recur, hidden_states: Tensor, **_: Any) -> Tensor:
    projected = [module.get_submodule(name)(hidden_states)[0] for name in PROJECTIONS]
    out: Tensor = module.out_proj(recur(torch.cat(projected, dim=1))[None])
    return out
