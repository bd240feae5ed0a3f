"""Start-up checks for what varies within a release, and fails silently where it fails."""

import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path

from engines.trtllm.capacity import Capacity
from engines.trtllm.executor import Executor, Lora
from engines.trtllm.normalise import write_probe

_BLOCKS = ("self_attn", "mlp")
IDS_USED = len(_BLOCKS)
_PROMPT = [11, 12, 13, 14]


async def honours_seeds(executor: Executor) -> bool:
    """Whether equal seeds draw equal tokens in one batch. Some 1.3 builds seed only its first row.

    Unseeded rows agree by chance once in 4,096. Seeded ones can differ through rounding, so half
    of them agreeing is enough.
    """
    params = {"max_tokens": 6, "temperature": 100.0, "top_k": 4, "top_p": 1.0, "seed": 1}
    draws = await asyncio.gather(*(executor.complete(_PROMPT, params) for _ in range(8)))
    return max(Counter(map(tuple, draws)).values()) >= 4


async def without_skipped(executor: Executor, capacity: Capacity, folder: Path) -> Capacity:
    """Take out each block on which a strong adapter changes nothing, such as Mistral's MLP."""
    params = {"max_tokens": 6}
    base = await executor.complete(_PROMPT, params)
    applied: set[str] = set()
    for number, block in enumerate(_BLOCKS, start=1):
        if projections := {name for name in capacity.projections if name.startswith(block)}:
            lora = Lora(number, folder / f"probe-{block}")
            await asyncio.to_thread(write_probe, projections, lora.folder, capacity)
            if await executor.complete(_PROMPT, params, lora) != base:
                applied |= projections
    return replace(capacity, projections=frozenset(applied))
