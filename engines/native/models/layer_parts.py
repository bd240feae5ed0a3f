"""The parts that the fused decoders' layers are made of."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from engines.native.weights.delta_net import DeltaNet
from engines.native.weights.experts import TopKExperts
from engines.native.weights.layers import Linear, Norm, QkvProjection

AttentionT = TypeVar("AttentionT")
MlpT = TypeVar("MlpT")


@dataclass(frozen=True, eq=False)
class SelfAttention:
    qkv: QkvProjection
    out: Linear


@dataclass(frozen=True, eq=False)
class LinearAttention:
    projections: Linear
    delta_net: DeltaNet
    out: Linear


@dataclass(frozen=True, eq=False)
class Mlp:
    gate_up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class Moe:
    router: Linear
    experts: TopKExperts
    shared: tuple[Mlp, Linear] | None
    """An expert that every row goes through, and the module that gives its gate."""


@dataclass(frozen=True, eq=False)
class Layer(Generic[AttentionT, MlpT]):
    attention: AttentionT
    mlp: MlpT
    norms: dict[str, Norm]
    """They have the names that transformers gives them in a layer, such as `input_layernorm`."""


DenseLayer = Layer[SelfAttention, Mlp]
