"""The tensors that a checkpoint holds for one linear module, and the checks on them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from engines.protocol import StartupError

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class StoredModule:
    name: str
    """The module's name in the checkpoint, which transformers may change."""
    tensors: Mapping[str, Tensor]
    """They are keyed by what follows the module's name."""

    def with_matrix_on(self, device: torch.device) -> "StoredModule":
        """Move the largest tensor. The formats check some of the others on the CPU."""
        part = max(self.tensors, key=lambda part: self.tensors[part].nbytes)
        return StoredModule(self.name, {**self.tensors, part: self.tensors[part].to(device)})

    def get(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """Return a tensor that must be there, with one of `dtypes` and of any `shapes` given."""
        tensor = self.tensors.get(part)
        if tensor is None:
            raise self.fault(part, "is missing")
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise self.fault(part, f"is {tensor.dtype}, but should be {expected}")
        if shapes and tensor.shape not in shapes:
            expected = " or ".join(map(str, dict.fromkeys(shapes)))
            raise self.fault(part, f"is {tuple(tensor.shape)}, but should be {expected}")
        return tensor

    def matrix_shape(self, part: str, dtype: torch.dtype) -> tuple[int, int]:
        shape = self.get(part, [dtype]).shape
        if len(shape) != 2 or 0 in shape:
            raise self.fault(part, f"is {tuple(shape)}, but should be a matrix")
        return shape[0], shape[1]

    def finite(self, part: str, scales: Tensor) -> Tensor:
        """Return `scales`, which were made from the tensor `part`, if all of them are finite."""
        if not scales.isfinite().all():
            raise self.fault(part, f"is not finite in {scales.dtype}")
        return scales

    def fault(self, part: str, problem: str) -> StartupError:
        return StartupError(
            f"The quantised weights cannot be read: {self.name}.{part} {problem}. "
            "Download the checkpoint again, or quantise the model again."
        )


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a contiguous copy, so that nothing stays mapped to the file even on a CPU."""
    return tensor.to(device, copy=True).contiguous()
