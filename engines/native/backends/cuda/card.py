"""What the tuning of the kernels needs to know about a GPU."""

from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Card:
    hopper: bool
    """True from compute capability 9.0 on."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one program can have."""
    runs_ptx: bool = True
    """This is false for Triton's interpreter, which has no inline assembly."""

    @classmethod
    def current(cls) -> Self:
        card: Any = torch.cuda.get_device_properties()
        return cls(card.major >= 9, card.multi_processor_count, card.shared_memory_per_block_optin)
