"""Writes keys and values to the paged KV cache, and widens an FP8 cache's pages."""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait
from engines.native.backends.cuda.kernels.fp8 import FP8_MAX


@triton.jit(do_not_specialize=["cache_slots"])
def store_kv(
    cache, keys, values, slots, row_count, cache_slots, key_gain, value_gain,
    key_row, key_head, key_dim, value_row, value_head, value_dim,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (rows, KV heads). The second line of arguments holds the tensors' strides."""
    pdl_wait(USE_PDL)
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    mask = (dims < DIM) & (row < tl.load(row_count))
    key = tl.load(keys + row * key_row + head * key_head + dims * key_dim, mask)
    value = tl.load(values + row * value_row + head * value_head + dims * value_dim, mask)
    at = cache + (head.to(tl.int64) * cache_slots + tl.load(slots + row)) * DIM + dims
    store_in_cache(at, key, key_gain, mask)
    store_in_cache(at + cache_slots.to(tl.int64) * (KV_HEADS * DIM), value, value_gain, mask)


@triton.jit
def store_in_cache(at, x, gain, mask):
    """`gain` is one over an FP8 cache's scale. What is too large for FP8 becomes its largest."""
    if at.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x.to(tl.float32) * gain, -FP8_MAX, FP8_MAX)
    tl.store(at, x, mask)


@triton.jit(
    do_not_specialize=["widened_slots", "cache_slots"], do_not_specialize_on_alignment=["pages"]
)
def widen_pages(
    widened, cache, pages, wanted, wanted_count, widened_slots, cache_slots,
    DIM: tl.constexpr, PAGE: tl.constexpr, KV_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy pages of an FP8 cache to the start of a wider one. Grid: (2 * KV heads, pages)."""
    head, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    for index in range(tl.program_id(1), tl.load(wanted_count), tl.num_programs(1)):
        page = tl.load(pages + tl.load(wanted + index) * KV_GROUPS)
        mask = (within < PAGE * DIM) & (page >= 0)  # It may have left the sliding window.
        source = cache + (head * cache_slots + page * PAGE) * DIM + within
        target = widened + (head * widened_slots + index * PAGE) * DIM + within
        tl.store(target, tl.load(source, mask), mask)
