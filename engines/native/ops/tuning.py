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
    gate_blocks: int = 4
    gate_warps: int = 4
    gate_stages: int = 3
    expand_columns: int = 64
    expand_warps: int = 4
    expand_stages: int = 1
    attention_rows: int = 16
    attention_warps: int = 4
    attention_stages: int = 5
    attention_splits: int = 1
    spare_lanes: int = 32
    always_lora: bool = False
    side_stream: int = 2
    early_launch: bool = False


FEW = Tuning(gate_blocks=1)
DECODING = Tuning()
PROMPTS = Tuning(tile_rows=32, attention_rows=64, attention_stages=3)


def tune(rows: int, kv_heads: int, deterministic: bool, hopper: bool, wide: bool = False) -> Tuning:
    """`wide` is float32, which gets no tensor cores: small tiles then keep the code small."""
    if deterministic:  # one setting for every batch, so that every sum keeps its order
        tuning = replace(
            DECODING, attention_rows=64, attention_warps=4, attention_stages=3, always_lora=True
        )
    elif rows > 256:
        tuning = PROMPTS
    else:
        splits = max(1, min(MAX_SPLITS, 256 // (rows * kv_heads)))
        tuning = replace(FEW if rows < 8 else DECODING, attention_splits=splits)
    if wide:
        tuning = Tuning(
            shrink_step=32,
            gate_columns=32,
            expand_columns=32,
            attention_stages=1,
            attention_splits=tuning.attention_splits,
            always_lora=deterministic,
            early_launch=tuning.early_launch,
        )
    return tuning if hopper else replace(tuning, early_launch=False)
