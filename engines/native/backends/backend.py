"""The parts of a step that differ between devices, as the runner calls them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from engines.native.backends.reference.linear import ReferenceLinear
from engines.native.execution.batch import Inputs, Span
from engines.native.sampling.sampler import Sampler

TURNED_OFF = "--no-deterministic is given"


@dataclass(frozen=True)
class Backend:
    forward: Callable[[Inputs, list[Span]], Tensor]
    """It runs the decoder. The hidden states that it returns are valid until the next call."""
    sample: Sampler
    linear_ops: ReferenceLinear
    """It applies the embedding and the head, which are outside the decoder."""
    cuda_graphs: bool | None = None
    not_deterministic_because: str | None = None
    """This is None if a row gets the same bits in every batch."""
