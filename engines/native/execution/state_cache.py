"""The memory of recurrent state. `scheduling/state_manager.py` decides who uses which slot.

A state advances by whole blocks of tokens. The tokens of an unfinished block are *pending*: they
are kept beside the state, as the delta rule takes them. So most decode steps only read the state.
"""

import math

import torch
from torch import Tensor

from engines.native.weights.delta_net import DeltaNetSpec

TRIAL_SLOTS = 5
"""The checks at start-up use this many slots, however few the budget allows."""
BLOCK_TOKENS = 16
"""This is a block on a GPU. It divides the size of a page, so a snapshot has no pending tokens."""


def block_tokens_on(device: torch.device) -> int:
    """PyTorch's ops take one token at a time, and gain nothing from blocks."""
    return BLOCK_TOKENS if device.type == "cuda" else 1


def slot_bytes(layers: list[DeltaNetSpec], dtype: torch.dtype, block_tokens: int) -> int:
    """Return the size of one sequence's state in all layers."""
    return sum(
        (math.prod(layer.history_shape) + block_tokens * layer.mixed_width) * dtype.itemsize
        + math.prod(layer.state_shape) * torch.float32.itemsize
        for layer in layers
    )


class StateCache:
    """A slot has the same number in every layer. It is the first axis of each tensor."""

    def __init__(
        self, layers: list[DeltaNetSpec], like: Tensor, slots: int, block_tokens: int
    ) -> None:
        slots, self.block_tokens = max(slots, TRIAL_SLOTS), block_tokens
        self.histories = [like.new_empty(slots, *layer.history_shape) for layer in layers]
        self.pending = [like.new_empty(slots, block_tokens, layer.mixed_width) for layer in layers]
        self.states = [
            like.new_empty(slots, *layer.state_shape, dtype=torch.float32) for layer in layers
        ]

    def of_layer(self, state_layer: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.histories[state_layer], self.pending[state_layer], self.states[state_layer]
