"""Replaces the two parts of TRL 1.20's asynchronous GRPO trainer that need a GPU.

One is its attention, which calls FlashAttention. The other looks up the GPU's peak speed, for a
metric. Neither has anything to do with the server.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from trl.trainer import async_grpo_trainer


def attend(module, query, key, value, attention_mask, *, scaling, **tree):
    """Attend over samples that TRL has packed into a tree, in which they share their prefixes.

    The tree is cut into segments. Each has a path, which lists the positions of its ancestors'
    tokens and then its own. Sliding windows and soft caps are not applied; SmolLM2 has neither.
    """
    length = query.shape[2]
    visible = torch.zeros(length, length, dtype=torch.bool)
    segments = pairwise(tree["tree_cu_seqlens_q"].tolist())
    paths = pairwise(tree["tree_cu_seqlens_k"].tolist())
    for (start, end), (first, last) in zip(segments, paths, strict=True):
        visible[start:end, tree["tree_kv_index"][first:last]] = True
    # Ancestors are packed before their descendants, so the causal mask is the usual triangle.
    output = F.scaled_dot_product_attention(
        query, key, value, attn_mask=visible.tril(), scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


def install() -> None:
    """Call this before the trainer is built."""
    async_grpo_trainer.tree_attention = attend
    async_grpo_trainer.get_peak_flops_per_device = lambda accelerator, dtype: None
