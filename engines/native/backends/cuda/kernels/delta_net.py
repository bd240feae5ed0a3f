"""Gated DeltaNet, for the sequences of the table `states`. `weights/delta_net.py` has the maths.

`convolve` does all that a token can do alone, `recur` takes each sequence's tokens one by one, and
`gated_norm` finishes. So a sequence's bits do not depend on how it is chunked, as they would if
the delta rule were turned into products of matrices over blocks of tokens.
"""

import triton
import triton.language as tl

from engines.native.backends import tables
from engines.native.backends.cuda.kernels.common import pdl_wait, record
from engines.native.weights import delta_net

NORM_EPS = tl.constexpr(delta_net.NORM_EPS)
CONVOLVED_ROWS = tl.constexpr(tables.CONVOLVED_ROWS)
PIECE = tl.constexpr(32)
"""Eight threads load this many float32 values together."""


@triton.jit
def _inputs_at(rows, x, history, count, has_history, inside, STRIDE, CHANNELS, TAPS: tl.constexpr):
    """Load a sequence's inputs. The rows before its first are in its history, or are zero."""
    own = tl.load(x + rows * STRIDE, inside & (rows >= 0) & (rows < count), other=0.0)
    earlier = history + (rows + TAPS - 1) * CHANNELS
    return own + tl.load(earlier, inside & (rows < 0) & has_history, other=0.0)


@triton.jit
def convolve(
    mixed, gates, projected, weights, decay, dt_bias, histories, sequences, tiles, tile_count,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (the heads of queries, keys and values; tiles of rows).

    `mixed` gets the three in float32, and `gates` each value head's decay and rate. Only a
    sequence's first tile reads its history, so that one writes the next history too.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + VALUE_HEADS * (VALUE_DIM + 2)
    pdl_wait(USE_PDL)
    if tl.program_id(1) >= tl.load(tile_count):
        return
    sequence, first_row, _, _ = record(tiles, tl.program_id(1))
    row, count, _, _ = record(sequences, 2 * sequence)
    source, target, snapshot, snapshot_rows = record(sequences, 2 * sequence + 1)
    head, dims, rows = tl.program_id(0), tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)[:, None]
    value_head = head - 2 * KEY_HEADS
    channels = tl.minimum(head, 2 * KEY_HEADS) * KEY_DIM + tl.maximum(value_head, 0) * VALUE_DIM
    channels += dims
    inside = tl.where(value_head < 0, dims < KEY_DIM, dims < VALUE_DIM)
    inputs, slot_size = projected + row.to(tl.int64) * STRIDE, (TAPS - 1) * CHANNELS
    x, history = inputs + channels, histories + source.to(tl.int64) * slot_size + channels

    for first in range(first_row, tl.minimum(first_row + CONVOLVED_ROWS, count), ROWS):
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            seen = first + rows + (tap + 1 - TAPS)
            own = _inputs_at(seen, x, history, count, source >= 0, inside, STRIDE, CHANNELS, TAPS)
            taps = tl.load(weights + tap * CHANNELS + channels, inside, other=0.0)
            total = tl.fma(own.to(tl.float32), taps.to(tl.float32), total)
        total *= tl.sigmoid(total)
        if value_head < 0:
            total *= tl.rsqrt(tl.sum(total * total, axis=1) + NORM_EPS)[:, None]
        at = mixed + (row + first + rows).to(tl.int64) * CHANNELS + channels
        tl.store(at, total, inside & (first + rows < count))

    if value_head >= 0:
        tokens = first_row + tl.arange(0, CONVOLVED_ROWS)
        of_b = inputs + tokens * STRIDE + (STRIDE - 2 * VALUE_HEADS) + value_head
        rate = tl.sigmoid(tl.load(of_b, tokens < count).to(tl.float32))
        step = tl.load(of_b + VALUE_HEADS, tokens < count) + tl.load(dt_bias + value_head)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        pair = gates + 2 * ((row + tokens) * VALUE_HEADS + value_head)
        tl.store(pair, tl.exp(tl.load(decay + value_head) * softplus), tokens < count)
        tl.store(pair + 1, rate, tokens < count)

    if first_row == 0:
        kept, last, known = inside & (rows < TAPS - 1), rows + (1 - TAPS), source >= 0
        final = _inputs_at(last + count, x, history, count, known, kept, STRIDE, CHANNELS, TAPS)
        midway = _inputs_at(
            last + snapshot_rows, x, history, count, known, kept, STRIDE, CHANNELS, TAPS
        )
        tl.debug_barrier()  # The target may be the source.
        to = histories + rows * CHANNELS + channels
        tl.store(to + target.to(tl.int64) * slot_size, final, kept)
        tl.store(to + snapshot.to(tl.int64) * slot_size, midway, kept & (snapshot >= 0))


@triton.jit
def _load_pieces(starts, mask, KEY_DIM: tl.constexpr):
    """Load a vector of `KEY_DIM` values from each of `starts`, as a tuple of [starts, `PIECE`]."""
    pieces = ()
    for first in tl.static_range(0, KEY_DIM, PIECE):
        dims = first + tl.arange(0, PIECE)[None, :]
        pieces += (tl.load(starts[:, None] + dims, mask[:, None] & (dims < KEY_DIM), other=0.0),)
    return pieces


@triton.jit
def _store_state(slot, state, values, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    for own in tl.static_range(len(state)):
        rows = values[:, None] + own
        for piece in tl.static_range(len(state[own])):
            dims = piece * PIECE + tl.arange(0, PIECE)[None, :]
            mask = (rows < VALUE_DIM) & (dims < KEY_DIM)
            tl.store(slot + rows * KEY_DIM + dims, state[own][piece], mask)


@triton.jit
def _load_token(
    mixed, gates, token, head, values, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, OWN_ROWS: tl.constexpr,
):  # fmt: skip
    """Return a token's query, key, values, decay and rate for one head."""
    at = mixed + token.to(tl.int64) * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
    of_query = at + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + tl.zeros_like(values)
    always = tl.full(values.shape, True, tl.int1)
    query = _load_pieces(of_query, always, KEY_DIM)
    key = _load_pieces(of_query + KEY_HEADS * KEY_DIM, always, KEY_DIM)
    of_values, own_values = at + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values, ()
    for own in tl.static_range(OWN_ROWS):
        own_values += (tl.load(of_values + own, values + own < VALUE_DIM, other=0.0),)
    pair = gates + 2 * (token * VALUE_HEADS + head)
    return query, key, own_values, tl.load(pair), tl.load(pair + 1)


@triton.jit
def _dot(left, right):
    products = left[0] * right[0]
    for piece in tl.static_range(1, len(left)):
        products = tl.fma(left[piece], right[piece], products)
    return tl.sum(products, axis=1)


@triton.jit
def _updated(rows, key, value, decay, rate):
    """Apply the delta rule to some rows of the state."""
    change, pieces = rate * (value - decay * _dot(rows, key)), ()
    for piece in tl.static_range(len(rows)):
        pieces += (tl.fma(change[:, None], key[piece], decay * rows[piece]),)
    return pieces


@triton.jit
def recur(
    out, mixed, gates, states, sequences, sequence_count, query_scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, LINES: tl.constexpr, OWN_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (blocks of the state's rows, value heads, sequences). Programs loop over the rest.

    The state stays in registers, as tiles of [`LINES`, `PIECE`]. The eight threads of a line have
    `OWN_ROWS` whole rows, so sums are mostly within a thread, and a loaded key serves several.
    """
    head = tl.program_id(1)
    values = (tl.program_id(0) * LINES + tl.arange(0, LINES)) * OWN_ROWS
    first_slot, slot_size = states + head * VALUE_DIM * KEY_DIM, VALUE_HEADS * VALUE_DIM * KEY_DIM
    pdl_wait(USE_PDL)
    for sequence in range(tl.program_id(2), tl.load(sequence_count), tl.num_programs(2)):
        row, count, _, _ = record(sequences, 2 * sequence)
        source, target, snapshot, snapshot_rows = record(sequences, 2 * sequence + 1)
        end, state = row + count, ()
        for own in tl.static_range(OWN_ROWS):
            starts = first_slot + source.to(tl.int64) * slot_size + (values + own) * KEY_DIM
            state += (_load_pieces(starts, (values + own < VALUE_DIM) & (source >= 0), KEY_DIM),)
        following = _load_token(
            mixed, gates, row, head, values, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, OWN_ROWS
        )
        for token in range(row, end):
            query, key, own_values, decay, rate = following
            following = _load_token(
                mixed, gates, tl.minimum(token + 1, end - 1), head, values,
                KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, OWN_ROWS,
            )  # fmt: skip
            at, updated = out + (token * VALUE_HEADS + head).to(tl.int64) * VALUE_DIM + values, ()
            for own in tl.static_range(OWN_ROWS):
                updated += (_updated(state[own], key, own_values[own], decay, rate),)
            state = updated
            for own in tl.static_range(OWN_ROWS):
                tl.store(at + own, _dot(state[own], query) * query_scale, values + own < VALUE_DIM)
            if token + 1 == row + snapshot_rows:
                slot = first_slot + snapshot.to(tl.int64) * slot_size
                _store_state(slot, state, values, KEY_DIM, VALUE_DIM)
        slot = first_slot + target.to(tl.int64) * slot_size
        _store_state(slot, state, values, KEY_DIM, VALUE_DIM)


@triton.jit
def gated_norm(
    x, z, weight, row_count, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    SOME: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Turn each head of `x` into `norm(x) * silu(z)`. Grid: (rows, groups of `SOME` heads)."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None]
    inside, columns = (heads < HEADS) & (dims < DIM), heads * DIM + dims
    live = inside & (row < tl.load(row_count))
    scale = tl.load(weight + dims, dims < DIM).to(tl.float32)
    pdl_wait(USE_PDL)
    y = tl.load(x + row * (HEADS * DIM) + columns, live, other=0.0).to(tl.float32)
    gate = tl.load(z + row * STRIDE + columns, live, other=0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, axis=1) / DIM + eps)[:, None] * scale
    tl.store(x + row * (HEADS * DIM) + columns, y * gate * tl.sigmoid(gate), inside)
