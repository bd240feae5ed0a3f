"""Takes experts from a checkpoint to their device, without a stacked copy in host memory.

Most checkpoints hold each projection of each expert as a module of its own. transformers would
stack those as it loads them, and cannot stack quantised ones. So it is given placeholders instead.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adapters.spec import DOWN, GATE, GATE_UP, PROJECTION_NAMES, UP, ModelSpec, layer_of
from engines.native.models.config import ModelConfig
from engines.native.models.errors import UnsupportedModelError
from engines.native.quantization.scheme import Format, Scheme
from engines.native.quantization.stored import FLOATS, StoredModule
from engines.native.weights.dense import DenseWeight
from engines.native.weights.experts import Experts
from engines.native.weights.merged import SplitWeight, merge
from engines.native.weights.weight import Weight
from engines.protocol import StartupError

_OF_ONE_EXPERT = re.compile(
    rf"(?!mtp\.)(?P<module>.*\.experts\.(?P<expert>\d+)\.(?P<name>{'|'.join(PROJECTION_NAMES)}))"
    r"\.(?P<part>.+)"
)
"""This leaves out the experts of a draft head, whose layers are numbered from 0 too."""
_ATTRIBUTE = "loraplex_stored"
_UNQUANTIZED = "Serve the unquantised model, with --quantization fp8 if need be."


@dataclass(frozen=True)
class StoredStack:
    """The matrices that make up one of a layer's two `Weight`s, in order and still in the file."""

    parts: list[StoredModule]
    format: Format | None
    """It is None if they are plain matrices, and are to stay so."""

    def nbytes(self, dtype: torch.dtype) -> int | None:
        """Return the size on the device, if it is quantised."""
        if self.format is None:
            return None
        return sum(self.format.nbytes(part, dtype) for part in self.parts)

    def read(self, device: torch.device, dtype: torch.dtype, expand: bool) -> Weight:
        if self.format and not expand:
            weight = merge([self.format.read(part, device, dtype) for part in self.parts])
            if isinstance(weight, SplitWeight):
                raise StartupError(
                    f"The experts of {self.parts[0].name} are not whole blocks of their FP8 "
                    f"scales. {_UNQUANTIZED}"
                )
            return weight
        outputs, inputs = self.parts[0].tensors["weight"].shape
        stack = torch.empty(len(self.parts), outputs, inputs, dtype=dtype, device=device)
        for matrix, part in zip(stack, self.parts, strict=True):
            if self.format:
                matrix.copy_(self.format.read(part, device, dtype).dequantize())
            else:
                matrix.copy_(part.tensors["weight"])
        return DenseWeight(stack.flatten(0, 1))


@dataclass
class StoredExperts:
    stacks: dict[str, StoredStack]
    """They are keyed by the names of transformers' two parameters."""
    expand: bool

    def read(self, device: torch.device, dtype: torch.dtype) -> dict[str, Weight]:
        """Read the weights, and let go of the file."""
        stacks, self.stacks = self.stacks, {}
        return {name: stack.read(device, dtype, self.expand) for name, stack in stacks.items()}


def stored_experts(module: Any) -> StoredExperts:
    stored: StoredExperts = getattr(module, _ATTRIBUTE)
    return stored


def read_experts(
    loaded: Any, model: ModelConfig, name: str, device: torch.device, dtype: torch.dtype
) -> Experts:
    weights = stored_experts(loaded.get_submodule(name)).read(device, dtype)
    sizes, activation = model.spec.experts[name], model.trace.activations[name]
    return Experts(name, sizes, activation, weights[GATE_UP], weights[DOWN])


class ExpertPlaceholders:
    def __init__(
        self, tensors: dict[str, Tensor], spec: ModelSpec, scheme: Scheme | None, dtype: torch.dtype
    ) -> None:
        """Replace the tensors of single experts in `tensors` by placeholders of `dtype`."""
        self._spec, self._scheme = spec, scheme
        self._stacks: dict[str, dict[str, StoredStack]] = {}
        for module, found in _take_single_experts(tensors, spec).items():
            sizes = spec.experts[module]
            self._stacks[module] = {
                GATE_UP: self._stack(module, found, (GATE, UP)),
                DOWN: self._stack(module, found, (DOWN,)),
            }
            if found:
                raise _mismatch(f"{next(iter(found.values())).name} should be absent")
            for parameter in GATE_UP, DOWN:
                # Nothing writes to it, so the system lends it no memory.
                shape = sizes.count, *sizes.shape_of(parameter)
                tensors[f"{module}.{parameter}"] = torch.empty(shape, dtype=dtype)

    def replace(self, loaded: Any, *, expand: bool) -> None:
        """Give each module of experts its `StoredExperts`, and empty its parameters."""
        for name in self._spec.experts:
            module = loaded.get_submodule(name)
            stacks = self._stacks.get(name, {})
            for parameter in GATE_UP, DOWN:
                weight = module.get_parameter(parameter)
                if parameter not in stacks:
                    parts = [StoredModule(name, {"weight": matrix}) for matrix in weight.data]
                    stacks[parameter] = StoredStack(parts, self._format_of(parts[0]))
                weight.data = weight.new_empty(0)
            setattr(module, _ATTRIBUTE, StoredExperts(stacks, expand))

    def _stack(
        self, module: str, found: dict[tuple[int, str], StoredModule], projections: tuple[str, ...]
    ) -> StoredStack:
        """Take the parts out of `found`."""
        sizes, parts = self._spec.experts[module], []
        for expert in range(sizes.count):
            for projection in projections:
                if (part := found.pop((expert, projection), None)) is None:
                    raise _mismatch(f"{module}.{expert}.{projection} is missing")
                parts.append(part)
        format, shape = self._format_of(parts[0]), sizes.shape_of(projections[0])
        for part in parts:
            if self._format_of(part) != format:
                reason = f"its experts differ in format ({part.name})"
                raise UnsupportedModelError(self._spec.model_type, reason, _UNQUANTIZED)
            if (stored := tuple(part.tensors["weight"].shape)) != shape:
                raise _mismatch(f"{part.name}.weight is {stored}, but should be {shape}")
        return StoredStack(parts, format)

    def _format_of(self, part: StoredModule) -> Format | None:
        scheme = self._scheme
        is_plain = part.tensors.keys() == {"weight"} and part.tensors["weight"].dtype in FLOATS
        if is_plain and not (scheme and scheme.at_load):
            return None
        for format in scheme.formats if scheme else ():
            if format.bits == 8 and (is_plain or format.holds(part)):
                return format
        reason = f"its experts are neither plain nor FP8 ({scheme.name if scheme else part.name})"
        raise UnsupportedModelError(self._spec.model_type, reason, _UNQUANTIZED)


def _take_single_experts(
    tensors: dict[str, Tensor], spec: ModelSpec
) -> dict[str, dict[tuple[int, str], StoredModule]]:
    """Return the stored projections of each module of experts, by expert and projection."""
    by_layer = {layer_of(module): module for module in spec.experts}
    stored: defaultdict[str, dict[tuple[int, str], StoredModule]] = defaultdict(dict)
    for name in list(tensors):
        found = _OF_ONE_EXPERT.fullmatch(name)
        if not found or not (module := by_layer.get(layer_of(name))):
            continue
        key = int(found["expert"]), PROJECTION_NAMES[found["name"]]
        parts = stored[module][key].tensors if key in stored[module] else {}
        parts = {**parts, found["part"]: tensors.pop(name)}
        stored[module][key] = StoredModule(found["module"], parts)
    return stored


def quantized_expert_bytes(loaded: Any, spec: ModelSpec, dtype: torch.dtype) -> dict[str, int]:
    """Return the size of each quantised projection of experts that are yet to be read."""
    sizes = {}
    for name in spec.experts:
        stacks = stored_experts(loaded.get_submodule(name)).stacks
        if gate_up := stacks[GATE_UP].nbytes(dtype):
            sizes[f"{name}.{GATE}"] = sizes[f"{name}.{UP}"] = math.ceil(gate_up / 2)
        if down := stacks[DOWN].nbytes(dtype):
            sizes[f"{name}.{DOWN}"] = down
    return sizes


def _mismatch(fault: str) -> StartupError:
    return StartupError(f"The weights do not match config.json: {fault}.")
