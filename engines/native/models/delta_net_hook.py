"""Recognises Qwen3.5's Gated DeltaNet in transformers, and sends its recurrence to our function.

transformers has no interface for recurrent layers, so this replaces the module's forward pass. The
proof at start-up shows whether that is right for a family.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from engines.native.weights.delta_net import DeltaNet, DeltaNetSpec

Recur = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes the rows of the projections `in_proj_qkv`, `in_proj_a` and `in_proj_b`."""

_PARTS = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "norm", "out_proj"}


def is_delta_net(module: Any) -> bool:
    return (
        {name for name, _ in module.named_children()} == _PARTS
        and {name for name, _ in module.named_parameters(recurse=False)} == {"A_log", "dt_bias"}
        and getattr(module, "activation", None) == "silu"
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


def read_delta_net(module: Any, state_layer: int, like: Tensor) -> DeltaNet:
    convolution = module.conv1d.weight.data[:, 0].T.to(like.dtype).contiguous()
    decay, dt_bias = -module.A_log.data.float().exp(), module.dt_bias.data.float()
    return DeltaNet(delta_net_spec(module), state_layer, convolution, decay, dt_bias)


def redirect_recurrence(module: nn.Module, recur: Recur) -> None:
    module.forward = partial(_forward, module, recur)


def _forward(module: Any, recur: Recur, hidden_states: Tensor, **_: Any) -> Tensor:
    x, width = hidden_states, module.head_v_dim
    mixed = recur(module.in_proj_qkv(x)[0], module.in_proj_a(x)[0], module.in_proj_b(x)[0])
    gated = module.norm(mixed.reshape(-1, width), module.in_proj_z(x).reshape(-1, width))
    out: Tensor = module.out_proj(gated.reshape(*x.shape[:2], -1))
    return out
