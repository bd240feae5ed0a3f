"""Gets quantised modules through transformers' loader, which expects one weight of floats for each.

Only transformers knows how it renames a checkpoint's tensors. So each quantised module gives it a
placeholder, and is then found again by the place in the model at which that has arrived.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from adapters.spec import ModelSpec
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.quantization.scheme import Format
from engines.native.quantization.stored import StoredModule
from engines.protocol import StartupError


class Placeholders:
    def __init__(
        self,
        tensors: dict[str, Tensor],
        formats: tuple[Format, ...],
        spec: ModelSpec,
        dtype: torch.dtype,
    ) -> None:
        """Replace each quantised module's tensors in `tensors` by a placeholder of `dtype`."""
        self._spec = spec
        modules = _take_quantized(tensors, formats)
        # GPT-2's Conv1D holds [inputs, outputs], but is quantised like any other linear module.
        transposed = {
            name.rpartition(".")[2]
            for name, module in spec.modules.items()
            if module.kind == "linear" and module.transposed
        }
        shapes = [format.shape(stored) for stored, format in modules]
        # The placeholders overlap in one buffer, and each starts at an address of its own. Only
        # their first values are written, so the system lends the rest no memory.
        self._buffer = torch.empty(
            len(shapes) + max(map(math.prod, shapes), default=0), dtype=dtype
        )
        self._buffer[: len(shapes)] = math.nan
        self._by_address: dict[int, tuple[StoredModule, Format, torch.Size]] = {}
        for start, ((stored, format), shape) in enumerate(zip(modules, shapes, strict=True)):
            if stored.name.rpartition(".")[2] in transposed:
                shape = shape[::-1]
            placeholder = self._buffer[start : start + math.prod(shape)].view(shape)
            tensors[f"{stored.name}.weight"] = placeholder
            self._by_address[placeholder.data_ptr()] = stored, format, placeholder.shape
        self._zero_biases = {
            stored.name
            for stored, _ in modules
            if (bias := tensors.get(f"{stored.name}.bias")) is not None and not bias.any()
        }

    def spare_biases(self, loaded: Any) -> set[str]:
        """Name the biases of zeros that AutoGPTQ writes even for modules that have no bias."""
        return {
            f"{name.removesuffix('.weight')}.bias"
            for name, weight in loaded.named_parameters()
            if (found := self._by_address.get(weight.data_ptr()))
            and found[0].name in self._zero_biases
        }

    def replace(self, loaded: Any, *, expand: bool) -> None:
        """Put the quantised modules where their placeholders are, but for those in the towers."""
        if not self._by_address:
            return
        for name, weight in list(loaded.named_parameters()):
            if weight.is_meta or weight.numel() == 0:
                continue
            if (found := self._by_address.get(weight.data_ptr())) is None:
                if weight[(0,) * weight.dim()].isnan():
                    raise _rearranged(name)
                continue
            stored, format, shape = found
            if weight.shape != shape or not weight.is_contiguous():
                raise _rearranged(name)
            module = name.removesuffix(".weight")
            spec = self._spec.modules.get(module)
            if spec and spec.kind == "linear" and module != self._spec.head and not spec.router:
                quantized = QuantizedLinear(loaded.get_submodule(module), stored, format, expand)
                loaded.set_submodule(module, quantized)
            else:  # No kernel reads this quantised. It is the embedding, the head or a router.
                weight.data = format.read(stored, weight.device, weight.dtype).dequantize()


def _take_quantized(
    tensors: dict[str, Tensor], formats: tuple[Format, ...]
) -> list[tuple[StoredModule, Format]]:
    """Remove the quantised modules from `tensors`. What no format knows stays, to be refused."""
    modules = []
    for format in formats:
        candidates: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            for part in format.parts:
                if name.endswith(f".{part}"):
                    candidates[name.removesuffix(f".{part}")][part] = tensor
        for module, parts in candidates.items():
            if format.holds(stored := StoredModule(module, parts)):
                modules.append((stored, format))
                for part in parts:
                    del tensors[f"{module}.{part}"]
    return modules


def _rearranged(name: str) -> StartupError:
    return StartupError(
        f"The quantised weights cannot be read: transformers converts {name} as it loads this "
        "family, or it is not finite. Serve the unquantised model, with --quantization if need be."
    )
