"""The GPU memory that holds adapters."""

from collections.abc import Iterable

from engines.native.lora.allocator import Allocator, Move
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, table_size
from engines.native.weights.layers import Weights

_STAGING_BYTES = 16 * 2**20
"""An adapter that slides by less than this goes through a temporary tensor of this size."""


class Arena:
    """Adapters side by side in one tensor whose address CUDA graphs can keep.

    The tensor starts with an empty table, which stands for the base model.
    """

    def __init__(self, base: Weights, budget: int) -> None:
        like = base.embedding
        first = table_size(base.spec, like.dtype)
        self.memory = like.new_zeros(first + budget // like.itemsize)
        self._allocator = Allocator[PlacedAdapter](first, len(self.memory))

    def in_the_way(
        self, packed: PackedAdapter, idle: Iterable[PlacedAdapter]
    ) -> list[PlacedAdapter]:
        """Return those of `idle` to free first, so that claiming a place moves little."""
        return self._allocator.in_the_way(len(packed.data), idle)

    def claim(self, packed: PackedAdapter) -> tuple[PlacedAdapter, list[Move[PlacedAdapter]]]:
        """Reserve a place. The caller must `slide` the returned moves in order, then fill it."""
        placed = PlacedAdapter(packed, self.memory)
        moves = self._allocator.allocate(placed, len(packed.data))
        placed.offset = self._allocator.extents[placed].start
        return placed, moves

    def slide(self, move: Move[PlacedAdapter]) -> None:
        """Copy an adapter down to its new place, on the current stream."""
        # A piece that is no longer than the distance does not overlap its own target.
        distance = move.source - move.target
        piece = max(distance, _STAGING_BYTES // self.memory.itemsize)
        sources = self.memory[move.source :][: move.size].split(piece)
        targets = self.memory[move.target :][: move.size].split(piece)
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source if len(source) <= distance else source.clone())
        move.key.moved(move.target)

    def put(self, packed: PackedAdapter) -> PlacedAdapter:
        """Claim a place and copy the adapter there, on the current stream."""
        placed, moves = self.claim(packed)
        for move in moves:
            self.slide(move)
        self.memory[placed.offset :][: len(packed.data)].copy_(packed.data)
        return placed

    def free(self, placed: PlacedAdapter) -> None:
        self._allocator.free(placed)
