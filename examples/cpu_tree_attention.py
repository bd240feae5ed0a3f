"""Lets TRL's asynchronous GRPO trainer run without a GPU, for which it has only FlashAttention."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from transformers import AttentionInterface
from trl.trainer.async_grpo_trainer import TREE_ATTENTION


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
    """Call this after the trainer is built, since its constructor registers FlashAttention."""
    AttentionInterface.register(TREE_ATTENTION, attend)
