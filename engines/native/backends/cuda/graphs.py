"""The decoder as CUDA graphs: one for each bucket of rows, with and without LoRA."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.ops import CudaOps
from engines.native.execution.batch import Inputs, Span
from engines.native.models.decoder import Decoder

Part = Callable[[CudaBatch], Tensor]
"""It runs some layers, or all of them, and returns the hidden states. It becomes one graph."""


class CaptureError(Exception):
    """The decoder's code waits for the device, which a graph cannot record."""


class GraphedDecoder:
    """The rows that pad a bucket hold stale values, which no kernel lets near a real row."""

    def __init__(self, decoder: Decoder, ops: CudaOps) -> None:
        self._decoder = decoder
        self._ops = ops
        self._graphs: dict[tuple[Part, CudaBatch], torch.cuda.CUDAGraph] = {}
        # A graph reads and writes fixed addresses, so every bucket uses the start of these.
        largest = ops.buckets.all()[0]
        largest.buffer.zero_()
        self._inputs = Inputs.zeros(largest.rows, decoder.weights.embedding)
        self._hidden = torch.empty_like(decoder.forward(self._inputs, ops, largest))

    def capture(self) -> None:
        """Capture every bucket. After a `CaptureError` the decoder still works, but eagerly."""
        gc.collect()  # Freeing another graph during a capture would spoil it.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(priority=-1)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                # The largest bucket comes first, and the others reuse its memory.
                graphs = {
                    (part, batch): self._capture(part, batch, pool)
                    for batch in self._ops.buckets.all()
                    for part in self._parts_of(batch)
                }
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        for (_, batch), graph in graphs.items():  # The first replay uploads a graph to the device.
            batch.buffer.zero_()
            graph.replay()
        self._graphs = graphs
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def __call__(self, inputs: Inputs, spans: list[Span]) -> Tensor:
        batch, rows = self._ops.prepare(spans), len(inputs.embedded)
        for fixed, given in zip(self._inputs.tensors(), inputs.tensors(), strict=True):
            fixed[:rows].copy_(given)
        self._run(batch, spans)
        return self._hidden[:rows]

    def _parts_of(self, batch: CudaBatch) -> list[Part]:
        """List the parts that `_run` may play in this bucket."""
        return [self._whole]

    def _run(self, batch: CudaBatch, spans: list[Span]) -> None:
        self._play(self._whole, batch)

    def _whole(self, batch: CudaBatch) -> Tensor:
        return self._decoder.forward(self._inputs.first_rows(batch.rows), self._ops, batch)

    def _play(self, part: Part, batch: CudaBatch) -> None:
        if graph := self._graphs.get((part, batch)):
            graph.replay()
        else:
            self._launch(part, batch)

    def _capture(
        self, part: Part, batch: CudaBatch, pool: "torch.cuda._POOL_HANDLE"
    ) -> torch.cuda.CUDAGraph:
        batch.buffer.zero_()
        self._launch(part, batch)  # A capture cannot compile or load the kernels.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with _waiting_forbidden():
                self._launch(part, batch)
        finally:
            graph.capture_end()
        return graph

    def _launch(self, part: Part, batch: CudaBatch) -> None:
        self._hidden[: batch.rows].copy_(part(batch))


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    """Stop a wait in PyTorch. If it reached CUDA, the capture could not be ended cleanly."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(str(error).partition("\n")[0]) from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
