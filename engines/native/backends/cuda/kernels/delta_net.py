"""The gated delta rule on tensor cores. `weights/delta_net.py` has the rule for one token.

Tokens are taken in blocks, which lie at fixed positions. Let `S` be the state before a block,
`D[t]` the decay from there to its token `t`, and `u[t]` what that token adds along its key. Then

    u[t] = rate[t] * (v[t] - D[t] * S @ k[t] - sum(D[t] / D[j] * (k[t] @ k[j]) * u[j] for j < t))
    output[t] = D[t] * S @ q[t] + sum(D[t] / D[j] * (q[t] @ k[j]) * u[j] for j <= t)

The first is a triangular system that does not depend on `S`, so `solve` inverts it for all blocks
at once. `recur` then carries `S` from block to block.

An unfinished block is computed again when it has more tokens. No token depends on later ones, so it
gets the same bits in decode as in a prefill, however that is chunked.
"""

import triton
import triton.language as tl

from engines.native.backends.cuda.kernels.common import pdl_wait, record
from engines.native.backends.cuda.kernels.convolution import TOKENS
from engines.native.weights import delta_net

NORM_EPS = tl.constexpr(delta_net.NORM_EPS)
LEVELS = tl.constexpr(TOKENS.value.bit_length() - 1)


@triton.jit
def _inverse_length(x):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, axis=1) + NORM_EPS)


@triton.jit
def _inverse(lower, PRECISION: tl.constexpr):
    """Invert the identity plus a strictly lower triangle, by doubling the inverted squares."""
    rows, columns = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        product = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def solve(
    matrices, factors, mixed, decay, dt_bias, blocks, block_count, query_scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (value heads, blocks). Each gets two `matrices` and four vectors of `factors`.

    The factors also scale the keys and the queries to length 1.
    """
    pdl_wait(USE_PDL)
    head, block, tokens = tl.program_id(0), tl.program_id(1), tl.arange(0, TOKENS)
    if block >= tl.load(block_count):
        return
    _, _, count, _ = record(blocks, block)
    rows, dims = mixed + (block.to(tl.int64) * TOKENS + tokens) * WIDTH, tl.arange(0, KEYS)[None, :]
    live = tokens < count
    at = rows[:, None] + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dims
    q = tl.load(at, live[:, None] & (dims < KEY_DIM), other=0.0)
    k = tl.load(at + KEY_HEADS * KEY_DIM, live[:, None] & (dims < KEY_DIM), other=0.0)
    of_b = rows + (WIDTH - 2 * VALUE_HEADS) + head
    rates = tl.sigmoid(tl.load(of_b, live, other=0.0).to(tl.float32))
    steps = tl.load(of_b + VALUE_HEADS, live, other=0.0) + tl.load(dt_bias + head)
    softplus = tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps)))
    logs = tl.cumsum(tl.load(decay + head) * softplus, 0)
    q_scales, k_scales = _inverse_length(q) * query_scale, _inverse_length(k)

    behind = tokens[:, None] - tokens[None, :]
    decays = tl.where(behind >= 0, tl.exp(logs[:, None] - logs[None, :]), 0.0) * k_scales[None, :]
    overlaps = tl.dot(k, k.T, input_precision="ieee") * decays * (rates * k_scales)[:, None]
    PRECISION: tl.constexpr = "ieee" if k.dtype == tl.float32 else "tf32"
    inverse = _inverse(tl.where(behind > 0, overlaps, 0.0), PRECISION)
    scores = tl.dot(q, k.T, input_precision="ieee") * decays * q_scales[:, None]
    place = block * VALUE_HEADS + head
    to = matrices + (2 * place * TOKENS + tokens[:, None]) * TOKENS + tokens[None, :]
    tl.store(to, inverse * rates[None, :])
    tl.store(to + TOKENS * TOKENS, scores)

    last, finished = tl.sum(tl.where(tokens == TOKENS - 1, logs, 0.0)), count == TOKENS
    vectors = factors + 4 * place * TOKENS + tokens
    tl.store(vectors, tl.exp(logs) * k_scales)
    tl.store(vectors + TOKENS, tl.exp(logs) * q_scales)
    # An unfinished block leaves the state as it is.
    tl.store(vectors + 2 * TOKENS, tl.where(finished, tl.exp(last - logs) * k_scales, 0.0))
    tl.store(vectors + 3 * TOKENS, tl.where(finished, tl.exp(last), 1.0))


@triton.jit
def recur(
    out, states, mixed, matrices, factors, sequences, sequence_count,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    STAGES: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Grid: (parts of `VALUES` values, value heads, sequences). Programs loop over the rest."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    head, tokens, dims = tl.program_id(1), tl.arange(0, TOKENS), tl.arange(0, KEYS)[None, :]
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[:, None]
    of_queries, of_values = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM + values
    own, slot_size = states + of_values * KEY_DIM + dims, VALUE_HEADS * VALUE_DIM * KEY_DIM
    mask = (values < VALUE_DIM) & (dims < KEY_DIM)
    dtype: tl.constexpr = mixed.dtype.element_ty
    pdl_wait(USE_PDL)
    for sequence in range(tl.program_id(2), tl.load(sequence_count), tl.num_programs(2)):
        row, count, start, first_block = record(sequences, 2 * sequence)
        source, target, snapshot, snapshot_rows = record(sequences, 2 * sequence + 1)
        state = tl.load(own + source.to(tl.int64) * slot_size, mask & (source >= 0), other=0.0)
        for index in tl.range(tl.cdiv(start % TOKENS + count, TOKENS), num_stages=STAGES):
            block, first_row = first_block + index, -(start % TOKENS) + index * TOKENS
            rows, at = first_row + tokens, mixed + (block.to(tl.int64) * TOKENS + tokens) * WIDTH
            live = (rows < count)[:, None] & (dims < KEY_DIM)
            q = tl.load(at[:, None] + of_queries + dims, live, other=0.0)
            k = tl.load(at[:, None] + KEY_WIDTH + of_queries + dims, live, other=0.0)
            has_value = (rows < count)[None, :] & (values < VALUE_DIM)
            v = tl.load(at[None, :] + 2 * KEY_WIDTH + of_values, has_value, other=0.0)
            place = block * VALUE_HEADS + head
            square = matrices + (2 * place * TOKENS + tokens[:, None]) * TOKENS + tokens[None, :]
            inverse, scores = tl.load(square), tl.load(square + TOKENS * TOKENS)
            vectors = factors + 4 * place * TOKENS
            k_factors, q_factors = tl.load(vectors + tokens), tl.load(vectors + TOKENS + tokens)
            lasting, decay = tl.load(vectors + 2 * TOKENS + tokens), tl.load(vectors + 3 * TOKENS)

            narrow = state.to(dtype)
            errors = v - tl.dot(narrow, k.T, input_precision="ieee") * k_factors[None, :]
            updates = tl.dot(errors.to(dtype), inverse.T, input_precision="ieee")
            result = tl.dot(narrow, q.T, input_precision="ieee") * q_factors[None, :]
            result = tl.dot(updates.to(dtype), scores.T, result, input_precision="ieee")
            added = (updates * lasting[None, :]).to(dtype)
            state = tl.dot(added, k, state * decay, input_precision="ieee")
            to = out + (row + rows).to(tl.int64)[None, :] * (VALUE_HEADS * VALUE_DIM) + of_values
            tl.store(to, result, has_value & (rows >= 0)[None, :])
            if first_row + TOKENS == snapshot_rows:
                tl.store(own + snapshot.to(tl.int64) * slot_size, state, mask)
        if (source != target) | (start % TOKENS + count >= TOKENS):
            tl.store(own + target.to(tl.int64) * slot_size, state, mask)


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
