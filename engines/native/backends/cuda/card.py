"""What the tuning of the kernels needs to know about a GPU."""

import ctypes
from dataclasses import dataclass
from typing import Any, Self

import torch

_PREFER_SHARED = 1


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


def prefer_shared_memory() -> None:
    """Give all kernels one split between shared memory and the L1 cache.

    Kernels with different splits cannot share a multiprocessor, so LoRA's `shrink` would wait for
    the end of the GEMM that it should run beside. This is only a hint, and may be declined.
    """
    torch.cuda.synchronize()  # This makes the context current in this thread.
    ctypes.CDLL("libcuda.so.1").cuCtxSetCacheConfig(_PREFER_SHARED)
