"""Spares most rows of a prompt the last layer.

Later tokens need only a row's keys and values from that layer, and only a sequence's last row
is sampled from. So a large batch stops once those keys and values are stored, and the last rows
then go through the last layer as a decode batch of their own.
"""

from itertools import accumulate

from msgspec.structs import replace
from torch import Tensor

from engines.native.backends.cuda.buckets import CudaBatch
from engines.native.backends.cuda.graphs import GraphedDecoder, Part
from engines.native.backends.cuda.ops import CudaOps
from engines.native.execution.batch import Span
from engines.native.execution.transfer import upload
from engines.native.models.decoder import Decoder
from engines.native.models.fused import AnyFusedDecoder, FusedDecoder


def graphed(decoder: Decoder, ops: CudaOps) -> GraphedDecoder:
    """A recurrent last layer needs every row, and transformers' code cannot be stopped halfway."""
    if isinstance(decoder, FusedDecoder) and decoder.ends_with_attention:
        return LastLayerApart(decoder, ops)
    return GraphedDecoder(decoder, ops)


class LastLayerApart(GraphedDecoder):
    """Between the two parts, `_hidden` has the last layer's input and `_inputs` the residual."""

    def __init__(self, decoder: AnyFusedDecoder, ops: CudaOps) -> None:
        super().__init__(decoder, ops)
        self._fused = decoder

    def _parts_of(self, batch: CudaBatch) -> list[Part]:
        return [self._up_to_last_layer if _is_large(batch) else self._whole, self._last_layer]

    def _run(self, batch: CudaBatch, spans: list[Span]) -> None:
        if not _is_large(batch):
            self._play(self._whole, batch)
            return
        self._play(self._up_to_last_layer, batch)
        if any(span.every_row for span in spans):
            self._play(self._last_layer, batch)
        else:
            self._finish_last_rows(spans)

    def _finish_last_rows(self, spans: list[Span]) -> None:
        ends = accumulate(span.count for span in spans)
        (last_rows,) = upload(self._hidden.device, [end - 1 for end in ends])
        for rows in self._hidden, self._inputs.embedded:
            rows[: len(spans)] = rows[last_rows]
        decodes = [replace(span, start=span.start + span.count - 1, count=1) for span in spans]
        self._play(self._last_layer, self._ops.prepare(decodes))
        self._hidden.index_copy_(0, last_rows, self._hidden[: len(spans)].clone())

    def _up_to_last_layer(self, batch: CudaBatch) -> Tensor:
        return self._fused.up_to_last_layer(self._inputs.first_rows(batch.rows), self._ops, batch)

    def _last_layer(self, batch: CudaBatch) -> Tensor:
        x, residual = self._hidden[: batch.rows], self._inputs.embedded[: batch.rows]
        return self._fused.last_layer(x, residual, self._ops, batch)


def _is_large(batch: CudaBatch) -> bool:
    """In a smaller batch, a layer takes about as long as reading its weights."""
    return batch.tuning.prefill_rows > 0
