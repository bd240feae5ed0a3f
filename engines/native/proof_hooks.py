"""Temporary changes to transformers' own model, with which the proof computes the right answers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from adapters.adapter import Adapter, LowRank
from adapters.spec import DOWN, GATE_UP, ModelSpec
from engines.native.execution.kv_cache import KVScales
from engines.native.models.router import redirect_projection
from engines.native.weights.experts import Experts
from engines.native.weights.fp8 import FP8, FP8_MAX


def rounding_cache(scales: KVScales) -> Any:
    """Return a cache for one forward pass, which hands back keys and values rounded to FP8."""

    def rounded(x: Tensor, scale: float) -> Tensor:
        return ((x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale).to(x.dtype)

    def update(keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        key_scale, value_scale = scales.get(layer_idx, (1.0, 1.0))
        return rounded(keys, key_scale), rounded(values, value_scale)

    cache = DynamicCache()
    cache.update = update
    return cache


@contextmanager
def applied(adapter: Adapter, spec: ModelSpec, loaded: nn.Module) -> Iterator[None]:
    """Apply all but the experts' updates, with hooks which share no code with the engine's ops."""

    def add_delta(update: LowRank, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        a, b = update.a.to(y), update.b.to(y)
        if isinstance(module, nn.Embedding):
            shrunk = a.T[args[0]] * getattr(module, "embed_scale", 1.0)
        else:
            shrunk = args[0] @ a.T
        return y + update.scale * (shrunk @ b.T)

    def project(update: LowRank, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight + update.scale * update.b.to(x) @ update.a.to(x), bias)

    with ExitStack() as undo:
        for name, update in adapter.low_rank.items():
            if spec.modules[name].router:
                router = loaded.get_submodule(name)
                undo.callback(setattr, router, "forward", router.forward)
                redirect_projection(router, partial(project, update))
            elif spec.modules[name].kind != "experts":
                hook = partial(add_delta, update)
                undo.enter_context(loaded.get_submodule(name).register_forward_hook(hook))
        for name, trained in adapter.replaced.items():
            parameter = loaded.get_parameter(name)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = trained.to(parameter)
        yield


@contextmanager
def lent(experts: Experts, updates: Mapping[str, LowRank], loaded: nn.Module) -> Iterator[None]:
    """Give transformers' own experts their weights, with any updates merged, while they run."""
    module, count = loaded.get_submodule(experts.module), experts.sizes.count
    gate_up, down = module.get_parameter(GATE_UP), module.get_parameter(DOWN)
    forward, empty = module.forward, gate_up.data

    def lending(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        for parameter, weight in (gate_up, experts.gate_up), (down, experts.down):
            parameter.data = weight.dequantize().to(x.dtype, copy=True).unflatten(0, (count, -1))
        stacks = *gate_up.data.chunk(2, dim=1), down.data
        for name, stack in zip(experts.modules, stacks, strict=True):
            if update := updates.get(name):
                stack.baddbmm_(update.b.to(x), update.a.to(x), alpha=update.scale)
        try:
            return forward(x, *args, **kwargs)
        finally:
            gate_up.data = down.data = empty

    module.forward = lending
    try:
        yield
    finally:
        module.forward = forward


@contextmanager
def in_float32(loaded: nn.Module) -> Iterator[None]:
    """Compute in float32, widening the weights of only the module that is running."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(module: nn.Module, _: object) -> None:
        for parameter in module.parameters(recurse=False):
            narrow[parameter] = parameter.data
            parameter.data = parameter.data.float()

    def restore(module: nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = narrow.pop(parameter)

    def widen_output(_: nn.Module, __: object, rows: Tensor) -> Tensor:
        return rows.float()

    with ExitStack() as hooks:
        for module in loaded.modules():
            if isinstance(module, nn.Embedding):  # Only a few rows of its large table are read.
                hooks.enter_context(module.register_forward_hook(widen_output, prepend=True))
            else:
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(restore))
        yield
