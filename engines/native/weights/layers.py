"""The pieces of a model that the ops take: weights, and the constants that go with them.

Pieces of one `kind` run the same kernel code, so the start-up check covers one of each kind.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from adapters.spec import ModelSpec
from engines.native.weights.experts import Experts
from engines.native.weights.weight import Weight


@dataclass(frozen=True, eq=False)
class Linear:
    """One or more modules that share an input, merged along their outputs."""

    weight: Weight
    bias: Tensor | None
    modules: tuple[str, ...]
    widths: tuple[int, ...]

    @property
    def inputs(self) -> int:
        return self.weight.inputs

    @property
    def kind(self) -> Hashable:
        return self.inputs, self.widths, self.bias is None, self.weight.kind


@dataclass(frozen=True)
class NormSpec:
    """A norm computes `x / rms(x) * (weight + offset) + bias` over the last axis."""

    eps: float
    offset: float = 0.0
    """Gemma stores its weights less 1, so its offset is 1."""
    centered: bool = False
    """True for LayerNorm, which first subtracts the mean from `x`."""

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.offset and not self.centered and bias is None and x.dtype == weight.dtype:
            return torch.rms_norm(x, x.shape[-1:], weight, self.eps)
        # The rest is done in float32, since adding the offset in 16 bits would round the weight.
        normalize = torch.layer_norm if self.centered else torch.rms_norm
        y = normalize(x.float(), x.shape[-1:], weight.float() + self.offset, eps=self.eps)
        if bias is not None:
            y += bias
        return y.to(x.dtype)


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor | None
    module: str
    spec: NormSpec

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module,)

    @property
    def kind(self) -> Hashable:
        return len(self.weight), self.bias is None, self.spec


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """With a sliding window, a token sees this many positions, its own included."""
    softcap: float | None = None
    """With a soft cap, each score becomes `softcap * tanh(score / softcap)`."""

    @property
    def group(self) -> int:
        """The number of query heads that share one KV head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True, eq=False)
class Attention:
    spec: AttentionSpec
    kv_layer: int
    """The layer of the KV cache that it reads. Several attention layers can share one."""
    sinks: Tensor | None = None
    """A logit for each head, which takes a share of the softmax and has no value."""

    @property
    def modules(self) -> tuple[str, ...]:
        return ()

    @property
    def kind(self) -> Hashable:
        return self.spec, self.sinks is None


@dataclass(frozen=True, eq=False)
class QkvProjection:
    """All that the fused decoder does between a layer's input and its attention."""

    linear: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    rope: Tensor
    """It is float32 [positions, rotated]: the cosines, then the sines.

    Only the first `rotated` values of a head are rotated, which in most families is all of them.
    """
    attention: Attention

    @property
    def modules(self) -> tuple[str, ...]:
        norms = [norm.module for norm in (self.q_norm, self.k_norm) if norm]
        return *self.linear.modules, *norms

    @property
    def kind(self) -> Hashable:
        norm = self.q_norm and self.q_norm.kind
        return self.linear.kind, norm, self.rope.shape[1], self.attention.kind


class Weights:
    """A loaded model's parameters, by the names that adapters use for them."""

    def __init__(
        self,
        spec: ModelSpec,
        embedding: Tensor,
        layers: Iterable[Linear | Norm | Experts],
        embed_scale: float = 1.0,
    ) -> None:
        self.spec = spec
        self.embedding = embedding
        # Embeddings are multiplied by this, which transformers first rounds to their dtype.
        self.embed_scale = float(torch.tensor(embed_scale, dtype=embedding.dtype))
        self._layers = {module: layer for layer in layers for module in layer.modules}
        head = self._layers[spec.head]
        assert isinstance(head, Linear)
        self.head = head

    @property
    def linears(self) -> list[Linear]:
        """The linear layers of the decoder, which are all but the head."""
        layers = dict.fromkeys(self._layers.values())
        return [layer for layer in layers if isinstance(layer, Linear) and layer is not self.head]

    def weight(self, module: str) -> Tensor:
        """Return one module's weight. A linear module's is a plain [outputs, inputs] matrix.

        Of experts, it is the first one's.
        """
        if module == self.spec.embedding:
            return self.embedding
        layer = self._layers[module]
        if isinstance(layer, Norm):
            return layer.weight
        if isinstance(layer, Experts):
            return layer.matrix(module.rpartition(".")[2], 0)
        return layer.weight.dequantize(_rows_of(module, layer))

    def bias(self, module: str) -> Tensor | None:
        layer = self._layers.get(module)
        if layer is None or isinstance(layer, Experts) or layer.bias is None:
            return None
        return layer.bias if isinstance(layer, Norm) else layer.bias[_rows_of(module, layer)]


def _rows_of(module: str, linear: Linear) -> slice:
    part = linear.modules.index(module)
    return slice(sum(linear.widths[:part]), sum(linear.widths[: part + 1]))
