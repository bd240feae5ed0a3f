"""Gives each sequence of a hybrid model a slot for its recurrent state, beside its KV pages.

State is never copied. Sequences share a slot as they share a page, and one that is about to change
a shared slot reads from that one and writes to a new one.

A state stands for one exact position, so cached pages are of use only up to a *snapshot*: a slot
that holds the state at the end of a page, under that page's hash. A prompt leaves one at its last
full page, where a chat's next turn will find it. If its pages were cached further than any
snapshot, it leaves one there first, since other prompts evidently begin the same way.
"""

from dataclasses import dataclass

from engines.native.scheduling.kv_manager import KVManager
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.sequence import Chunk, ScheduledBatch, Sequence
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots


@dataclass(slots=True)
class _Held:
    slot: int
    source: int = NO_SLOT
    """If its state is still in another slot, it holds that one too until its next pass."""
    snapshots: tuple[int, ...] = ()
    """It is to leave snapshots at these positions."""


class StateManager(KVManager):
    chunks_chain = True

    def __init__(self, pool: PagePool, states: PagePool, rope_boundary: int | None) -> None:
        """`states` has a page for each slot."""
        super().__init__(pool, rope_boundary)
        self._states = states
        self._held: dict[Sequence, _Held] = {}

    @property
    def state_usage(self) -> float:
        return 1 - self._states.free / self._states.pages

    def allocate(self, sequence: Sequence, batch: ScheduledBatch, *, spare: int = 0) -> bool:
        states, size = self._states, self.pool.page_size
        matched = len(super()._cached_pages(sequence)) * size
        if not states.free or not super().allocate(sequence, batch, spare=spare):
            return False
        last_page = (sequence.num_tokens - 1) // size * size
        held = self._held[sequence] = _Held(NO_SLOT, snapshots=(matched, last_page))
        if pages := sequence.num_cached_pages:
            snapshot = states.find(sequence.page_hash(pages - 1, size))
            assert snapshot is not None
            states.share([snapshot])
            held.source = snapshot
        held.slot = states.take()
        return True

    def make_writable(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        held = self._held[sequence]
        if self._states.ref_count(held.slot) > 1:
            if not self._states.free:
                return False
            held.source, held.slot = held.slot, self._states.take()
        return super().make_writable(sequence, batch)

    def fork(self, leader: Sequence, batch: ScheduledBatch) -> list[Sequence]:
        forks, slot = super().fork(leader, batch), self._held[leader].slot
        for fork in forks:
            self._states.share([slot])
            self._held[fork] = _Held(slot)
        return forks

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if held := self._held.pop(sequence, None):
            self._states.release([slot for slot in (held.slot, held.source) if slot != NO_SLOT])

    def end_pass(self, batch: ScheduledBatch) -> None:
        """Give each chunk its slots.

        The chunks of a pass run side by side. So a slot that one reads is let go only now, and a
        snapshot that one writes is offered only now.
        """
        done: list[int] = []
        for chunk in batch.chunks:
            held = self._held[chunk.sequence]
            source = held.slot if chunk.start else NO_SLOT
            if held.source != NO_SLOT:
                source, held.source = held.source, NO_SLOT
                done.append(source)
            chunk.state = StateSlots(source, held.slot, *self._take_snapshot(chunk, held))
            if chunk.state.snapshot != NO_SLOT:
                done.append(chunk.state.snapshot)
        self._states.release(done)

    def _take_snapshot(self, chunk: Chunk, held: _Held) -> tuple[int, int]:
        """Return a slot for the chunk's snapshot and its rows before that, if it is to have one."""
        states, size = self._states, self.pool.page_size
        for position in held.snapshots:
            if chunk.start < position <= chunk.end and states.free:
                page_hash = chunk.sequence.page_hash(position // size - 1, size)
                if states.find(page_hash) is None:
                    states.cache_page(slot := states.take(), page_hash)
                    return slot, position - chunk.start
        return NO_SLOT, 0

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        states, pages = self._states, super()._cached_pages(sequence)
        while pages:
            snapshot = states.find(sequence.page_hash(len(pages) - 1, self.pool.page_size))
            # An idle snapshot counts as free, but the sequence needs a slot beside it.
            if snapshot is not None and (states.ref_count(snapshot) or states.free > 1):
                break
            pages.pop()
        return pages
