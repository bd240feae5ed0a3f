"""Gives sequences their KV pages: from the prefix cache, from the pool, or shared with a fork."""

from array import array

from engines.native.scheduling.page_groups import NO_PAGE
from engines.native.scheduling.page_shares import PageShares
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.sequence import ScheduledBatch, Sequence


class KVManager:
    """Only this class changes a page table. It never preempts; the scheduler decides that."""

    chunks_chain = False
    """If this is true, a chunk starts from its predecessor's result, which needs another pass."""

    def __init__(self, pool: PagePool, rope_boundary: int | None) -> None:
        self.pool = pool
        self.shares = PageShares()
        self._rope_boundary = rope_boundary

    @property
    def state_usage(self) -> float:
        """Return the share of the slots for recurrent state that sequences hold."""
        return 0.0

    def crosses_rope_boundary(self, sequence: Sequence) -> bool:
        """Return True if the sequence has outgrown its KV's rotation, as happens with LongRoPE."""
        if self._rope_boundary is None or sequence.long_rope:
            return False
        return sequence.num_tokens + sequence.num_pending_tokens > self._rope_boundary

    def pages_for(self, tokens: int) -> int:
        """Return the most pages that a sequence of this many tokens holds."""
        return self.pool.needed(tokens)

    def uncached_tokens(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence without pages would have to compute."""
        return sequence.num_tokens - len(self._cached_pages(sequence)) * self.pool.page_size

    def allocate(self, sequence: Sequence, batch: ScheduledBatch, *, spare: int = 0) -> bool:
        """Build the page table for all its tokens, if that leaves `spare` pages free."""
        pool, cached = self.pool, self._cached_pages(sequence)
        missing = pool.needed(sequence.num_tokens) - len(cached)
        if missing + sum(not pool.ref_count(page) for page in cached) + spare > pool.free:
            return False
        pool.share(cached)
        sequence.page_table = array("i", cached + [pool.take() for _ in range(missing)])
        self._begin(sequence, len(cached), batch)
        return True

    def writable_tokens(self, sequence: Sequence) -> int:
        """Return how many more tokens of its prefill have their pages."""
        return sequence.num_tokens - sequence.num_computed_tokens

    def make_writable(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """Give its next position a page of its own. Return False if none is free."""
        pool, pages = self.pool, sequence.page_table
        index = sequence.num_computed_tokens // pool.page_size
        if index < len(pages) and pool.ref_count(pages[index]) == 1:
            return True
        if not pool.free:
            return False
        if index == len(pages):
            pages.append(pool.take())
            self.shares.recount(sequence)
        else:  # The choices of a prompt share its last, partial page, so copy it on write.
            shared, pages[index] = pages[index], pool.take()
            batch.copies[sequence] = [(shared, pages[index])]
            pool.release([shared])
        return True

    def cache_full_pages(self, sequence: Sequence) -> None:
        """Offer the prefix cache those pages whose tokens are all scheduled and known."""
        size = self.pool.page_size
        full = min(sequence.num_computed_tokens, sequence.num_tokens) // size
        while sequence.num_cached_pages < full:
            self._cache_page(sequence, sequence.num_cached_pages)
            sequence.num_cached_pages += 1

    def fork(self, leader: Sequence, batch: ScheduledBatch) -> list[Sequence]:
        """Start the prompt's other choices on the pages of the one that has computed it."""
        forks, leader.forks = leader.forks, []
        for fork in forks:
            self.pool.share(_held(leader))
            fork.page_table, fork.page_hashes = leader.page_table[:], leader.page_hashes[:]
            fork.num_computed_tokens = fork.num_counted_tokens = leader.num_computed_tokens
            fork.num_cached_pages = leader.num_cached_pages
            fork.root, fork.long_rope = leader.root, leader.long_rope
            self.shares.recount(fork)
            batch.shared_prompt += leader.num_computed_tokens
        return forks

    def release(self, sequence: Sequence) -> None:
        """Give back a sequence's pages."""
        if sequence.page_table:
            self.pool.release(_held(sequence))
            sequence.page_table = array("i")
            sequence.num_computed_tokens = 0
            self.shares.recount(sequence)

    def begin_pass(self) -> None:
        """The scheduler calls this before it fills a batch."""

    def end_pass(self, batch: ScheduledBatch) -> None:
        """The scheduler calls this once the batch has all its chunks."""

    def _begin(self, sequence: Sequence, cached_pages: int, batch: ScheduledBatch) -> None:
        sequence.num_cached_pages = cached_pages
        sequence.num_computed_tokens = cached_pages * self.pool.page_size
        self.shares.recount(sequence)
        reused = sequence.count_prompt(sequence.num_computed_tokens)
        batch.cached_prompt += reused
        sequence.seq_group.cached_tokens += reused

    def _cache_page(self, sequence: Sequence, index: int) -> None:
        page_hash = sequence.page_hash(index, self.pool.page_size)
        self.pool.cache_page(sequence.page_table[index], page_hash)

    def _reusable_pages(self, sequence: Sequence) -> int:
        """Return how many of its first pages may come from the prefix cache."""
        if self.crosses_rope_boundary(sequence):
            sequence.use_long_rope()
        reusable = sequence.num_tokens - 1  # The last token must run, to give logits.
        if sequence.sampling.prompt_logprobs and sequence.num_counted_tokens < len(sequence.prompt):
            reusable = sequence.num_counted_tokens
        return reusable // self.pool.page_size

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        cached: list[int] = []
        for index in range(self._reusable_pages(sequence)):
            if (page := self.pool.find(sequence.page_hash(index, self.pool.page_size))) is None:
                break
            cached.append(page)
        return cached


def _held(sequence: Sequence) -> list[int]:
    return [page for page in sequence.page_table if page != NO_PAGE]
