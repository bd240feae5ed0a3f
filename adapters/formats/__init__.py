"""These blocking functions read a folder into an `Adapter`, or refuse it with the reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from adapters.adapter import Adapter
from adapters.errors import AdapterChangedError, AdapterError
from adapters.formats.peft import read_peft
from adapters.formats.triton_npy import read_triton_npy
from adapters.identity import AdapterRef
from adapters.mix import read_mix
from adapters.shape import ModelShape, as_spec
from adapters.sources.files import find_files, ref_of
from adapters.spec import ModelSpec


def read_adapter(path: Path, shape: ModelShape | ModelSpec) -> Adapter:
    """Read the adapter in `path`. Its tensors own their memory, so the files may change later."""
    files = find_files(path)
    read = read_peft if files.format == "peft" else read_triton_npy
    return read(files, as_spec(shape))


def read_version(ref: AdapterRef, shape: ModelShape | ModelSpec) -> Adapter:
    """Read an adapter, provided that its files match `ref.version` before and after the read."""
    if ref.parts:
        return read_mix(ref.parts, partial(read_version, shape=shape))
    with same_version(ref):
        return read_adapter(Path(ref.path), shape)


@contextmanager
def same_version(ref: AdapterRef) -> Iterator[None]:
    """Raise `AdapterChangedError` unless the files match `ref.version` around the block."""
    _require_version(ref)
    try:
        yield
    except AdapterError:
        _require_version(ref)
        raise
    _require_version(ref)


def _require_version(ref: AdapterRef) -> None:
    if ref_of(ref.name, ref.path).version != ref.version:
        raise AdapterChangedError(
            f"The files of adapter {ref.name!r} changed before they were read. "
            "Send the request again once the copy has ended."
        )
