"""Gated DeltaNet's short convolution, and what a sequence keeps of its last tokens.

`mixed` has a row for each position of each block that the batch touches. A row holds the convolved
queries, keys and values, and then `b` and `a` as they were projected. `CHANNELS` counts the first
three, `WIDTH` all five, and `STRIDE` the projections, which also have `z`.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait, record
from engines.native.execution import state_cache

TOKENS = tl.constexpr(state_cache.BLOCK_TOKENS)


@triton.jit
def _inputs_at(rows, x, history, count, has_history, inside, STRIDE, CHANNELS, TAPS: tl.constexpr):
    """Load a sequence's inputs. The rows before its first are in its history, or are zero."""
    own = tl.load(x + rows * STRIDE, inside & (rows >= 0) & (rows < count), other=0.0)
    earlier = history + (rows + TAPS - 1) * CHANNELS
    return own + tl.load(earlier, inside & (rows < 0) & has_history, other=0.0)


@triton.jit
def convolve(
    mixed, projected, weights, histories, pending, sequences, blocks, block_count,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Fill `mixed`, from the pending tokens and the new ones. Grid: (parts of a row, blocks)."""
    pdl_wait(USE_PDL)
    block, rows = tl.program_id(1), tl.arange(0, ROWS)[:, None]
    if block >= tl.load(block_count):
        return
    sequence, first_row, tokens, _ = record(blocks, block)
    row, count, _, _ = record(sequences, 2 * sequence)
    source = tl.load(sequences + 8 * sequence + 4).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, convolved = columns < WIDTH, columns < CHANNELS
    out = mixed + block.to(tl.int64) * (TOKENS * WIDTH) + columns
    for first in range(0, -first_row, ROWS):
        mask = inside & (first + rows < -first_row)
        earlier = tl.load(pending + (source * TOKENS + first + rows) * WIDTH + columns, mask)
        tl.store(out + (first + rows) * WIDTH, earlier, mask)

    x = projected + row.to(tl.int64) * STRIDE + columns
    history = histories + source * ((TAPS - 1) * CHANNELS) + columns
    for first in range(tl.maximum(-first_row, 0), tokens, ROWS):
        own, live = first_row + first + rows, first + rows < tokens
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            seen = own + (tap + 1 - TAPS)
            y = _inputs_at(seen, x, history, count, source >= 0, convolved, STRIDE, CHANNELS, TAPS)
            taps = tl.load(weights + tap * CHANNELS + columns, convolved, other=0.0)
            total = tl.fma(y.to(tl.float32), taps.to(tl.float32), total)
        gates = tl.load(x + own * STRIDE + (STRIDE - WIDTH), live & inside & ~convolved)
        total = tl.where(convolved, total * tl.sigmoid(total), gates)
        tl.store(out + (first + rows) * WIDTH, total, live & inside)


@triton.jit
def keep_last_tokens(
    histories, pending, mixed, projected, sequences, sequence_count,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Write the next histories and pending tokens. Grid: (parts of a row, sequences)."""
    pdl_wait(USE_PDL)
    if tl.program_id(1) >= tl.load(sequence_count):
        return
    row, count, start, first_block = record(sequences, 2 * tl.program_id(1))
    source, target, snapshot, snapshot_rows = record(sequences, 2 * tl.program_id(1) + 1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, slot_size = tl.arange(0, ROWS)[:, None], (TAPS - 1) * CHANNELS
    x = projected + row.to(tl.int64) * STRIDE + columns
    history = histories + source.to(tl.int64) * slot_size + columns
    kept, last, known = (columns < CHANNELS) & (rows < TAPS - 1), rows + (1 - TAPS), source >= 0
    wanted = kept & (snapshot >= 0)
    final = _inputs_at(last + count, x, history, count, known, kept, STRIDE, CHANNELS, TAPS)
    midway = _inputs_at(
        last + snapshot_rows, x, history, count, known, wanted, STRIDE, CHANNELS, TAPS
    )
    tl.debug_barrier()  # The target may be the source.
    to = histories + rows * CHANNELS + columns
    tl.store(to + target.to(tl.int64) * slot_size, final, kept)
    tl.store(to + snapshot.to(tl.int64) * slot_size, midway, wanted)

    end = start % TOKENS + count
    last_block = mixed + (first_block + end // TOKENS).to(tl.int64) * (TOKENS * WIDTH)
    in_place = tl.where((source == target) & (end < TOKENS), start % TOKENS, 0)
    for first in range(in_place, end % TOKENS, ROWS):
        at = (first + rows) * WIDTH + columns
        mask = (columns < WIDTH) & (first + rows < end % TOKENS)
        slot = pending + target.to(tl.int64) * (TOKENS * WIDTH)
        tl.store(slot + at, tl.load(last_block + at, mask), mask)
