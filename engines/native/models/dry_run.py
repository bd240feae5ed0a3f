"""Runs a model that has no weights on a few tokens, and records what its modules are given."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engines.native.models.attention_hook import redirect_attention
from engines.native.models.delta_net_hook import delta_net_spec, is_delta_net, redirect_recurrence
from engines.native.models.experts_hook import is_experts, redirect_experts
from engines.native.models.recognize import linear_spec
from engines.native.models.router import may_be_router, redirect_projection
from engines.native.weights.delta_net import DeltaNetSpec

_SMALL = 2**14
"""Tensors up to this size get real memory, since a family's code may write to them."""


@dataclass(frozen=True)
class AttentionCall:
    callers: tuple[str, ...]
    """The modules whose forward passes were running, from the outermost inwards."""
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: dict[str, Any]


@dataclass
class DryRun:
    tokens: int
    inputs: dict[str, list[torch.Size | None]] = field(default_factory=lambda: defaultdict(list))
    """The input's shape in each call of each module. It is None unless that was one tensor."""
    output_types: dict[str, type] = field(default_factory=dict)
    attentions: list[AttentionCall] = field(default_factory=list)
    top_k: dict[str, int] = field(default_factory=dict)
    """For each module of experts that ran, this is how many of them a token gets."""
    delta_nets: dict[str, DeltaNetSpec] = field(default_factory=dict)
    routers: set[str] = field(default_factory=set)
    """These modules multiplied each token by their weight, though they are not linear modules."""


def make_hollow(model: nn.Module) -> None:
    """Make a model from the meta device runnable on the CPU, with weights that take no memory.

    It cannot run on the meta device itself, because families' code branches on tensors' values.
    """
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_zeros_like(parameter), requires_grad=False))
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Tensor) and value.is_meta:
                setattr(module, name, _zeros_like(value))
        if spec := linear_spec(module):
            module.forward = partial(_zero_outputs, spec.outputs)


def dry_run(model: nn.Module, part: str, tokens: int) -> DryRun:
    """Run the submodule `part` of a hollow model. The empty name is the model itself."""
    run, callers = DryRun(tokens), list[str]()

    def enter(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        callers.append(name)
        one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        run.inputs[name].append(args[0].shape if one_tensor else None)

    def leave(_: nn.Module, __: Any, output: object) -> None:
        run.output_types[callers.pop()] = type(output)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        run.attentions.append(AttentionCall(tuple(callers), query, key, value, mask, options))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def run_experts(name: str, x: Tensor, expert_ids: Tensor, _: Tensor) -> Tensor:
        if x.shape[:-1] == expert_ids.shape[:-1] == (tokens,):
            run.top_k[name] = expert_ids.shape[1]
        return torch.zeros_like(x)

    def recur(name: str, spec: DeltaNetSpec, _: Tensor) -> Tensor:
        run.delta_nets[name] = spec
        return torch.zeros(tokens, spec.widths[-1])

    def project(name: str, own: Tensor, x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        if weight is own and x.shape[:-1].numel() == tokens:
            run.routers.add(name)
        return x.new_zeros(*x.shape[:-1], len(weight))

    redirect_attention(model, attend, mask_rules=True)
    has_experts = any(map(is_experts, model.modules()))
    with ExitStack() as hooks, torch.no_grad():
        for name, module in model.named_modules():
            if is_experts(module):
                redirect_experts(module, partial(run_experts, name))
            elif is_delta_net(module):
                redirect_recurrence(module, partial(recur, name, delta_net_spec(module)))
            elif has_experts and may_be_router(module) and not linear_spec(module):
                hooks.callback(setattr, module, "forward", module.forward)
                redirect_projection(module, partial(project, name, module.get_parameter("weight")))
            before = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(leave))
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        # Without this mask, transformers 4 adds a rule for packed sequences to every other rule.
        model.get_submodule(part)(
            input_ids=ids,
            position_ids=torch.arange(tokens)[None],
            attention_mask=torch.ones_like(ids),
            use_cache=False,
        )
    return run


def _zeros_like(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if tensor.numel() <= _SMALL:
        return torch.zeros(tensor.shape, dtype=dtype)
    return torch.zeros((), dtype=dtype).expand(tensor.shape)


def _zero_outputs(outputs: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], outputs)
