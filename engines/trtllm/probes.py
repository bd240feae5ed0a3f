"""These start-up checks find features that some builds of a release silently ignore."""

import asyncio
import operator
from collections import Counter
from dataclasses import replace
from pathlib import Path

from engines.trtllm.capacity import Capacity
from engines.trtllm.executor import Executor, Lora
from engines.trtllm.normalise import write_probe

_BLOCKS = ("self_attn", "mlp")
IDS_USED = len(_BLOCKS)
_TRIALS = 8


async def honours_seeds(executor: Executor) -> bool:
    """Return whether equal seeds draw equal tokens in one batch.

    Some 1.3 builds seed only the first row of a batch. Unseeded rows agree by chance once in 4,096.
    Seeded ones can differ through rounding, so a majority is enough. Half is not, because with
    --max-num-seqs 2 that many are the first row.
    """
    params = {"max_tokens": 6, "temperature": 100.0, "top_k": 4, "top_p": 1.0, "seed": 1}
    draws = await asyncio.gather(*(executor.complete([11], params) for _ in range(_TRIALS)))
    return max(Counter(map(tuple, draws)).values()) > _TRIALS // 2


async def without_skipped(executor: Executor, capacity: Capacity, folder: Path) -> Capacity:
    """Return `capacity` without the blocks on which the executor ignores adapters.

    Mistral's MLP is one such block. Each block is tried with a strong adapter. Rounding alone can
    change a token, so the adapter must change the next token of at least half of the prompts.
    """
    base = await _next_tokens(executor, None)
    applied: set[str] = set()
    for number, block in enumerate(_BLOCKS, start=1):
        if projections := {name for name in capacity.projections if name.startswith(block)}:
            lora = Lora(number, folder / f"probe-{block}")
            await asyncio.to_thread(write_probe, projections, lora.folder, capacity)
            adapted = await _next_tokens(executor, lora)
            if sum(map(operator.ne, base, adapted)) >= _TRIALS // 2:
                applied |= projections
    skipped = dict.fromkeys(capacity.projections - applied, "the start-up check saw it skipped")
    left_out = {**capacity.left_out, **skipped}
    return replace(capacity, projections=frozenset(applied), left_out=left_out)


async def _next_tokens(executor: Executor, lora: Lora | None) -> list[list[int]]:
    prompts = ([20 + trial, 40 + trial, 60 + trial, 80 + trial] for trial in range(_TRIALS))
    return await asyncio.gather(*(executor.complete(p, {"max_tokens": 1}, lora) for p in prompts))
