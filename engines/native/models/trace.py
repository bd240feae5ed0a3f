"""Learns a model's structure from transformers' own code for it, before any weight is read.

Two dry runs show which modules text passes through, which axis of their inputs holds the tokens,
and what each attention layer asks for. Nothing here knows any one family.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from adapters.spec import DOWN, GATE, UP, ModelSpec, ModuleSpec, layer_of
from engines.native.models.attention_hook import MaskRule
from engines.native.models.delta_net_hook import is_delta_net
from engines.native.models.dry_run import AttentionCall, DryRun, dry_run, make_hollow
from engines.native.models.errors import UnsupportedModelError, summarize
from engines.native.models.experts_hook import (
    expert_activation,
    expert_sizes,
    is_experts,
    unusual_layout,
)
from engines.native.models.recognize import linear_spec, norm_spec
from engines.native.weights.delta_net import DeltaNetSpec
from engines.native.weights.experts import Activation
from engines.native.weights.layers import Attention, AttentionSpec, NormSpec

MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class Trace:
    spec: ModelSpec
    body: str
    """The module that takes token ids through the layers, such as `model.language_model`."""
    trunk: str
    """The module that the model calls before its head. It is the body, or wraps it."""
    trunk_output: type
    attentions: list[Attention]
    """There is one for each call of attention in a forward pass, in order."""
    norms: dict[str, NormSpec]
    token_axes: dict[str, int]
    """For each norm, this is the axis of its input that holds the tokens."""
    num_parameters: int
    """The head counts even if it is tied to the embedding. The towers do not count."""
    activations: dict[str, Activation]
    """This is the activation of each module of experts."""
    top_k: int
    """A token goes to at most this many experts of a layer."""
    delta_nets: dict[str, DeltaNetSpec]
    """These modules keep recurrent state instead of KV."""

    @property
    def attention_by_layer(self) -> dict[int, Attention]:
        """This holds for a model whose other layers each call attention once."""
        recurrent = {layer_of(name) for name in self.delta_nets}
        layers = (layer for layer in range(self.spec.layers) if layer not in recurrent)
        return dict(zip(layers, self.attentions, strict=False))


class _UnsupportedError(Exception):
    """The message is the reason, as part of a sentence."""


def trace(model: Any, max_positions: int) -> Trace:
    """`model` is on the meta device, and is of no further use afterwards."""
    try:
        return _trace(model, max_positions)
    except _UnsupportedError as error:
        reason = str(error)
    except Exception as error:  # A family's code can raise anything.
        reason = f"its code does not run with paged attention ({summarize(error)})"
        if not model.is_backend_compatible():
            reason = "it does not use transformers' attention interface, so it cannot be paged"
    raise UnsupportedModelError(model.config.model_type, reason)


def _trace(model: Any, max_positions: int) -> Trace:
    _refuse_state(model)
    _refuse_unusual_experts(model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or not (head_spec := linear_spec(head)):
        raise _UnsupportedError("it does not have one table of token embeddings and a linear head")
    tied = head.weight is embedding.weight

    make_hollow(model)
    whole = dry_run(model, "", tokens=3)
    layers = model.config.get_text_config(decoder=True).num_hidden_layers
    if not whole.attentions or len(whole.attentions) + len(whole.delta_nets) < layers:
        raise _UnsupportedError(
            f"only {len(whole.attentions)} of its {layers} layers use transformers' attention "
            "interface, so the state of the others cannot be paged"
        )
    _, trunk, *inner = whole.attentions[0].callers
    body = trunk
    for name in inner:
        if isinstance(model.get_submodule(name), PreTrainedModel):
            body = name
    alone = dry_run(model, body, tokens=5)

    modules, norms, token_axes, names, activations = {}, {}, {}, {}, {}
    for name, module in model.named_modules():
        names[module] = name
        axis = _token_axis(name, whole, alone)
        if module is embedding:
            vocab, width = embedding.weight.shape
            modules[name] = ModuleSpec("embedding", width, vocab, transposed=True)
        elif module is head:
            modules[name] = head_spec
        elif name in alone.routers:
            bias = getattr(module, "bias", None) is not None
            outputs, inputs = module.weight.shape
            modules[name] = ModuleSpec("linear", outputs, inputs, bias, router=True)
        elif is_experts(module):
            activations[name] = _expert_activation(name, module, alone)
            sizes = expert_sizes(module)
            for projection in GATE, UP, DOWN:
                shape = sizes.shape_of(projection)
                modules[f"{name}.{projection}"] = ModuleSpec("experts", *shape, experts=sizes.count)
        elif axis is None:
            continue
        elif linear := linear_spec(module):
            if all(shape and shape[:-1].numel() == alone.tokens for shape in alone.inputs[name]):
                modules[name] = linear
        elif norm := norm_spec(module):
            width, bias = len(module.weight), getattr(module, "bias", None) is not None
            modules[name] = ModuleSpec("norm", width, width, bias)
            norms[name], token_axes[name] = norm, axis

    towers = _towers(model, "", body, whole)
    counts = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if not name.startswith(tuple(f"{tower}." for tower in towers))
    }
    spec = ModelSpec(
        model_type=model.config.model_type,
        layers=layers,
        modules=modules,
        embedding=names[embedding],
        head=names[head],
        tied=tied,
        base_prefix=trunk.partition(".")[0],
        fixed=frozenset(name for name in counts if name.rpartition(".")[0] not in modules),
        towers=frozenset(towers),
    )
    return Trace(
        spec=spec,
        body=body,
        trunk=trunk,
        trunk_output=whole.output_types[trunk],
        attentions=_attentions(alone, max_positions),
        norms=norms,
        token_axes=token_axes,
        num_parameters=sum(counts.values()),
        activations=activations,
        top_k=max(alone.top_k.values(), default=0),
        delta_nets=alone.delta_nets,
    )


def _refuse_unusual_experts(model: Any) -> None:
    modules = dict(model.get_decoder().named_modules())
    experts = [module for module in modules.values() if is_experts(module)]
    if not experts and (name := next((name for name in modules if "expert" in name), None)):
        raise _UnsupportedError(
            f"it is a mixture of experts ({name}) that does not use transformers' interface for "
            "experts, which needs transformers 5"
        )
    for module in experts:
        if layout := unusual_layout(module):
            raise _UnsupportedError(f"it is a mixture of experts with {layout}")


def _expert_activation(name: str, module: nn.Module, run: DryRun) -> Activation:
    if name not in run.top_k:
        raise _UnsupportedError(f"it is a mixture of experts that is not routed by token ({name})")
    if not (activation := expert_activation(module)):
        raise _UnsupportedError("it is a mixture of experts whose activation is not SiLU or GELU")
    return activation


def _refuse_state(model: Any) -> None:
    modules = dict(model.get_decoder().named_modules())
    for name, module in modules.items():
        if isinstance(module, nn.Conv1d) and not is_delta_net(modules[name.rpartition(".")[0]]):
            raise _UnsupportedError(
                f"it has recurrent or convolutional layers ({name}) other than Qwen3.5's, whose "
                "state cannot be paged"
            )


def _token_axis(name: str, one: DryRun, other: DryRun) -> int | None:
    """Find the axis of a module's input that grows with the tokens, if there is just one."""
    if name not in other.inputs or len(one.inputs[name]) != len(other.inputs[name]):
        return None
    axes = set()
    for first, second in zip(one.inputs[name], other.inputs[name], strict=True):
        if first is None or second is None or len(first) != len(second):
            return None
        for axis, sizes in enumerate(zip(first, second, strict=True)):
            if sizes == (one.tokens, other.tokens) and axis < len(first) - 1:
                axes.add(axis)
            elif sizes[0] != sizes[1]:
                return None
    return axes.pop() if len(axes) == 1 else None


def _towers(module: nn.Module, prefix: str, body: str, run: DryRun) -> list[str]:
    """List the modules outside the body that have parameters and that text does not reach."""
    towers = []
    for child_name, child in module.named_children():
        name = prefix + child_name
        if name == body:
            continue
        if any(f"{called}.".startswith(f"{name}.") for called in run.output_types):
            towers += _towers(child, f"{name}.", body, run)
        elif list(child.parameters()):
            towers.append(name)
    return towers


def _attentions(run: DryRun, max_positions: int) -> list[Attention]:
    attentions = []
    kv_layers: dict[tuple[int, int], int] = {}
    windows: dict[MaskRule, int | None] = {}
    for call in run.attentions:
        if isinstance(call.mask, MaskRule):
            if call.mask not in windows:
                windows[call.mask] = _window(call.mask, max_positions)
            window = windows[call.mask]
        else:
            window = call.options.get("sliding_window")
        # A layer that is given the very tensors of an earlier one shares that layer's KV.
        kv_layer = kv_layers.setdefault((id(call.key), id(call.value)), len(kv_layers))
        attentions.append(Attention(_attention_spec(call, run.tokens, window), kv_layer))
    return attentions


def _attention_spec(call: AttentionCall, tokens: int, window: int | None) -> AttentionSpec:
    _, heads, queries, head_dim = call.query.shape
    _, kv_heads, keys, _ = call.key.shape
    if queries != tokens or keys != tokens or heads % kv_heads or call.value.shape[3] > head_dim:
        raise _UnsupportedError("its attention is not self-attention over its own tokens")
    if head_dim > MAX_HEAD_DIM:
        raise _UnsupportedError(f"its heads are {head_dim} wide, and the limit is {MAX_HEAD_DIM}")
    scale = call.options.get("scaling")
    scale = head_dim**-0.5 if scale is None else float(scale)
    softcap = call.options.get("softcap")
    return AttentionSpec(heads, kv_heads, head_dim, scale, window, softcap and float(softcap))


def _window(mask: MaskRule, max_positions: int) -> int | None:
    """Read the sliding window from the mask's rule, which is what transformers itself obeys."""
    keys, zero = torch.arange(max_positions), torch.tensor(0)
    last = max_positions - 1

    def visible(query: int) -> torch.Tensor:
        return mask.allows(zero, zero, torch.tensor(query), keys).expand(max_positions)

    window = int(visible(last).sum())
    for query in (0, last - 1, last):
        if not torch.equal(visible(query), (keys <= query) & (keys > query - window)):
            raise _UnsupportedError("its attention mask is neither causal nor a sliding window")
    return window if window < max_positions else None
