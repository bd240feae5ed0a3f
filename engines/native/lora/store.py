"""The memory behind the adapter cache: it reads adapters into host memory and uploads them."""

import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.identity import AdapterRef
from adapters.mix import read_mix
from adapters.sources.faults import raise_if_passing, unavailable
from engines.native.lora.arena import Arena
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, pack
from engines.native.lora.reading import SizeLimit, read_folder
from engines.native.lora.spill import Spill
from engines.native.weights.layers import Weights
from engines.readers import Readers

_UPLOAD_BYTES = 8 * 2**20
"""Pinning and uploads go in pieces, so that a step's own calls get their turn in between."""


class HostStore:
    """On the CPU, the device tier is the host tier's own memory."""

    def __init__(self, base: Weights, wake: Callable[[], None], limit: SizeLimit) -> None:
        self._base = base
        self._wake = wake
        self._limit = limit
        self._readers = Readers()

    def read(self, ref: AdapterRef, spill: Spill | None = None) -> Future[PackedAdapter]:
        """Start a read at once, however many others are running or hung."""
        try:
            future = self._readers.start(partial(self._read_or_refuse, ref, spill))
        except RuntimeError:
            future = Future()
            future.set_exception(unavailable("it cannot start a thread"))
        future.add_done_callback(lambda _: self._wake())
        return future

    def spill(self, weights: PackedAdapter) -> Spill | None:
        try:
            return Spill(weights, self._readers)
        except RuntimeError:  # No thread can be started, so the folder will be read again.
            return None

    def in_the_way(
        self, weights: PackedAdapter, idle: Iterable[PlacedAdapter]
    ) -> list[PlacedAdapter]:
        """Return those of `idle` to evict from the device, so that `place` moves little.

        The cache has already made room. `idle` starts with the least recently used, and is read
        only as far as needed.
        """
        return []

    def place(self, weights: PackedAdapter) -> PlacedAdapter:
        return PlacedAdapter(weights, weights.data)

    def is_ready(self, placed: PlacedAdapter) -> bool:
        return True

    def free(self, placed: PlacedAdapter) -> None:
        pass

    def _read_or_refuse(self, ref: AdapterRef, spill: Spill | None) -> PackedAdapter:
        # Once OpenMP has more threads than cores, even idle ones, it sleeps between the step's ops.
        torch.set_num_threads(4 if self._base.embedding.is_cuda else 1)
        try:
            with torch.inference_mode():
                return self._read(ref, spill)
        except Exception as error:  # One folder must never stop the engine.
            refusal = _refusal_for(error)
        # The first error's traceback holds all the tensors that were read. This one is raised
        # outside the handler, so it has no link to that, and can be kept.
        raise refusal

    def _read(self, ref: AdapterRef, spill: Spill | None) -> PackedAdapter:
        if spill and (saved := spill.load()):
            return saved
        spec, dtype = self._base.spec, self._base.embedding.dtype
        read = partial(read_folder, spec=spec, dtype=dtype, limit=self._limit)
        return pack(read_mix(ref.parts, read) if ref.parts else read(ref), self._base)


class CudaStore(HostStore):
    """Page-locked host memory, copied into the arena on a stream of its own."""

    def __init__(
        self, base: Weights, wake: Callable[[], None], limit: SizeLimit, arena: Arena
    ) -> None:
        super().__init__(base, wake, limit)
        # Unpinning is too slow for the step's thread, and must not wait behind a read that hangs.
        self._unpinner = ThreadPoolExecutor(1, "unpinner")
        self._arena = arena
        self._copies = torch.cuda.Stream()
        self._folds = torch.cuda.Stream()
        self._uploads: dict[PlacedAdapter, torch.cuda.Event] = {}

    def in_the_way(
        self, weights: PackedAdapter, idle: Iterable[PlacedAdapter]
    ) -> list[PlacedAdapter]:
        return self._arena.in_the_way(weights, idle)

    def place(self, weights: PackedAdapter) -> PlacedAdapter:
        placed, moves = self._arena.claim(weights)
        if moves:
            # The moves run on the steps' stream, so the step in flight still sees the old places.
            steps = torch.cuda.current_stream()
            for move in moves:
                if upload := self._uploads.get(move.key):
                    steps.wait_event(upload)
                self._arena.slide(move)
            # This upload, and any later one, may write where the moved adapters were.
            self._copies.wait_stream(steps)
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
            upload.synchronize()  # The copy's source and its target may be reused next.
        self._arena.free(placed)

    def _read(self, ref: AdapterRef, spill: Spill | None) -> PackedAdapter:
        with torch.cuda.stream(self._folds):
            packed = super()._read(ref, spill)
        # The pages are pinned in place: torch's pinned allocator rounds up and never frees.
        runtime, pinned = torch.cuda.cudart(), list[torch.Tensor]()
        weakref.finalize(packed, self._unpinner.submit, _unpin, pinned).atexit = False
        for piece in packed.data.split(_UPLOAD_BYTES // packed.data.itemsize):
            torch.cuda.check_error(runtime.cudaHostRegister(piece.data_ptr(), piece.nbytes, 0))
            pinned.append(piece)
        return packed


def _unpin(pieces: list[torch.Tensor]) -> None:
    for piece in pieces:
        torch.cuda.cudart().cudaHostUnregister(piece.data_ptr())


def _refusal_for(error: Exception) -> AdapterError:
    """Return a new error for the user, without a traceback or a cause."""
    try:
        raise_if_passing(error)
    except AdapterUnavailableError as passing:
        return AdapterUnavailableError(str(passing))
    if isinstance(error, AdapterError):
        return type(error)(str(error))
    return AdapterError(f"Loading the adapter failed: {error!r}")
