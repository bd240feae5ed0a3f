"""The modules of a base model, by the names and sizes that transformers gives them.

The loader, the adapter readers, packing, the memory budgets and `inspect` all work from this one
description, so none of them has a table of module names. Importing this loads no torch.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

_LAYER = re.compile(r"\.(\d{1,9})\.")

GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
"""These are an expert's projections. Each is a module, such as `mlp.experts.up_proj`."""
GATE_UP = "gate_up_proj"
"""transformers keeps all the gate and up projections in one parameter of this name."""
PROJECTION_NAMES = {GATE: GATE, UP: UP, DOWN: DOWN, "w1": GATE, "w3": UP, "w2": DOWN}
"""Files name the projections in either of two ways."""


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    hidden: int
    width: int
    """The gate and the up projection each have this many outputs."""

    def shape_of(self, projection: str) -> tuple[int, int]:
        """Return the outputs and the inputs of one expert's projection."""
        if projection == DOWN:
            return self.hidden, self.width
        return self.width * (2 if projection == GATE_UP else 1), self.hidden


@dataclass(frozen=True)
class ModuleSpec:
    """A module that an adapter can change."""

    kind: Literal["linear", "embedding", "norm", "experts"]
    outputs: int
    inputs: int
    """An embedding has an input for each token. A norm has as many inputs as outputs."""
    bias: bool = False
    transposed: bool = False
    """True if the weight is stored as [inputs, outputs], as in embeddings and GPT-2's Conv1D."""
    experts: int = 0
    """A module of the kind `experts` stands for one projection of each of this many."""
    router: bool = False
    """True for the linear map that chooses experts. PEFT adapts it as a parameter."""

    @property
    def weight_shape(self) -> tuple[int, ...]:
        if self.kind == "norm":
            return (self.outputs,)
        if self.kind == "experts":
            return self.experts, self.outputs, self.inputs
        return (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)


@dataclass(frozen=True, eq=False)
class ModelSpec:
    model_type: str
    layers: int
    modules: Mapping[str, ModuleSpec]
    """They are listed by full name in the model's own order, the embedding and head included."""
    embedding: str
    head: str
    tied: bool
    """True if the embedding and the head share their weight."""
    base_prefix: str = "model"
    """The attribute under which the model keeps all but its head, such as GPT-2's `transformer`."""
    fixed: frozenset[str] = frozenset()
    """The full names of the text model's other parameters. No adapter may change these."""
    towers: frozenset[str] = frozenset()
    """The modules that text never passes through, such as `model.vision_tower`."""
    used_rows: int | None = None
    """The tokenizer needs this many rows of the embedding, if known. Any others are spare rows."""

    @property
    def vocab(self) -> int:
        return self.modules[self.head].outputs

    @cached_property
    def experts(self) -> Mapping[str, ExpertSizes]:
        """The sizes of each layer's experts, by the name of the module that holds them all."""
        return {
            name.removesuffix(f".{GATE}"): ExpertSizes(one.experts, one.inputs, one.outputs)
            for name, one in self.modules.items()
            if one.kind == "experts" and name.endswith(GATE)
        }

    @cached_property
    def parameters(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each parameter of `modules`, by its full name."""
        shapes = {}
        for name, module in self.modules.items():
            shapes[f"{name}.weight"] = module.weight_shape
            if module.bias:
                shapes[f"{name}.bias"] = (module.outputs,)
        return shapes


def layer_of(name: str) -> int | None:
    """Return the layer of a module or parameter, which is the first number in its name."""
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def name_in_layer(name: str) -> str:
    """Return what follows the layer's number, or the whole name if it lies outside the layers."""
    return _LAYER.split(name, maxsplit=1)[-1]
