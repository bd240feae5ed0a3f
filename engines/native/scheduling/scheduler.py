"""The scheduler: continuous batching with chunked prefill, preemption and prefix caching.

Every pass mixes prefill and decode. It gives a sequence a chunk of the tokens that have no KV yet,
which is part of its prompt in prefill and a single token in decode. The wait queue shares out the
prefill tokens, the round robin the decode rows, and the page line the KV pages.

A batch is scheduled while the previous one is still running. The device runs them in order, so
pages can change hands at once, without waiting for the step that last used them.
"""

from collections import Counter

from engines.native.scheduling.kv_manager import KVManager
from engines.native.scheduling.page_groups import ONE_GROUP, Windows
from engines.native.scheduling.page_line import PageLine
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.queue import WaitQueue
from engines.native.scheduling.round_robin import RoundRobin
from engines.native.scheduling.sequence import Chunk, ScheduledBatch, Sequence, SequenceGroup
from engines.native.scheduling.state_manager import StateManager
from engines.native.scheduling.window_manager import WindowManager

_PARKED_IN_A_PASS = 16
"""At most this many requests are found to lack pages in one pass, which bounds its cost."""
_UNSCORED = range(0)


class Scheduler:
    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        max_tokens: int,
        rope_boundary: int | None = None,
        states: PagePool | None = None,
        windows: Windows = ONE_GROUP,
    ) -> None:
        """A sequence that grows past `rope_boundary` tokens is recomputed, as LongRoPE needs.

        A model with recurrent layers needs `states`, which has a page for each slot of state.
        """
        self.pool = pool
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._has_rope_boundary = rope_boundary is not None
        self._kv = KVManager(pool, rope_boundary)
        if states:
            self._kv = StateManager(pool, states, rope_boundary)
        elif windows != ONE_GROUP:
            self._kv = WindowManager(pool, windows, max_tokens, rope_boundary)
        self._prefill = WaitQueue()
        self._decode = RoundRobin()
        self._page_line = PageLine(self._kv, self._preempt)
        # These requests have more sequences to start, but lack rows for those that they have.
        self._held_back: set[SequenceGroup] = set()
        # These sequences have lost their pages. They wait again once the host has their tokens.
        self._preempted: dict[Sequence, None] = {}
        self._passes = 0

    @property
    def has_work(self) -> bool:
        """Return True if a request that is not paused is waiting for its prefill."""
        return bool(self._prefill or self._page_line.queue or self._preempted)

    @property
    def state_usage(self) -> float:
        return self._kv.state_usage

    def resume(self, seq_group: SequenceGroup) -> None:
        """Let a request run. A new request counts as paused."""
        seq_group.paused = False
        self._line_up(seq_group)

    def pause(self, seq_group: SequenceGroup) -> None:
        """Take a request out. Its full pages stay in the prefix cache until others need them."""
        seq_group.paused = True
        self._held_back.discard(seq_group)
        self._prefill.discard(seq_group)
        self._page_line.queue.discard(seq_group)
        for sequence in list(self._kv.shares.held_by(seq_group)):
            self._preempt(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a finished sequence out, whether it is running or waiting."""
        sequence.finished = True
        seq_group = sequence.seq_group
        self._preempted.pop(sequence, None)
        self._release(sequence)
        if sequence in seq_group.waiting:
            del seq_group.waiting[sequence]
            self._line_up(seq_group)

    def schedule(self) -> ScheduledBatch:
        batch = ScheduledBatch()
        self._passes += 1
        self._kv.begin_pass()
        self._return_preempted()
        # When both want more than there is, prefill and decode each get half of the pass. An odd
        # place goes to them in turn, so that both advance even if the pass has only one.
        rows, odd = min(len(self._decode), self._max_sequences), self._passes % 2
        places = self._max_sequences - min(rows, (self._max_sequences + odd) // 2)
        tokens = self._max_tokens - min(rows, (self._max_tokens + odd) // 2)
        self._admit_from_page_line(batch, tokens)
        started = self._schedule_prefill(batch, places, tokens)
        self._schedule_decode(batch, self._max_sequences - min(batch.sequences, places))
        for sequence in started:
            self._decode.add(sequence)
        self._kv.end_pass(batch)

        # This makes the rows of each adapter adjacent, with the base model's first.
        batch.chunks.sort(key=Chunk.adapter_order)
        sampled_seqs = batch.sampled_seqs()
        for row, sequence in enumerate(sampled_seqs):
            sequence.sample_row = row
        self._page_line.end_pass(batch, len(sampled_seqs))
        if "kv_cache" in batch.blocked and batch.sequences >= self._max_sequences:
            # The pass is full, so more pages would not have put anyone else in it.
            batch.blocked = batch.blocked - {"kv_cache"} | {"sequences"}
        return batch

    def _line_up(self, seq_group: SequenceGroup, *, served: int = 0) -> None:
        """Queue the request for its next prefill, or take it out if it has none to do."""
        tokens = 0
        if sequence := seq_group.prefilling:
            tokens = sequence.num_tokens - sequence.num_computed_tokens
        elif seq_group.waiting and not seq_group.paused and seq_group not in self._held_back:
            tokens = self._kv.uncached_tokens(next(iter(seq_group.waiting)))
        queue = self._page_line.queue if seq_group in self._page_line.queue else self._prefill
        queue.put(seq_group, tokens, served=served)

    def _return_preempted(self) -> None:
        returning = [s for s in self._preempted if not s.num_pending_tokens]
        for sequence in returning:
            del self._preempted[sequence]
            sequence.seq_group.waiting[sequence] = None
            sequence.seq_group.waiting.move_to_end(sequence, last=False)
        for seq_group in dict.fromkeys(sequence.seq_group for sequence in returning):
            self._line_up(seq_group)

    def _admit_from_page_line(self, batch: ScheduledBatch, tokens: int) -> None:
        """Admit about one pass of prefill, so that later prompts can find it in the cache."""
        while tokens > 0 and (sequence := self._page_line.admit_first(batch, len(self._decode))):
            tokens -= sequence.num_tokens - sequence.num_computed_tokens
            self._line_up(sequence.seq_group)

    def _schedule_prefill(self, batch: ScheduledBatch, places: int, tokens: int) -> list[Sequence]:
        """Add prefill chunks up to these limits. Return the sequences that now begin to decode."""
        started: list[Sequence] = []
        parked = 0
        while (seq_group := self._prefill.first()) and parked < _PARKED_IN_A_PASS:
            if batch.sequences >= places or batch.tokens >= tokens:
                if len(self._prefill) > 1 or not seq_group.prefilling or seq_group.waiting:
                    batch.blocked.add("sequences" if batch.sequences >= places else "tokens")
                break
            sequence = seq_group.prefilling
            sequence = sequence or self._page_line.admit(seq_group, batch, len(self._decode))
            if sequence is None:
                self._prefill.discard(seq_group)
                parked += 1
                continue
            if not (writable := self._kv.writable_tokens(sequence)):
                if self._page_line.unblock(sequence, batch):
                    continue
                break
            chunk = self._add_chunk(sequence, batch, min(tokens - batch.tokens, writable))
            if chunk.sampled_seqs:
                seq_group.prefilling = None
                if sequence.wants_token:
                    started += chunk.sampled_seqs
                decodes = sequence.wants_token or self._decode.count(seq_group)
                crowded = len(self._decode) + len(started) >= self._max_sequences
                if seq_group.waiting and decodes and crowded:
                    self._held_back.add(seq_group)
            self._line_up(seq_group, served=chunk.end - chunk.start)
            if self._kv.chunks_chain and chunk.end == sequence.adapted_from:
                break  # The rest of its prompt would otherwise follow in this pass.
        return started

    def _schedule_decode(self, batch: ScheduledBatch, places: int) -> None:
        tokens = self._max_tokens - batch.tokens
        if len(self._decode) > min(places, tokens) or self._held_back:
            batch.blocked.add("tokens" if tokens < places else "sequences")
        rows = self._decode.take(min(places, tokens))
        if self._held_back:
            for seq_group, count in Counter(row.seq_group for row in rows).items():
                if seq_group in self._held_back and count == self._decode.count(seq_group):
                    self._stop_holding_back(seq_group)
        # All rows get their pages before any is added, since one of them may preempt another.
        for sequence in rows:
            if self._has_rope_boundary and self._kv.crosses_rope_boundary(sequence):
                self._preempt(sequence)
            elif sequence.page_table and not self._kv.make_writable(sequence, batch):
                self._page_line.grow(sequence, batch)
        self._add_rows([sequence for sequence in rows if sequence.page_table], batch)

    def _add_rows(self, rows: list[Sequence], batch: ScheduledBatch) -> None:
        page_size = self.pool.page_size
        for sequence in rows:
            start = sequence.num_computed_tokens
            end = sequence.num_computed_tokens = start + 1
            if end // page_size > sequence.num_cached_pages:
                self._kv.cache_full_pages(sequence)
            pending_row = sequence.sample_row if sequence.num_pending_tokens else None
            sequence.num_pending_tokens += 1
            batch.chunks.append(Chunk(sequence, start, end, pending_row, _UNSCORED, [sequence]))
            if not sequence.wants_token:
                self._leave_decode(sequence)
        batch.tokens += len(rows)
        batch.sequences += len(rows)

    def _add_chunk(self, sequence: Sequence, batch: ScheduledBatch, tokens: int) -> Chunk:
        """Add a chunk of its prefill. If that ends there, the prompt's other choices fork off."""
        start, target = sequence.num_computed_tokens, sequence.num_tokens
        end = min(target, start + tokens)
        if start < sequence.adapted_from:
            # All rows of a chunk have one adapter. The rest can follow in this same pass.
            end = min(end, sequence.adapted_from)
        sequence.num_computed_tokens = end
        scored = _UNSCORED
        if sequence.sampling.prompt_logprobs:
            scored = range(
                max(start, sequence.num_counted_tokens), min(end, len(sequence.prompt) - 1)
            )
        batch.computed_prompt += sequence.count_prompt(end)
        self._kv.cache_full_pages(sequence)

        sampled_seqs = []
        if end == target:
            sampled_seqs = [sequence, *self._kv.fork(sequence, batch)]
            if sequence.seq_group.request.task == "classify":
                batch.classified += sampled_seqs
        for sampled in sampled_seqs:
            sampled.num_pending_tokens += 1
        chunk = Chunk(sequence, start, end, None, scored, sampled_seqs)
        batch.chunks.append(chunk)
        batch.tokens += end - start
        batch.sequences += max(len(sampled_seqs), 1)
        return chunk

    def _preempt(self, sequence: Sequence) -> None:
        """Take its pages, so that it is recomputed later. It must not be in the batch yet."""
        self._release(sequence)
        self._preempted[sequence] = None

    def _release(self, sequence: Sequence) -> None:
        self._kv.release(sequence)
        self._leave_decode(sequence)
        if sequence is sequence.seq_group.prefilling:
            sequence.seq_group.prefilling = None
            self._line_up(sequence.seq_group)

    def _leave_decode(self, sequence: Sequence) -> None:
        self._decode.discard(sequence)
        seq_group = sequence.seq_group
        if seq_group in self._held_back and not self._decode.count(seq_group):
            self._stop_holding_back(seq_group)

    def _stop_holding_back(self, seq_group: SequenceGroup) -> None:
        self._held_back.remove(seq_group)
        self._line_up(seq_group)
