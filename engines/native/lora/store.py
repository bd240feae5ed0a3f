"""The memory behind the adapter cache: it reads adapters into host memory and uploads them."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from adapters.errors import AdapterError
from adapters.formats import read_version
from adapters.identity import AdapterRef
from engines.native.lora.arena import Arena
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, pack
from engines.native.scheduling.adapter_reads import READERS
from engines.native.weights.layers import Weights

_UPLOAD_BYTES = 8 * 2**20
"""Uploads go in pieces, so that a step's own small copies get their turn in between."""


class HostStore:
    """On the CPU, the device tier is the host tier's own memory."""

    def __init__(self, base: Weights, wake: Callable[[], None]) -> None:
        self._base = base
        self._wake = wake
        # Once OpenMP has more threads than cores, even idle ones, it sleeps between the step's ops.
        threads = 4 if base.embedding.is_cuda else 1
        self._readers = ThreadPoolExecutor(READERS, "reader", torch.set_num_threads, (threads,))

    def read(self, ref: AdapterRef, spill: None = None) -> Future[PackedAdapter]:
        future = self._readers.submit(self._read_or_refuse, ref)
        future.add_done_callback(lambda _: self._wake())
        return future

    def place(self, weights: PackedAdapter) -> PlacedAdapter:
        return PlacedAdapter(weights, weights.data)

    def is_ready(self, placed: PlacedAdapter) -> bool:
        return True

    def free(self, placed: PlacedAdapter) -> None:
        pass

    def _read_or_refuse(self, ref: AdapterRef) -> PackedAdapter:
        try:
            with torch.inference_mode():
                return self._read(ref)
        except AdapterError:
            raise
        except Exception as error:  # One folder must never stop the engine.
            raise AdapterError(f"Loading the adapter failed: {error!r}") from error

    def _read(self, ref: AdapterRef) -> PackedAdapter:
        return pack(read_version(ref, self._base.spec), self._base)


class CudaStore(HostStore):
    """Page-locked host memory, copied into the arena on a stream of its own."""

    def __init__(self, base: Weights, wake: Callable[[], None], arena: Arena) -> None:
        super().__init__(base, wake)
        self._arena = arena
        self._copies = torch.cuda.Stream()
        self._folds = torch.cuda.Stream()
        self._uploads: dict[PlacedAdapter, torch.cuda.Event] = {}

    def place(self, weights: PackedAdapter) -> PlacedAdapter:
        if (placed := self._arena.claim(weights)) is None:
            steps = torch.cuda.current_stream()
            steps.wait_stream(self._copies)
            # This runs on the steps' stream, so the step in flight still sees the old places.
            self._arena.compact()
            self._copies.wait_stream(steps)
            placed = self._arena.claim(weights)
            assert placed
        piece = _UPLOAD_BYTES // weights.data.itemsize
        targets = self._arena.memory[placed.offset :][: len(weights.data)].split(piece)
        with torch.cuda.stream(self._copies):
            for source, target in zip(weights.data.split(piece), targets, strict=True):
                target.copy_(source, non_blocking=True)
        self._uploads[placed] = self._copies.record_event()
        return placed

    def is_ready(self, placed: PlacedAdapter) -> bool:
        if placed in self._uploads and self._uploads[placed].query():
            del self._uploads[placed]
        return placed not in self._uploads

    def free(self, placed: PlacedAdapter) -> None:
        if upload := self._uploads.pop(placed, None):
            upload.synchronize()  # The copy's source may be freed next.
        self._arena.free(placed)

    def _read(self, ref: AdapterRef) -> PackedAdapter:
        with torch.cuda.stream(self._folds):
            packed = super()._read(ref)
        # The pages are pinned in place: torch's pinned allocator rounds up and never frees.
        runtime, data = torch.cuda.cudart(), packed.data
        torch.cuda.check_error(runtime.cudaHostRegister(data.data_ptr(), data.nbytes, 0))
        weakref.finalize(
            packed, self._readers.submit, lambda: runtime.cudaHostUnregister(data.data_ptr())
        ).atexit = False
        return packed
