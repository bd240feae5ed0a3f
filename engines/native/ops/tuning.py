"""Tile sizes for a batch of so many rows. Chosen on an H200; nothing is tuned while serving."""

from dataclasses import dataclass, replace

MAX_SPLITS = 16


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
    attention_stages: int = 5
    attention_splits: int = 1
    spare_lanes: int = 32
    always_lora: bool = False
    gate_blocks: int = 4
    gate_stages: int = 3
    gate_registers: int = 0
    side_stream: int = 2
    early_launch: bool = False


def tune(rows: int, kv_heads: int, deterministic: bool, hopper: bool, wide: bool = False) -> Tuning:
    """`wide` is float32, which gets no tensor cores: small tiles then keep the code small."""
    tuning = Tuning(early_launch=hopper and False)
    if deterministic:  # one setting for every batch, so that every sum keeps its order
        tuning = replace(tuning, attention_rows=64, attention_stages=3, always_lora=True)
    elif rows > 256:
        tuning = replace(tuning, tile_rows=32, attention_rows=64, attention_stages=3)
    else:
        splits = max(1, min(MAX_SPLITS, 256 // (rows * kv_heads)))
        tuning = replace(tuning, attention_splits=splits, gate_blocks=1 if rows < 8 else 4)
    if wide:
        return replace(
            tuning,
            tile_rows=16,
            attention_rows=16,
            attention_stages=1,
            shrink_step=32,
            gate_columns=32,
            expand_columns=32,
        )
    return tuning
