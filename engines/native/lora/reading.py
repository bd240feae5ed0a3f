"""Reads an adapter's folder for the engine, within the limit on its size."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from adapters.adapter import Adapter
from adapters.errors import AdapterError
from adapters.formats import read_adapter, same_version
from adapters.formats.headers import has_many_tensors, low_rank_values_over
from adapters.identity import AdapterRef
from adapters.spec import ModelSpec
from engines.native.lora.packing import table_size
from engines.native.lora.side_process import run_in_a_process


@dataclass(frozen=True)
class SizeLimit:
    """The most bytes that one packed adapter may take, and the flag that sets this."""

    nbytes: int
    flag: str

    @classmethod
    def of(cls, device_bytes: int, host_bytes: int) -> "SizeLimit":
        if device_bytes <= host_bytes:
            return cls(device_bytes, "--adapter-memory")
        return cls(host_bytes, "--adapter-host-memory")


def read_folder(ref: AdapterRef, spec: ModelSpec, dtype: torch.dtype, limit: SizeLimit) -> Adapter:
    """A file with tensors for each expert takes seconds of Python, so it gets a process."""
    folder = Path(ref.path)
    read = partial(_read, folder, spec, dtype, limit)
    with same_version(ref):
        return run_in_a_process(read) if spec.experts and has_many_tensors(folder) else read()


def _read(folder: Path, spec: ModelSpec, dtype: torch.dtype, limit: SizeLimit) -> Adapter:
    """First refuse an adapter whose table and low-rank updates alone are over the limit."""
    table = table_size(spec, dtype)
    if values := low_rank_values_over(limit.nbytes // dtype.itemsize - table, folder, spec):
        raise AdapterError(
            f"The adapter needs at least {(table + values) * dtype.itemsize:,} bytes, but "
            f"{limit.flag} is {limit.nbytes:,}. Raise {limit.flag}."
        )
    return read_adapter(folder, spec)
