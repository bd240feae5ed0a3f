"""Gated DeltaNet, for the sequences of the table `states`. `weights/delta_net.py` has the maths.

Both kernels take a sequence's tokens in one order, so its bits do not depend on how it is chunked.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import record
from engines.native.weights import delta_net

NORM_EPS = tl.constexpr(delta_net.NORM_EPS)


@triton.jit
def _inputs_at(rows, x, history, count, has_history, inside, CHANNELS, TAPS: tl.constexpr):
    """Load a sequence's inputs. The rows before its first are in its history, or are zero."""
    own = tl.load(x + rows * CHANNELS, inside & (rows >= 0) & (rows < count), other=0.0)
    earlier = history + (rows + TAPS - 1) * CHANNELS
    return own + tl.load(earlier, inside & (rows < 0) & has_history, other=0.0)


@triton.jit
def convolve(
    out, qkv, weights, histories, sequences, sequence_count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of channels, sequences, blocks of rows). Programs loop over further rows.

    `ROWS` is at least `TAPS`, so only the first block reads the history. It writes the next too.
    """
    row, count, _, _ = record(sequences, 2 * tl.program_id(1))
    source, target, snapshot, snapshot_rows = record(sequences, 2 * tl.program_id(1) + 1)
    if tl.program_id(1) >= tl.load(sequence_count):
        return
    channels, rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)
    inside, rows, slot_size = channels < CHANNELS, rows[:, None], (TAPS - 1) * CHANNELS
    x = qkv + row.to(tl.int64) * CHANNELS + channels
    history = histories + source.to(tl.int64) * slot_size + channels
    for first in range(tl.program_id(2) * ROWS, count, tl.num_programs(2) * ROWS):
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            seen = first + rows + (tap + 1 - TAPS)
            inputs = _inputs_at(seen, x, history, count, source >= 0, inside, CHANNELS, TAPS)
            total += inputs.to(tl.float32) * tl.load(weights + tap * CHANNELS + channels, inside)
        at = out + (row + first + rows).to(tl.int64) * CHANNELS + channels
        tl.store(at, total * tl.sigmoid(total), inside & (first + rows < count))

    if tl.program_id(2) == 0:
        kept, last = inside & (rows < TAPS - 1), rows + (1 - TAPS)
        final = _inputs_at(last + count, x, history, count, source >= 0, kept, CHANNELS, TAPS)
        midway = _inputs_at(
            last + snapshot_rows, x, history, count, source >= 0, kept, CHANNELS, TAPS
        )
        tl.debug_barrier()  # The target may be the source.
        at = histories + rows * CHANNELS + channels
        tl.store(at + target.to(tl.int64) * slot_size, final, kept)
        tl.store(at + snapshot.to(tl.int64) * slot_size, midway, kept & (snapshot >= 0))


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x) + NORM_EPS)


@triton.jit
def recur(
    out, mixed, a, b, decay, dt_bias, states, sequences, sequence_count, query_scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of `VALUES` values, value heads, sequences)."""
    row, count, _, _ = record(sequences, 2 * tl.program_id(2))
    source, target, snapshot, snapshot_rows = record(sequences, 2 * tl.program_id(2) + 1)
    if tl.program_id(2) >= tl.load(sequence_count):
        return
    head, keys = tl.program_id(1), tl.arange(0, KEYS)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    mask, slot_size = is_value[:, None] & is_key[None, :], VALUE_HEADS * VALUE_DIM * KEY_DIM
    own = states + (head * VALUE_DIM + values)[:, None] * KEY_DIM + keys[None, :]
    state = tl.load(own + source.to(tl.int64) * slot_size, mask & (source >= 0), other=0.0)
    head_decay, head_bias = tl.load(decay + head), tl.load(dt_bias + head)

    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    of_queries = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys
    of_values = head * VALUE_DIM + values
    for index in range(count):
        token = row.to(tl.int64) + index
        at = mixed + token * (2 * KEY_WIDTH + VALUE_HEADS * VALUE_DIM)
        query = _unit(tl.load(at + of_queries, is_key, other=0.0).to(tl.float32))
        key = _unit(tl.load(at + KEY_WIDTH + of_queries, is_key, other=0.0).to(tl.float32))
        value = tl.load(at + 2 * KEY_WIDTH + of_values, is_value, other=0.0).to(tl.float32)
        step = tl.load(a + token * VALUE_HEADS + head).to(tl.float32) + head_bias
        rate = tl.sigmoid(tl.load(b + token * VALUE_HEADS + head).to(tl.float32))

        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        state *= tl.exp(head_decay * softplus)
        change = rate * (value - tl.sum(state * key[None, :], axis=1))
        state += change[:, None] * key[None, :]
        result = tl.sum(state * query[None, :], axis=1) * query_scale
        tl.store(out + token * (VALUE_HEADS * VALUE_DIM) + of_values, result, is_value)
        if index + 1 == snapshot_rows:
            tl.store(own + snapshot.to(tl.int64) * slot_size, state, mask)
    tl.store(own + target.to(tl.int64) * slot_size, state, mask)
