"""A private copy on disk of an adapter that leaves host memory while its requests are paused."""

import tempfile
import weakref
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from io import BufferedRandom

import torch

from engines.native.lora.packing import PackedAdapter, host_zeros
from engines.readers import Readers


class Spill:
    """The file has no name, so it goes with this object, or with the process however that ends."""

    def __init__(self, packed: PackedAdapter, readers: Readers) -> None:
        """The adapter's memory is released once it has been written, in the background."""
        self._without_data = replace(packed, data=packed.data.new_empty(0))
        self._size = len(packed.data)
        self._file = readers.start(partial(_write, packed))
        weakref.finalize(self, self._file.add_done_callback, _close)

    def load(self) -> PackedAdapter | None:
        """Return the adapter, or None if it could not be saved. This call blocks."""
        if (file := self._file.result()) is None:
            return None
        data = host_zeros(self._size, self._without_data.data.dtype)
        file.seek(0)
        file.readinto(data.view(torch.uint8).numpy().data)
        return replace(self._without_data, data=data)


def _write(packed: PackedAdapter) -> BufferedRandom | None:
    try:
        with ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            file.write(packed.data.view(torch.uint8).numpy().data)
            file.flush()
            on_error.pop_all()
    except OSError:  # The disk is full or read-only. The adapter's own folder is read instead.
        return None
    return file


def _close(written: Future[BufferedRandom | None]) -> None:
    if file := written.result():
        file.close()
