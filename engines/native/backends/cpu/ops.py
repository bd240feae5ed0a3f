"""The ops as C kernels, for float32 on the CPU. No row's bits depend on the rest of its batch."""

from array import array
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from engines.native.backends.cpu.build import LORA_ROWS, Library
from engines.native.backends.reference.linear import ReferenceLinear
from engines.native.backends.tables import Tables, cut_into_tiles
from engines.native.execution.batch import Span, segment_rows
from engines.native.execution.kv_cache import KVCache
from engines.native.lora.packing import table_rows
from engines.native.weights.dense import PanelWeight
from engines.native.weights.layers import Attention, Linear, Norm, QkvProjection, Weights

_NO_WINDOW = 2**40
_TILE_QUERIES = 24


@dataclass(frozen=True, slots=True)
class CpuBatch:
    """The arrays hold addresses, and are laid out as the structs of kernels.c."""

    tables: Tables
    adapters: "array[int]"
    lora_tiles: "array[int]"
    page_tables: "list[array[int]]"
    query_tiles: "list[array[int]]"
    """These two are for each group of the KV cache."""
    gemm_out: Tensor
    """This has room for the result of any layer's base GEMM."""
    scratch: Tensor  # [threads, what `attend` needs]


class CpuLinear(ReferenceLinear):
    def __init__(self, library: Library) -> None:
        super().__init__()
        self._kernels = library.kernels
        self._arguments: dict[Linear, tuple[array[int], tuple[int | None, ...]]] = {}

    def into(
        self, out: Tensor, x: Tensor, linear: Linear, tiles: "array[int]", module: int
    ) -> None:
        if linear not in self._arguments:
            assert isinstance(linear.weight, PanelWeight)
            weight, edges = linear.weight.panels, array("q", accumulate(linear.widths, initial=0))
            stored = weight.data_ptr(), weight.dtype == torch.bfloat16, _optional(linear.bias)
            sizes = weight.shape[1], _address(edges), len(linear.widths)
            self._arguments[linear] = edges, (*stored, *sizes)
        self._kernels.linear(
            out.data_ptr(), x.data_ptr(), x.shape[0], _address(tiles), len(tiles) // 3,
            *self._arguments[linear][1], module,
        )  # fmt: skip

    def _base_logits(self, x: Tensor, head: Linear) -> Tensor:
        y = x.new_empty(len(x), head.widths[0])
        self.into(y, x.contiguous(), head, array("q"), 0)
        return y

    def _project(self, x: Tensor, weight: Tensor, out_fp32: bool = False) -> Tensor:
        x, y = x.contiguous(), x.new_empty(len(x), len(weight))
        self._kernels.project(y.data_ptr(), x.data_ptr(), weight.data_ptr(), *x.shape, len(weight))
        return y

    def _add_matmul(self, y: Tensor, shrunk: Tensor, b: Tensor) -> None:
        shrunk = shrunk.contiguous()
        self._kernels.expand(y.data_ptr(), shrunk.data_ptr(), b.data_ptr(), len(y), *b.shape)


class CpuOps:
    """The ops of Llama's block. Its layers differ in nothing but their sliding windows."""

    def __init__(self, weights: Weights, kv_cache: KVCache, library: Library) -> None:
        assert kv_cache.page_size % library.lanes == 0 and weights.embedding.dtype == torch.float32
        self.linear_ops = CpuLinear(library)
        self._kernels = library.kernels
        self._spec = spec = kv_cache.attentions[0].spec
        self._widest = max(sum(linear.widths) for linear in weights.linears)
        self._rows = table_rows(weights.spec)
        self._page_size = kv_cache.page_size
        self._layout = kv_cache.layout
        self._caches = kv_cache.layers
        self._cache_shape = spec.kv_heads, spec.head_dim, kv_cache.slots

    def prepare(self, spans: list[Span]) -> CpuBatch:
        adapters, lora_tiles = array("q"), array("q")
        for segment in segment_rows([(span.adapter, span.count) for span in spans]):
            address = 0
            if placed := segment.adapter:
                address = placed.memory.data_ptr() + 4 * placed.offset
                for row in range(segment.start, segment.end, LORA_ROWS):
                    lora_tiles.extend((address, row, min(LORA_ROWS, segment.end - row)))
            adapters += array("q", [address]) * (segment.end - segment.start)

        spec, tables, groups = self._spec, Tables(), self._layout.groups
        positions = max(1, _TILE_QUERIES // spec.group)
        sequences = tables.add_sequences(spans, self._page_size, self._layout.parts, len(adapters))
        page_tables = [tables.pages[group::groups] for group in range(groups)]
        query_tiles = [array("q") for _ in page_tables]
        for row, count, position, pages in cut_into_tiles(sequences, positions):
            for own, table in zip(query_tiles, page_tables, strict=True):
                own.extend((_address(table) + 4 * pages, row, count, position))
        queries = spec.group * min(positions, max(span.count for span in spans))
        keys = self._page_size * max(len(span.page_table) for span in spans) // groups
        return CpuBatch(
            tables,
            adapters,
            lora_tiles,
            page_tables,
            query_tiles,
            gemm_out=torch.empty(len(adapters), self._widest),
            scratch=torch.empty(torch.get_num_threads(), queries * (2 * spec.head_dim + keys)),
        )

    def norm(self, x: Tensor, norm: Norm, batch: CpuBatch) -> Tensor:
        return self._add_norm(x, None, norm, batch)

    def qkv_rope_store(self, x: Tensor, qkv: QkvProjection, batch: CpuBatch) -> Tensor:
        rows, tables, q_norm = x.shape[0], batch.tables, qkv.q_norm
        out = x.new_empty((rows, qkv.linear.widths[0]))
        slots = _address(tables.slots) + 4 * rows * self._layout.group_of(qkv.attention.kv_layer)
        self._kernels.rotate_and_store(
            out.data_ptr(), self._caches[qkv.attention.kv_layer].data_ptr(),
            self._gemm(x, qkv.linear, batch), rows,
            qkv.rope.data_ptr(), _address(tables.positions), slots,
            *(norm and norm.weight.data_ptr() for norm in (q_norm, qkv.k_norm)),
            _address(batch.adapters), self._rows[q_norm.module] if q_norm else 0,
            q_norm.spec.eps if q_norm else 0, self._spec.heads, *self._cache_shape,
        )  # fmt: skip
        return out

    def attend(self, queries: Tensor, attention: Attention, batch: CpuBatch) -> Tensor:
        out, (threads, room) = torch.empty_like(queries), batch.scratch.shape
        tiles = batch.query_tiles[self._layout.group_of(attention.kv_layer)]
        self._kernels.attend(
            out.data_ptr(), queries.data_ptr(), self._caches[attention.kv_layer].data_ptr(),
            _address(tiles), len(tiles) // 4, batch.scratch.data_ptr(),
            room, threads, attention.spec.window or _NO_WINDOW, self._spec.group,
            *self._cache_shape, self._page_size,
        )  # fmt: skip
        return out

    def gate_up_silu(self, x: Tensor, linear: Linear, batch: CpuBatch) -> Tensor:
        out = x.new_empty((x.shape[0], linear.widths[0]))
        self._kernels.swiglu(out.data_ptr(), self._gemm(x, linear, batch), *out.shape)
        return out

    def linear_add_rms_norm(
        self, x: Tensor, linear: Linear, residual: Tensor, norm: Norm, batch: CpuBatch
    ) -> Tensor:
        return self._add_norm(residual, self._gemm(x, linear, batch), norm, batch)

    def _gemm(self, x: Tensor, linear: Linear, batch: CpuBatch) -> int:
        """Return the address of the result, which is valid until the next call."""
        module = self._rows[linear.modules[0]]
        self.linear_ops.into(batch.gemm_out, x, linear, batch.lora_tiles, module)
        return batch.gemm_out.data_ptr()

    def _add_norm(
        self, residual: Tensor, gemm_out: int | None, norm: Norm, batch: CpuBatch
    ) -> Tensor:
        out = torch.empty_like(residual)
        self._kernels.add_norm(
            out.data_ptr(), residual.data_ptr(), gemm_out, *out.shape, norm.weight.data_ptr(),
            _address(batch.adapters), self._rows[norm.module], norm.spec.eps,
        )  # fmt: skip
        return out


def _address(values: "array[int]") -> int:
    return values.buffer_info()[0]


def _optional(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
