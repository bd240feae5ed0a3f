"""The memory of recurrent state. `scheduling/state_manager.py` decides who uses which slot."""

import math

import torch
from torch import Tensor

from engines.native.weights.delta_net import DeltaNetSpec

TRIAL_SLOTS = 5
"""The checks at start-up use this many slots, however few the budget allows."""


def slot_bytes(layers: list[DeltaNetSpec], dtype: torch.dtype) -> int:
    """Return the size of one sequence's state in all layers."""
    return sum(
        math.prod(layer.history_shape) * dtype.itemsize
        + math.prod(layer.state_shape) * torch.float32.itemsize
        for layer in layers
    )


class StateCache:
    """A slot has the same number in every layer. It is the first axis of each tensor."""

    def __init__(self, layers: list[DeltaNetSpec], like: Tensor, slots: int) -> None:
        slots = max(slots, TRIAL_SLOTS)
        self.histories = [like.new_empty(slots, *layer.history_shape) for layer in layers]
        self.states = [
            like.new_empty(slots, *layer.state_shape, dtype=torch.float32) for layer in layers
        ]
