"""The transformers decoder: a family's own model code, running on our ops.

The model sees a batch as one sequence of packed rows, [1, tokens], with explicit positions. Its
attention, linear layers, experts, norms and embedding are replaced, so that each row meets only its
own sequence's KV and its own adapter. There is no code here for any one family.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.native.backends.interface import BatchT, Ops
from engines.native.execution.batch import Inputs
from engines.native.models.attention_hook import redirect_attention
from engines.native.models.config import ModelConfig
from engines.native.models.decoder import Head
from engines.native.models.delta_net_hook import read_delta_net, redirect_recurrence
from engines.native.models.experts_hook import redirect_experts
from engines.native.models.hf_config import rope_parameters
from engines.native.models.loader import map_on
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.models.replacements import (
    AdaptedEmbedding,
    AdaptedHead,
    AdaptedLinear,
    AdaptedNorm,
    AdaptedProjection,
    ForwardContext,
    RopeTable,
)
from engines.native.models.router import redirect_projection
from engines.native.models.stored_experts import read_experts
from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.dense import DenseWeight, LayOut
from engines.native.weights.experts import Experts
from engines.native.weights.layers import Linear, Norm, Weights
from engines.native.weights.weight import Weight


def move_to_device(loaded: Any, model: ModelConfig, device: torch.device) -> list[Experts]:
    """Move the tensors one at a time. They are copied, so that none stays mapped to the file.

    Return the experts, whose weights the model does not hold.
    """

    def move(tensor: Tensor) -> None:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device, copy=True)

    map_on(device, move, [*loaded.parameters(), *loaded.buffers()])
    dtype = loaded.get_input_embeddings().weight.dtype
    quantized = [module for module in loaded.modules() if isinstance(module, QuantizedLinear)]
    map_on(device, lambda module: module.load(device, dtype), quantized)
    read = partial(read_experts, loaded, model, device=device, dtype=dtype)
    return map_on(device, read, model.spec.experts)


class TransformersDecoder:
    def __init__(
        self,
        loaded: Any,
        model: ModelConfig,
        lay_out: LayOut,
        max_length: int,
        experts: Sequence[Experts] = (),
    ) -> None:
        """Take over `loaded`, which is transformers' model on its device."""
        self._model = loaded
        self._trace = trace = model.trace
        self._context = context = ForwardContext()
        self._attention_calls = self._stored_layers = 0

        embedding = loaded.get_submodule(trace.spec.embedding)
        like = embedding.weight
        names = [name for name, one in trace.spec.modules.items() if one.kind in ("linear", "norm")]
        layers = map_on(like.device, lambda name: self._replace(name, like.dtype, lay_out), names)
        # PEFT finds a scaled embedding by this attribute too, and scales its deltas alike.
        embed_scale = float(getattr(embedding, "embed_scale", 1.0))
        self.weights = Weights(trace.spec, embedding.weight.data, [*layers, *experts], embed_scale)
        loaded.set_submodule(trace.spec.embedding, AdaptedEmbedding(embedding.weight, context))

        body = loaded.get_submodule(trace.body)
        if any(
            rope["rope_type"] in ("dynamic", "longrope") for rope in rope_parameters(model.text)
        ):
            for name, module in list(body.named_modules()):
                if hasattr(module, "rope_type"):
                    table = RopeTable(module, max_length, model.rope_boundary, context)
                    body.set_submodule(name, table)
        redirect_attention(loaded, self._attend)
        for one in experts:
            redirect_experts(loaded.get_submodule(one.module), partial(self._run_experts, one))
        for state_layer, name in enumerate(trace.delta_nets):
            module = loaded.get_submodule(name)
            delta_net = read_delta_net(module, state_layer, like.device, like.dtype)
            redirect_recurrence(module, partial(self._recur, delta_net))

        # The model is cut in two. `forward` runs the body alone. `logits` runs the whole model, in
        # which the trunk now just hands over the rows that the body has computed.
        self._body_forward = body.forward
        loaded.get_submodule(trace.trunk).forward = self._hand_over

    def forward(self, inputs: Inputs, ops: Ops[BatchT], batch: BatchT) -> Tensor:
        context = self._context
        context.inputs, context.ops, context.batch = inputs, ops, batch
        self._attention_calls = self._stored_layers = 0
        output = self._body_forward(
            input_ids=inputs.token_ids[None], position_ids=inputs.positions[None], use_cache=False
        )
        hidden: Tensor = output[0][0]
        return hidden

    def logits(self, hidden: Tensor, head: Head) -> Tensor:
        self._hidden, self._context.head = hidden, head
        logits: Tensor = self._model(use_cache=False, return_dict=True).logits[0]
        return logits.float().contiguous()

    def _hand_over(self, *_: Any, **__: Any) -> Any:
        return self._trace.trunk_output(last_hidden_state=self._hidden[None])

    def _replace(self, name: str, dtype: torch.dtype, lay_out: LayOut) -> Linear | Norm:
        """Put a module that calls our op in the place of a linear module or a norm."""
        trace, context = self._trace, self._context
        spec, module = trace.spec.modules[name], self._model.get_submodule(name)
        # transformers keeps a few modules in float32, but the ops need one dtype throughout.
        weight = module.weight.data.to(dtype)
        bias = module.bias.data.to(dtype) if spec.bias else None
        layer: Linear | Norm
        replacement: nn.Module
        if spec.router:
            layer = Linear(DenseWeight(weight), bias, (name,), (spec.outputs,))
            redirect_projection(module, AdaptedProjection(layer, context))
            return layer
        if spec.kind == "norm":
            layer = Norm(weight, bias, name, trace.norms[name])
            replacement = AdaptedNorm(layer, trace.token_axes[name], context)
        else:
            matrix: Weight
            if isinstance(module, QuantizedLinear):
                matrix = module.matrix
                del module.matrix
            else:
                matrix = DenseWeight(weight.T.contiguous() if spec.transposed else weight)
            if isinstance(matrix, DenseWeight):
                matrix = lay_out(matrix.matrix)
            layer = Linear(matrix, bias, (name,), (spec.outputs,))
            replacement = (AdaptedHead if name == trace.spec.head else AdaptedLinear)(
                layer, weight, context
            )
        self._model.set_submodule(name, replacement)
        del module.weight  # The old layout is freed now, whoever still holds the module.
        return layer

    def _run_experts(
        self, experts: Experts, x: Tensor, expert_ids: Tensor, routing: Tensor
    ) -> Tensor:
        return self._context.ops.moe(x, expert_ids, routing, experts, self._context.batch)

    def _recur(self, layer: DeltaNet, projected: Tensor) -> Tensor:
        return self._context.ops.gated_delta(projected, layer, self._context.batch)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, _: Any, **options: Any) -> Tensor:
        """Paged attention, in place of transformers' own."""
        ops, batch = self._context.ops, self._context.batch
        attention = self._trace.attentions[self._attention_calls]
        self._attention_calls += 1
        if (sinks := options.get("s_aux")) is not None:
            attention = replace(attention, sinks=sinks)
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        tokens, heads, head_dim = query.shape
        value_dim = value.shape[2]

        # KV layers are numbered as they first appear, so a lower number has been stored already.
        if attention.kv_layer == self._stored_layers:
            self._stored_layers += 1
            if value_dim < head_dim:
                value = F.pad(value, (0, head_dim - value_dim))
            ops.store_kv(key, value, attention, batch)
        out = ops.attend(query.reshape(tokens, -1), attention, batch)
        return out.view(1, tokens, heads, head_dim)[..., :value_dim].contiguous()
