"""Functions that give a row the same bits wherever it is in its batch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.native.weights.experts import Activation


def by_blocks(multiply: Callable[[Tensor], Tensor], x: Tensor, block: int | None) -> Tensor:
    """Multiply `block` rows at a time, or all at once if that is None."""
    if block is None:
        return multiply(x)
    padded = F.pad(x, (0, 0, 0, -len(x) % block)).contiguous()
    return torch.cat([multiply(rows) for rows in padded.split(block)])[: len(x)]


def sigmoid_gated(x: Tensor | float, logit: Tensor) -> Tensor:
    """Return `x * sigmoid(logit)` in float32.

    PyTorch's activations round differently in the tail of a vector, but its `exp` does not.
    """
    return x / logit.float().neg().exp_().add_(1)


def glu(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    logit = gate.float()
    if activation == "gelu":
        logit = math.sqrt(8 / math.pi) * (logit + 0.044715 * logit * logit * logit)
    return (sigmoid_gated(gate, logit) * up).to(gate.dtype)
