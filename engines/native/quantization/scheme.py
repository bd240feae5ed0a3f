"""What a checkpoint's config says about its quantisation, and what each format must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from engines.native.quantization.stored import StoredModule
from engines.native.weights.weight import Weight
from engines.protocol import StartupError


class Format(ABC):
    """One way to store a linear module."""

    bits: ClassVar[int]
    parts: ClassVar[tuple[str, ...]]
    """The names of all the tensors that a module may have, but for its bias."""

    @abstractmethod
    def holds(self, stored: StoredModule) -> bool:
        """Say whether a module is in this format. Any module may have been left in 16 bits."""

    @abstractmethod
    def shape(self, stored: StoredModule) -> tuple[int, int]:
        """Return the module's outputs and inputs."""

    @abstractmethod
    def nbytes(self, stored: StoredModule, dtype: torch.dtype) -> int:
        """Return the size of what `read` returns, without reading the matrix."""

    @abstractmethod
    def read(self, stored: StoredModule, device: torch.device, dtype: torch.dtype) -> Weight:
        """Repack the tensors on the device, moving there those that are still in the file."""


@dataclass(frozen=True)
class Scheme:
    name: str
    """This is for people, as in `AWQ, 4 bits in groups of 128`."""
    formats: tuple[Format, ...]
    """There are none if the checkpoint has only scales for a KV cache."""
    flag: str | None = None
    """The value of --quantization that means the same family."""
    at_load: bool = False
    """True if the checkpoint is not quantised, and --quantization asks for it."""
    other_kv_cache: str | None = None
    """If the checkpoint's KV scales are not for FP8 by tensor, this says what they are for."""


class UnsupportedSchemeError(StartupError):
    def __init__(self, scheme: str) -> None:
        super().__init__(
            f"The native engine cannot serve this model: it is quantised as {scheme}. Serve an "
            "FP8, AWQ, GPTQ, W4A16 or NF4 checkpoint or the unquantised model, or try "
            "--engine trtllm."
        )
