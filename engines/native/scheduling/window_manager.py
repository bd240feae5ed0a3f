"""Gives pages to the sequences of a model with sliding windows. `page_groups.py` has the layout.

A group with a window holds only the pages that the sequence's next pass can see or write. During a
prefill it takes a page ahead for each that it gives back, so the prompt needs no more than it was
admitted with. The pages that it gives back stay in the prefix cache until others need them. A
prompt can start from any position for which each group has the pages that it would see there.
"""

from array import array

from engines.native.scheduling.kv_manager import KVManager
from engines.native.scheduling.page_groups import NO_PAGE, Windows, first_visible_page, most_pages
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.sequence import ScheduledBatch, Sequence


class WindowManager(KVManager):
    def __init__(
        self, pool: PagePool, windows: Windows, chunk: int, rope_boundary: int | None
    ) -> None:
        """A pass computes at most `chunk` tokens of a sequence."""
        super().__init__(pool, rope_boundary)
        self._windows, self._groups, self._chunk = windows, len(windows), chunk
        self._sliding = [(group, window) for group, window in enumerate(windows) if window]
        self._advanced: list[Sequence] = []

    def pages_for(self, tokens: int) -> int:
        return most_pages(tokens, self._windows, self.pool.page_size, self._chunk)

    def uncached_tokens(self, sequence: Sequence) -> int:
        return sequence.num_tokens - self._cached_count(sequence) * self.pool.page_size

    def allocate(self, sequence: Sequence, batch: ScheduledBatch, *, spare: int = 0) -> bool:
        pool, count = self.pool, self._cached_count(sequence)
        start, length = count * pool.page_size, pool.needed(sequence.num_tokens)
        cached: dict[int, int] = {}
        missing: list[int] = []
        for group, window in enumerate(self._windows):
            for index in range(first_visible_page(start, window, pool.page_size), count):
                page = pool.find(self._hash(sequence, index, group))
                assert page is not None
                cached[index * self._groups + group] = page
            end = self._frontier(sequence, start, window)
            missing += range(count * self._groups + group, end * self._groups, self._groups)
        idle = sum(not pool.ref_count(page) for page in cached.values())
        if len(missing) + idle + spare * self._groups > pool.free:
            return False
        pool.share(cached.values())
        sequence.page_table = array("i", [NO_PAGE]) * (length * self._groups)
        for entry, page in (cached | {entry: pool.take() for entry in missing}).items():
            sequence.page_table[entry] = page
        self._begin(sequence, count, batch)
        return True

    def writable_tokens(self, sequence: Sequence) -> int:
        size, start = self.pool.page_size, sequence.num_computed_tokens
        end = min(start + self._chunk, sequence.num_tokens)
        for index in range(start // size, self.pool.needed(end)):
            if NO_PAGE in self._pages_at(sequence, index):
                return max(index * size - start, 0)
        return end - start

    def make_writable(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        pool, index = self.pool, sequence.num_computed_tokens // self.pool.page_size
        pages = self._pages_at(sequence, index) or [NO_PAGE] * self._groups
        wanted = [g for g, page in enumerate(pages) if page == NO_PAGE or pool.ref_count(page) > 1]
        if not wanted:
            return True
        if len(wanted) > pool.free:
            return False
        for group in wanted:
            shared, pages[group] = pages[group], pool.take()
            if shared != NO_PAGE:
                batch.copies.setdefault(sequence, []).append((shared, pages[group]))
                pool.release([shared])
        sequence.page_table[index * self._groups : (index + 1) * self._groups] = array("i", pages)
        self.shares.recount(sequence)
        return True

    def begin_pass(self) -> None:
        """Move the windows of the previous pass's sequences. The runner has read their tables."""
        for sequence in self._advanced:
            if sequence.page_table:
                in_prefill = sequence is sequence.seq_group.prefilling
                gave = self._give_back(sequence)
                if (in_prefill and self._take_ahead(sequence)) or gave:
                    self.shares.recount(sequence)
        self._advanced = []

    def end_pass(self, batch: ScheduledBatch) -> None:
        self._advanced = [s for c in batch.chunks for s in c.sampled_seqs or [c.sequence]]

    def _give_back(self, sequence: Sequence) -> bool:
        table, position, passed = sequence.page_table, sequence.num_computed_tokens, []
        for group, window in self._sliding:
            visible = first_visible_page(position, window, self.pool.page_size)
            entry = (visible - 1) * self._groups + group
            while entry >= 0 and table[entry] != NO_PAGE:
                passed.append((entry, table[entry]))
                table[entry], entry = NO_PAGE, entry - self._groups
        # The pool evicts from the end of this list, and the earliest pages are of least use.
        self.pool.release([page for _, page in sorted(passed, reverse=True)])
        return bool(passed)

    def _take_ahead(self, sequence: Sequence) -> bool:
        """If the pages that it gave back were shared, too few may be free."""
        pool, table, start = self.pool, sequence.page_table, sequence.num_computed_tokens
        entries = sorted(
            index * self._groups + group
            for group, window in self._sliding
            for index in range(start // pool.page_size, self._frontier(sequence, start, window))
        )
        lacking = [entry for entry in entries if table[entry] == NO_PAGE][: pool.free]
        for entry in lacking:
            table[entry] = pool.take()
        return bool(lacking)

    def _frontier(self, sequence: Sequence, position: int, window: int | None) -> int:
        """Return the end of the pages that a group holds while its prefill is at `position`."""
        size, tokens = self.pool.page_size, sequence.num_tokens
        held = most_pages(tokens, (window,), size, self._chunk)
        return min(first_visible_page(position, window, size) + held, self.pool.needed(tokens))

    def _cache_page(self, sequence: Sequence, index: int) -> None:
        for group, page in enumerate(self._pages_at(sequence, index)):
            if page != NO_PAGE:
                self.pool.cache_page(page, self._hash(sequence, index, group))

    def _cached_count(self, sequence: Sequence) -> int:
        """Return how many of its first pages need not be computed."""
        count, size = self._reusable_pages(sequence), self.pool.page_size

        def lacks(index: int, group: int) -> bool:
            return self.pool.find(self._hash(sequence, index, group)) is None

        for group, window in enumerate(self._windows):
            if not window:
                count = next((index for index in range(count) if lacks(index, group)), count)
        for index in reversed(range(count)):
            start = count * size
            seeing = [g for g, w in self._sliding if index >= first_visible_page(start, w, size)]
            if not seeing:
                break
            if any(lacks(index, group) for group in seeing):
                count = index
        return count

    def _pages_at(self, sequence: Sequence, index: int) -> list[int]:
        return sequence.page_table[index * self._groups : (index + 1) * self._groups].tolist()

    def _hash(self, sequence: Sequence, index: int, group: int) -> bytes:
        return sequence.page_hash(index, self.pool.page_size) + bytes([group])
