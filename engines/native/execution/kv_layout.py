"""Divides the KV cache's layers into groups that page separately, if sliding windows make that pay.

The memory is then a stack of *lanes*. A lane has the keys or the values of one head, for every
page, and is as wide as the widest head. A page is the same place in all lanes, and belongs to one
group at a time. Layers with narrower heads share their lanes, each with its part of every page.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from engines.native.scheduling.page_groups import ONE_GROUP, Windows, most_pages
from engines.native.weights.layers import Attention

_MOST_GROUPS = 16
"""More groups would leave fewer lanes unused, but each adds to every page table."""


class KVShape(NamedTuple):
    heads: int
    head_dim: int


class Place(NamedTuple):
    group: int
    first_lane: int
    part: int


@dataclass(frozen=True)
class KVLayout:
    shapes: dict[int, KVShape]
    """These are the layers of the cache."""
    windows: Windows = ONE_GROUP
    parts: tuple[int, ...] = (1,)
    """In each group, this many layers share a lane."""
    lanes: int = 0
    """Without lanes there is one group, and each layer has memory of its own."""
    places: dict[int, Place] | None = None

    @classmethod
    def plain(cls, attentions: list[Attention]) -> "KVLayout":
        return cls({a.kv_layer: KVShape(a.spec.kv_heads, a.spec.head_dim) for a in attentions})

    @property
    def groups(self) -> int:
        return len(self.windows)

    @property
    def lane_width(self) -> int:
        return max(shape.head_dim for shape in self.shapes.values())

    @property
    def values_per_token(self) -> int:
        """A page has this many values for each of its tokens."""
        own = sum(2 * heads * head_dim for heads, head_dim in self.shapes.values())
        return self.lanes * self.lane_width or own

    def group_of(self, kv_layer: int) -> int:
        return self.places[kv_layer].group if self.places else 0


def choose_layout(attentions: list[Attention], length: int, page_size: int, chunk: int) -> KVLayout:
    """Return the layout that best suits both a short sequence and one of `length` tokens."""
    plain = KVLayout.plain(attentions)
    if any(plain.lane_width % shape.head_dim for shape in plain.shapes.values()):
        return plain
    reach = dict.fromkeys(plain.shapes, 2)  # A sequence then always holds a page.
    for attention in attentions:  # Several can read one layer of the cache.
        reach[attention.kv_layer] = max(reach[attention.kv_layer], attention.spec.window or length)
    alike = defaultdict(list)
    for kv_layer, shape in plain.shapes.items():
        alike[reach[kv_layer] if reach[kv_layer] < length else None, shape].append(kv_layer)
    if all(window is None for window, _ in alike):
        return plain

    def cost(layout: KVLayout) -> tuple[int, int]:
        pages = math.prod(most_pages(n, layout.windows, page_size, chunk) for n in (1, length))
        return pages * layout.values_per_token**2, layout.groups

    least = max(2 * shape.heads for shape in plain.shapes.values())
    sizes = {
        2 * shape.heads * count
        for (_, shape), layers in alike.items()
        for count in range(1, len(layers) + 1)
    }
    grouped = (_in_lanes(plain, alike, lanes) for lanes in sorted(sizes) if lanes >= least)
    return min([plain, *(one for one in grouped if one.groups <= _MOST_GROUPS)], key=cost)


def _in_lanes(
    plain: KVLayout, alike: dict[tuple[int | None, KVShape], list[int]], lanes: int
) -> KVLayout:
    windows: list[int | None] = []
    parts, places = [], {}
    for (window, shape), layers in alike.items():
        sharing = plain.lane_width // shape.head_dim
        room = lanes // (2 * shape.heads) * sharing
        for first in range(0, len(layers), room):
            for index, kv_layer in enumerate(layers[first : first + room]):
                first_lane = index // sharing * 2 * shape.heads
                places[kv_layer] = Place(len(windows), first_lane, index % sharing)
            windows.append(window)
            parts.append(sharing)
    return KVLayout(plain.shapes, tuple(windows), tuple(parts), lanes, places)
