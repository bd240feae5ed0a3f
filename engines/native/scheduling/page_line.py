"""Decides who gets KV pages when there are too few, and who is preempted for them.

Preemption throws work away, so there are only these reasons for it:

- A running sequence needs its next page. Whoever holds most gives way.
- A prefill's sliding window needs pages that a prefill behind it still shares.
- A sequence would start, and others hold far more pages than its owners would then have.
- A sequence is next to start, and its own tenant's less urgent requests hold pages.
- It is a waiting sequence's turn. Turns are spaced out, so that they cost a bounded share of the
  engine's work.

Tenants are compared by their pages for each unit of weight. The one with fewest is first in line.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from engines.native.scheduling.kv_manager import KVManager
from engines.native.scheduling.queue import WaitQueue
from engines.native.scheduling.sequence import ScheduledBatch, Sequence, SequenceGroup

FAR_MORE = 4
"""A rival with this many times the pages gives way at once. A lower value wastes more prefill."""
TURN_SPACING = 4
"""The engine samples this many tokens for each token of KV that a turn takes from others."""
SHORTEST_TURN = 16
"""A sequence that has been given its turn samples this many tokens before it can be preempted."""


class PageLine:
    def __init__(self, kv: KVManager, preempt: Callable[[Sequence], None]) -> None:
        self.queue = WaitQueue()
        """The requests whose next sequence found no pages."""
        self._kv = kv
        self._preempt = preempt
        # The clock of turns counts sampled tokens.
        self._sampled = 0
        self._last_admission = 0
        self._next_newcomer = 0
        # These got pages from the line, with this many tokens cached, and have computed none yet.
        self._unbegun: dict[Sequence, int] = {}
        self._backlogged: set[str] = set()

    def admit(self, seq_group: SequenceGroup, batch: ScheduledBatch, spare: int) -> Sequence | None:
        """Give pages to the request's next sequence and return it, or put the request in line.

        An ordinary admission leaves `spare` pages free, for the sequences that are still growing.
        """
        sequence = next(iter(seq_group.waiting))
        fits = not self.queue and self._allocate(sequence, batch, spare)
        if fits or self._take_share(sequence, batch):
            return self._start(sequence)
        if self._take_first_turn(sequence, batch):
            return self._start(sequence, SHORTEST_TURN)
        self.queue.put(seq_group, self._kv.uncached_tokens(sequence))
        return None

    def admit_first(self, batch: ScheduledBatch, spare: int) -> Sequence | None:
        """Give pages to the first in line, if that is possible now, and return its sequence."""
        if not self.queue or (seq_group := self._first()) is None:
            return None
        sequence = next(iter(seq_group.waiting))
        fits = self._allocate(sequence, batch, spare)
        if fits or self._take_share(sequence, batch):
            self._start(sequence)
        elif self._take_turn(sequence, batch):
            self._start(sequence, SHORTEST_TURN)
        else:
            return None
        self.queue.put(seq_group, 0, served=sequence.num_tokens - sequence.num_computed_tokens)
        self._last_admission = self._sampled
        if self._kv.shares.tenants > 1:
            self._unbegun[sequence] = sequence.num_computed_tokens
        return sequence

    def grow(self, sequence: Sequence, batch: ScheduledBatch) -> None:
        """Preempt until a running sequence has its next page, or has been preempted itself."""
        shares, seq_group = self._kv.shares, sequence.seq_group
        while sequence.page_table and not self._kv.make_writable(sequence, batch):
            rivals = shares.rivals(seq_group, lambda own: own + 1)
            others = filter(_is_unprotected, chain(shares.less_urgent(seq_group), rivals))
            own = reversed(shares.held_by(seq_group))
            scheduled = _scheduled(batch)
            self._evict(next(s for s in chain(others, own) if s not in scheduled), batch)

    def unblock(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """Find pages for a prefill whose window cannot move on. Return False if it must wait.

        Other prefills may hold the pages that it has left behind. The one that is furthest goes on,
        since they could otherwise throw each other's work away for ever.
        """
        done, scheduled = sequence.num_computed_tokens, _scheduled(batch)
        if sequence in scheduled:
            return False
        while not self._kv.make_writable(sequence, batch):
            prefills = [s for s in self._kv.shares.everyone() if s is s.seq_group.prefilling]
            behind = [s for s in prefills if s is not sequence and s.num_computed_tokens <= done]
            if not behind:
                self.grow(sequence, batch)
                break
            if (victim := next((s for s in behind if s not in scheduled), None)) is None:
                return False
            self._evict(victim, batch)
        return True

    def end_pass(self, batch: ScheduledBatch, sampled: int) -> None:
        self._sampled += sampled
        if self._unbegun:
            self._note_backlogs()
        if not self.queue:
            self._last_admission = self._sampled
        elif not self._backlogged or self._first():
            batch.blocked.add("kv_cache")
        if not batch.chunks:  # An engine that has been idle has no turn left to make up for.
            self._next_newcomer = 0

    def _first(self) -> SequenceGroup | None:
        """Return the next request of the tenant that holds the fewest pages for its weight.

        The queue's own order counts prefill, which says little of how long pages are then kept.
        """
        firsts = self.queue.first_of_each_tenant()
        ready = [first for first in firsts if first.request.tenant not in self._backlogged]
        return min(ready, key=self._kv.shares.tenants_share, default=None)

    def _note_backlogs(self) -> None:
        """Find the tenants whose share of prefill has not kept up with the pages that they got.

        More pages would lie idle, and would count against their sequences that are running.
        """
        self._unbegun = {
            sequence: cached
            for sequence, cached in self._unbegun.items()
            if sequence.page_table and sequence.num_computed_tokens == cached
        }
        self._backlogged = {sequence.seq_group.request.tenant for sequence in self._unbegun}

    def _allocate(self, sequence: Sequence, batch: ScheduledBatch, spare: int) -> bool:
        """Give it free pages, or else those of its tenant's less urgent requests."""
        less_urgent = partial(self._kv.shares.less_urgent, sequence.seq_group)
        if self._kv.allocate(sequence, batch, spare=spare):
            return True
        return any(less_urgent()) and self._take(sequence, batch, less_urgent, spare)

    def _take_share(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """Start it even ahead of the line, if a rival holds far more than its owners then would."""
        needed = self._kv.pages_for(sequence.num_tokens)

        def least(own: int) -> int:
            return FAR_MORE * (own + needed)

        rivals = partial(self._kv.shares.rivals, sequence.seq_group, least)
        return any(rivals()) and self._take(sequence, batch, rivals)

    def _take_first_turn(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """A request that has never run has its turn at once, unless another has just had one."""
        if sequence.seq_group.started is not None or self._sampled < self._next_newcomer:
            return False
        rivals = partial(self._kv.shares.rivals, sequence.seq_group, lambda own: own)
        if not self._take(sequence, batch, rivals):
            return False
        self._next_newcomer = self._sampled + TURN_SPACING * sequence.num_tokens
        return True

    def _take_turn(self, sequence: Sequence, batch: ScheduledBatch) -> bool:
        """The first in line has its turn once the line has stood still for long enough."""
        if self._sampled - self._last_admission < TURN_SPACING * sequence.num_tokens:
            return False
        shares = self._kv.shares
        rivals = partial(shares.rivals, sequence.seq_group, lambda own: own, any_priority=True)
        if self._take(sequence, batch, rivals):
            return True
        if shares.held_by(sequence.seq_group):
            # The request is running, and nobody holds more than it does, so it passes its turn on.
            self.queue.put(sequence.seq_group, sequence.num_tokens, served=sequence.num_tokens)
            self._last_admission = self._sampled
        return False

    def _take(
        self,
        sequence: Sequence,
        batch: ScheduledBatch,
        rivals: Callable[[], Iterator[Sequence]],
        spare: int = 0,
    ) -> bool:
        """Preempt its rivals until the sequence has its pages. Return False if they run out."""
        while not self._kv.allocate(sequence, batch, spare=spare):
            scheduled = _scheduled(batch)
            victim = next((s for s in rivals() if _is_unprotected(s) and s not in scheduled), None)
            if victim is None:
                return False
            self._evict(victim, batch)
        return True

    def _evict(self, victim: Sequence, batch: ScheduledBatch) -> None:
        batch.blocked.add("kv_cache")
        batch.preempted += 1
        batch.copies.pop(victim, None)
        victim.was_preempted = True
        self._preempt(victim)

    def _start(self, sequence: Sequence, protected_tokens: int = 0) -> Sequence:
        """Begin its prefill. After a preemption it is sure of one token, so it always advances."""
        seq_group = sequence.seq_group
        del seq_group.waiting[sequence]
        seq_group.prefilling = sequence
        if sequence.was_preempted:
            protected_tokens = max(protected_tokens, 1)
        if len(self._kv.shares.held_by(seq_group)) > 1:
            protected_tokens = 0  # Its request advances anyway, and may not give this one a row.
        sequence.protected_until = len(sequence.output) + protected_tokens
        return sequence


def _is_unprotected(sequence: Sequence) -> bool:
    return len(sequence.output) >= sequence.protected_until


def _scheduled(batch: ScheduledBatch) -> set[Sequence]:
    """Return the sequences that are in the batch already, and so must keep their pages."""
    return {s for chunk in batch.chunks for s in (chunk.sequence, *chunk.sampled_seqs)}
