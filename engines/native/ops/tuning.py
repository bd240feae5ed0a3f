"""Tile sizes for a batch of so many rows. Chosen on an H200; nothing is tuned while serving."""

from dataclasses import dataclass, replace

MAX_SPLITS = 8


@dataclass(frozen=True)
class Tuning:
    tile_rows: int = 16
    shrink_span: int = 512
    shrink_step: int = 256
    shrink_warps: int = 4
    shrink_stages: int = 3
    gate_columns: int = 128
    gate_warps: int = 4
    expand_columns: int = 64
    expand_warps: int = 4
    expand_stages: int = 1
    attention_rows: int = 16
    attention_warps: int = 4
    attention_stages: int = 3
    attention_splits: int = 1
    spare_lanes: int = 32
    always_lora: bool = False
    side_stream: bool = True
    early_launch: bool = False


def tune(rows: int, kv_heads: int, deterministic: bool, hopper: bool) -> Tuning:
    common = Tuning(early_launch=hopper)
    if deterministic:  # one setting for every batch, so that every sum keeps its order
        return replace(common, attention_rows=64, always_lora=True)
    if rows > 256:
        return replace(common, tile_rows=32, attention_rows=64)
    return replace(common, attention_splits=max(1, min(MAX_SPLITS, 256 // (rows * kv_heads))))
