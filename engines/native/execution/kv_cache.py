"""The paged KV cache's memory. `scheduling/pages.py` decides who uses which page."""

from array import array
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from engines.native.execution.kv_layout import KVLayout, Place
from engines.native.execution.state_cache import StateCache
from engines.native.weights.fp8 import FP8, FP8_MAX
from engines.native.weights.layers import Attention

KVScales = dict[int, tuple[float, float]]
"""For each layer of an FP8 cache, this gives the scale of its keys and that of its values."""


def indexable(cache: Tensor) -> Tensor:
    """View FP8 as bytes, since PyTorch's indexed copies do not take it."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


class KVCache:
    """A page has the same number in every layer of a group, though those can differ in shape."""

    def __init__(
        self,
        attentions: list[Attention],
        like: Tensor,
        pages: int,
        page_size: int,
        max_length: int,
        fp8_scales: KVScales | None = None,
        recurrent: StateCache | None = None,
        layout: KVLayout | None = None,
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
        self.layout = layout or KVLayout.plain(attentions)
        self._stacks: list[Tensor] = []
        """Each is [lanes, pages, values], so that one op copies a page in many layers."""
        self.layers: dict[int, Tensor] = {}
        """Each is [2, KV heads, slots, head_dim], with the keys before the values.

        If its group has several `parts`, a page's slots begin at `page * parts * page_size`.
        """
        if self.layout.places:
            self._lay_out_lanes(like, self.layout.places)
        else:
            self._lay_out_by_shape(like)

    def in_every_group(self, pages: Iterable[int]) -> "array[int]":
        """Return a page table for trials, which run one layer at a time and so can reuse pages."""
        return array("i", [page for page in pages for _ in range(self.layout.groups)])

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
            pages = indexable(stack)
            # Copying a few pages at a time bounds the temporary memory.
            for some_sources, some_targets in zip(
                sources.split(16), targets.split(16), strict=True
            ):
                pages.index_copy_(1, some_targets, pages.index_select(1, some_sources))

    def _lay_out_by_shape(self, like: Tensor) -> None:
        by_shape = defaultdict(list)
        for kv_layer, shape in self.layout.shapes.items():
            by_shape[shape].append(kv_layer)
        for (heads, head_dim), kv_layers in by_shape.items():
            stack = like.new_empty(len(kv_layers), 2, heads, self.slots, head_dim, dtype=self.dtype)
            self.layers.update(zip(kv_layers, stack, strict=True))
            self._stacks.append(stack.view(-1, self.pages, self.page_size * head_dim))

    def _lay_out_lanes(self, like: Tensor, places: dict[int, Place]) -> None:
        lanes, page = self.layout.lanes, self.page_size * self.layout.lane_width
        lane = self.pages * page
        # A layer's view begins at its part of the first page, so the last one needs room to end in.
        memory = like.new_empty(lanes * lane + page, dtype=self.dtype)
        self._stacks.append(memory[: lanes * lane].view(lanes, self.pages, page))
        for kv_layer, (heads, head_dim) in self.layout.shapes.items():
            place = places[kv_layer]
            start = place.first_lane * lane + place.part * self.page_size * head_dim
            self.layers[kv_layer] = memory[start:][: 2 * heads * lane].view(2, heads, -1, head_dim)
