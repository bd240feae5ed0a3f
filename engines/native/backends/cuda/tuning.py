"""Tile sizes for each size of batch. They were chosen on Hopper cards; nothing is autotuned."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from triton import next_power_of_2

from engines.native.backends.cuda.card import Card
from engines.native.weights.layers import AttentionSpec

DECODE_ROWS = 16
_TILE_VALUES = 2**14
"""An attention tile's sums stay in registers up to this many rows times head_dim."""
_KEY_BYTES = 2**15
"""A block of keys takes at most this much shared memory, and so does its block of values."""
_HOPPER_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Tuning:
    """The defaults are for a decode batch."""

    card: Card
    deterministic: bool
    """Every sum then has one order, which no other field changes but `shrink_span`."""
    tile_rows: int = 16
    shrink_span: int = 1024
    shrink_step: int = 128
    shrink_warps: int = 2
    shrink_stages: int = 4
    gate_columns: int = 128
    gate_blocks: int = 4
    gate_stages: int = 3
    gate_warps: int = 4
    rope_warps: int = 4
    expand_columns: int = 64
    decode_stages: int = 3
    prefill_rows: int = 0
    """With 0, the decode kernel does the prefills too, which saves a launch."""
    prefill_stages: int = 5
    spare_programs: int = 64
    use_pdl: bool = True
    cublas: bool = True
    """If this is false, our own GEMM runs, which is faster for few rows and never splits a sum."""

    @property
    def launch(self) -> dict[str, Any]:
        """The options that every kernel is launched with.

        Programmatic dependent launch hides a launch behind the previous kernel. The compiler may
        not fuse a product with a sum, since where it does so differs from one kernel to the next.
        """
        options = {"USE_PDL": self.use_pdl, "enable_fp_fusion": False}
        return options | {"launch_pdl": True} if self.use_pdl else options


_FEW_ROWS = {
    "shrink_span": 512,
    "shrink_step": 256,
    "shrink_warps": 4,
    "shrink_stages": 3,
    "gate_blocks": 1,
    "decode_stages": 5,
}
# With many adapters, each has only a few rows of a decode batch.
_SHORT_TILES = {"tile_rows": 8, "gate_warps": 2, "rope_warps": 2}
_PREFILL = {
    "tile_rows": 32,
    "shrink_stages": 3,
    "gate_columns": 64,
    "gate_blocks": 8,
    "prefill_rows": 128,
    "use_pdl": False,
}
# float32 gets no tensor cores, and small tiles then keep the code small.
_FLOAT32 = {
    "shrink_span": 512,
    "shrink_step": 32,
    "shrink_warps": 4,
    "shrink_stages": 3,
    "gate_columns": 32,
    "expand_columns": 32,
    "decode_stages": 1,
}


def tune(rows: int, card: Card, deterministic: bool, float32: bool = False) -> Tuning:
    changes: dict[str, Any] = {}
    if float32:
        changes |= _FLOAT32
    elif rows < 8:
        changes |= _FEW_ROWS
    elif rows <= 128:
        changes |= _SHORT_TILES
    elif rows > 256:
        changes |= _PREFILL
    if deterministic and not float32:
        changes["shrink_span"] = Tuning.shrink_span
    if not card.hopper:
        changes["use_pdl"] = False
    tuned_here = card.hopper and not float32
    cublas = rows > 64 or not (deterministic or tuned_here)
    tuning = Tuning(card, deterministic, cublas=cublas, **changes)
    if card.shared_bytes < _HOPPER_SHARED_BYTES:
        return replace(tuning, prefill_rows=tuning.prefill_rows // 2, prefill_stages=3)
    return tuning


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    """Each row is one query head at one position."""
    width: int
    keys: int
    """The kernel reads this many keys at a time. It divides the size of a page."""
    stages: int
    warps: int
    registers: int | None = None
    """A thread may have at most this many."""


def padded_head_dim(spec: AttentionSpec) -> int:
    return max(16, int(next_power_of_2(spec.head_dim)))


def tile_positions(rows: int, specs: Iterable[AttentionSpec]) -> int:
    """Return the positions in a tile of at most `rows`. All layers read the same tables."""
    return min(
        max(min(rows, _TILE_VALUES // padded_head_dim(spec)) // spec.group, 1) for spec in specs
    )


def tune_attention(
    spec: AttentionSpec, positions: int, stages: int, page_size: int, itemsize: int, card: Card
) -> AttentionTile:
    """`itemsize` is that of the queries."""
    width = padded_head_dim(spec)
    rows = max(16, next_power_of_2(positions * spec.group))
    keys = min(page_size, _KEY_BYTES // (width * itemsize))
    if rows == width == 128:
        # Two such programs just fit on a multiprocessor, and one's dots hide the other's softmax.
        return AttentionTile(rows, width, keys, stages=2, warps=8, registers=128)
    if width == 256 and itemsize == 2 and card.shared_bytes >= _HOPPER_SHARED_BYTES:
        return AttentionTile(rows, width, keys, stages=3, warps=4)
    return AttentionTile(
        rows=rows,
        width=width,
        keys=keys,
        # Wide heads leave shared memory for only one block of keys in flight.
        stages=stages if width <= 128 else 1,
        warps=8 if rows * width >= _TILE_VALUES else 4,
    )
