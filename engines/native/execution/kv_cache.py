"""The paged KV cache's memory. `scheduling/pages.py` decides who uses which page."""

from collections import defaultdict

import torch
from torch import Tensor

from engines.native.execution.state_cache import StateCache
from engines.native.weights.fp8 import FP8, FP8_MAX
from engines.native.weights.layers import Attention

KVScales = dict[int, tuple[float, float]]
"""For each layer of an FP8 cache, this gives the scale of its keys and that of its values."""


def _layer_shapes(attentions: list[Attention]) -> dict[int, tuple[int, int]]:
    """Return the (KV heads, head_dim) of each layer of the cache."""
    return {a.kv_layer: (a.spec.kv_heads, a.spec.head_dim) for a in attentions}


def values_per_token(attentions: list[Attention]) -> int:
    return sum(2 * heads * head_dim for heads, head_dim in _layer_shapes(attentions).values())


def indexable(cache: Tensor) -> Tensor:
    """View FP8 as bytes, since PyTorch's indexed copies do not take it."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


class KVCache:
    """A page has the same number in every layer, though the layers can differ in shape."""

    def __init__(
        self,
        attentions: list[Attention],
        like: Tensor,
        pages: int,
        page_size: int,
        max_length: int,
        fp8_scales: KVScales | None = None,
        recurrent: StateCache | None = None,
    ) -> None:
        """`like` gives the dtype and the device, and `max_length` bounds each sequence.

        With `fp8_scales` the cache holds FP8 instead. A layer that they leave out has scales of 1.
        `recurrent` is what a hybrid model's other layers keep instead of KV.
        """
        self.dtype = like.dtype if fp8_scales is None else FP8
        self._scales = fp8_scales or {}
        self.recurrent = recurrent
        self.attentions = attentions
        self.pages = pages
        self.page_size = page_size
        self.max_length = max_length
        self.slots = pages * page_size
        by_shape = defaultdict(list)
        for kv_layer, shape in _layer_shapes(attentions).items():
            by_shape[shape].append(kv_layer)
        # Layers of one shape lie in one tensor, so that one op copies a page in all of them.
        self._stacks = []
        self.layers: dict[int, Tensor] = {}
        """Each is [2, KV heads, slots, head_dim], with the keys before the values."""
        for (heads, head_dim), kv_layers in by_shape.items():
            size = len(kv_layers), 2, heads, self.slots, head_dim
            self._stacks.append(like.new_empty(size, dtype=self.dtype))
            self.layers.update(zip(kv_layers, self._stacks[-1], strict=True))

    def scales(self, kv_layer: int) -> tuple[float, float]:
        """Return what a layer's stored keys and values must be multiplied by."""
        return self._scales.get(kv_layer, (1.0, 1.0))

    def as_stored(self, x: Tensor, scale: float) -> Tensor:
        """Convert keys or values to the cache's dtype. FP8 saturates rather than overflows."""
        if self.dtype == FP8:
            x = (x.float() / scale).clamp(-FP8_MAX, FP8_MAX)
        return x.to(self.dtype)

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for stack in self._stacks:
            pages = indexable(stack).unflatten(3, (-1, self.page_size))
            # Copying a few pages at a time bounds the temporary memory.
            for some_sources, some_targets in zip(
                sources.split(16), targets.split(16), strict=True
            ):
                pages.index_copy_(3, some_targets, pages.index_select(3, some_sources))
