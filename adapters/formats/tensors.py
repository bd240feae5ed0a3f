"""This module reads weight files into tensors that own their memory, and checks their values."""

import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
import torch
from torch import Tensor

from adapters.errors import AdapterError
from adapters.sources.faults import raise_if_passing
from adapters.sources.files import PICKLE, unreadable

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_COPY_AGAIN = "Wait for the copy to end, or copy it again."
_MAX_HEADER_BYTES = 100_000_000
"""The safetensors library has the same limit."""
_Size = Annotated[int, msgspec.Meta(ge=0, le=sys.maxsize)]


class _Stored(msgspec.Struct):
    dtype: str
    shape: list[_Size]
    data_offsets: tuple[_Size, _Size]


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Return the tensors as stored. The caller passes those that it uses through `checked`."""
    with _opened(file) as stream:
        read = _read_pickle if file.name == PICKLE else _read_safetensors
        tensors = read(stream, file)
    if not tensors:
        raise AdapterError(
            f"{file.name} holds no tensors. Trainers write such a file when the state dict was "
            "filtered twice or not gathered; save the adapter again from a checkpoint."
        )
    return tensors


def read_shapes(file: Path) -> dict[str, Sequence[int]]:
    """Return the shape of each tensor, without reading its values."""
    with _opened(file) as stream:
        if file.name != PICKLE:
            return {key: entry.shape for key, entry in _read_header(stream, file).items()}
        # The tensors get memory that is never touched. The setting is for this thread only.
        with torch.serialization.skip_data():
            return {key: tensor.shape for key, tensor in _read_pickle(stream, file).items()}


def read_header_size(file: Path) -> int:
    """Return the bytes that a safetensors file says that its header has."""
    with _opened(file) as stream:
        return int.from_bytes(stream.read(8), "little")


def checked(tensor: Tensor, label: str) -> Tensor:
    """Return `tensor` in a dtype that engines take, or raise an error that starts with `label`."""
    if tensor.dtype not in _DTYPES.values():
        raise _wrong_dtype(label, str(tensor.dtype))
    if not tensor.numel():
        raise AdapterError(
            f"{label} is empty. DeepSpeed ZeRO-3 and FSDP write such tensors unless the weights "
            "are gathered before saving; gather them and save again."
        )
    if tensor.dtype == torch.float64:
        tensor = tensor.float()
    # A NaN or an infinity shows in the minimum or maximum, which need no temporary tensor.
    if not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
        raise AdapterError(
            f"{label} holds NaN or infinity, where finite numbers are expected. Training diverged "
            "or overflowed float16; use an earlier checkpoint."
        )
    return tensor.contiguous()


def _wrong_dtype(label: str, dtype: str) -> AdapterError:
    return AdapterError(
        f"{label} has dtype {dtype!r}, where float32, float16 or bfloat16 is expected. "
        "Save the adapter unquantised, and without the base model's weights."
    )


@contextmanager
def _opened(file: Path) -> Iterator[BinaryIO]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OSError as error:
        raise_if_passing(error)
        raise unreadable(file, error) from None


def _read_header(stream: BinaryIO, file: Path) -> dict[str, _Stored]:
    """Read a safetensors header, and check that its tensors fill the rest of the file."""
    size = file.stat().st_size
    header_size = int.from_bytes(stream.read(8), "little")
    try:
        if 8 + header_size > size:
            raise ValueError(f"its {size:,} bytes end inside the header")
        if header_size > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {_MAX_HEADER_BYTES:,} bytes")
        header = msgspec.json.decode(stream.read(header_size), type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Stored])
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise AdapterError(
            f"{file.name} is cut short or is not a safetensors file ({error}). {_COPY_AGAIN}"
        ) from None

    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise _wrong_dtype(f"{file.name}: tensor {key!r}", entry.dtype)
        start, end = end, end + math.prod(entry.shape) * _DTYPES[entry.dtype].itemsize
        if entry.data_offsets != (start, end):
            raise AdapterError(f"{file.name} is damaged at tensor {key!r}. Copy it again.")
    if (expected := 8 + header_size + end) != size:
        fault = "is cut short" if size < expected else "is damaged"
        raise AdapterError(
            f"{file.name} {fault}: it has {size:,} bytes, and its header promises {expected:,}. "
            + _COPY_AGAIN
        )
    return entries


def _read_safetensors(stream: BinaryIO, file: Path) -> dict[str, Tensor]:
    # The safetensors library either maps the file, which kills the process with SIGBUS if someone
    # overwrites it meanwhile, or copies it while holding the GIL, which stalls running requests.
    entries = _read_header(stream, file)
    end = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    data = torch.empty(end, dtype=torch.uint8)
    if stream.readinto(data.numpy()) != end:  # type: ignore[attr-defined]
        raise AdapterError(f"{file.name} was cut short while it was read. {_COPY_AGAIN}")
    return {key: _view(data, entry) for key, entry in entries.items()}


def _view(data: Tensor, entry: _Stored) -> Tensor:
    dtype, (start, end) = _DTYPES[entry.dtype], entry.data_offsets
    if start == end:
        return torch.empty(0, dtype=dtype)
    raw = data[start:end].clone() if start % dtype.itemsize else data[start:end]
    return raw.view(dtype).view(entry.shape)


def _read_pickle(stream: BinaryIO, file: Path) -> dict[str, Tensor]:
    try:
        loaded = torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise AdapterError(
            f"{file.name} is damaged, or holds objects other than tensors, which could run code "
            "when loaded. Save the adapter as safetensors."
        ) from None
    except Exception as error:  # A damaged archive raises nearly any type.
        raise_if_passing(error)
        raise AdapterError(
            f"{file.name} is cut short or is not a PyTorch file. {_COPY_AGAIN}"
        ) from None
    if not isinstance(loaded, dict) or not all(_is_weight(*item) for item in loaded.items()):
        raise AdapterError(
            f"{file.name} is not a mapping from names to tensors. "
            "Save the adapter with PEFT's save_pretrained."
        )
    return {key: tensor.detach() for key, tensor in loaded.items()}


def _is_weight(key: object, value: object) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return dense and isinstance(key, str)
