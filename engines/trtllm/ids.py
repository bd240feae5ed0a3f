"""This module gives each adapter its id in the executor, and counts the memory that ids leak.

The executor keeps a copy of every adapter that it has loaded, outside its caches, until it exits.
Clients can invent mixes without end, so mixes have an allowance of their own.
"""

from dataclasses import dataclass

import psutil

from adapters.errors import AdapterError
from engines.trtllm.capacity import Capacity
from engines.trtllm.normalise import Normalised

MIX_SHARE = 0.25
"""By default, the allowance of mixes is this share of that of named adapters, and adds to it."""


@dataclass
class _Allowance:
    kind: str
    option: str
    host_bytes: int
    gpu_bytes: int | None
    """This is None if the release leaks no GPU memory, or an option has set the limit."""
    count: int = 0
    host_used: int = 0
    gpu_used: int = 0

    def exceeded_by(self, copy: Normalised) -> str | None:
        if self.host_used + copy.padded_bytes > self.host_bytes:
            return f"{self.host_bytes:,} bytes of host memory"
        if self.gpu_bytes is not None and self.gpu_used + copy.nbytes > self.gpu_bytes:
            return f"{self.gpu_bytes:,} bytes of GPU memory"
        return None


class Ids:
    """Make this once the executor has started, since that takes much of the host's memory."""

    def __init__(self, capacity: Capacity, first: int) -> None:
        self._engine = capacity.engine
        self._first = first
        # Ids are never forgotten, because a reused id would serve old weights.
        self._ids: dict[str, int] = {}
        # The free memory is divided between the GPUs, in case each worker keeps its own copies.
        host = capacity.leak_bytes or psutil.virtual_memory().available // 2 // capacity.gpus
        gpu = None if capacity.leak_bytes else capacity.gpu_leak_bytes
        self._named = _Allowance("named adapters", "loraplex.adapter_leak_bytes", host, gpu)
        self._mixes = _Allowance(
            "mixes",
            "loraplex.mix_leak_bytes",
            capacity.mix_leak_bytes or int(host * MIX_SHARE),
            None if capacity.mix_leak_bytes or gpu is None else int(gpu * MIX_SHARE),
        )

    def check(self, copy: Normalised) -> None:
        """Raise `AdapterError` if the copy has no id, and cannot be given one."""
        allowance = self._allowance(copy)
        if copy.key not in self._ids and (limit := allowance.exceeded_by(copy)):
            raise AdapterError(
                f"{self._engine} never frees an adapter that it has loaded. After "
                f"{allowance.count} {allowance.kind}, this one does not fit the {limit} allowed "
                f"for them. Restart the server, raise --engine-option {allowance.option}, or use "
                "--engine native."
            )

    def issue(self, copy: Normalised) -> int:
        """Return the copy's id. Equal weights always get the same one."""
        if copy.key not in self._ids:
            self.check(copy)
            allowance = self._allowance(copy)
            allowance.count += 1
            allowance.host_used += copy.padded_bytes
            allowance.gpu_used += copy.nbytes
            self._ids[copy.key] = self._first + len(self._ids)
        return self._ids[copy.key]

    def _allowance(self, copy: Normalised) -> _Allowance:
        return self._mixes if copy.is_mix else self._named
