"""The engine's loop around a model that is a hash, with a disk and a clock that tests control.

A token depends on all that is reachable through its sequence's page table, and on the adapter that
computed it. So any wrong sharing, eviction or ordering changes the output.
"""

import itertools
import zlib
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice

from adapters.errors import AdapterChangedError, AdapterError
from adapters.identity import AdapterInfo, AdapterRef
from engines.native.process.messages import Submit
from engines.native.scheduling.adapter_cache import AdapterCache
from engines.native.scheduling.core import EngineCore
from engines.native.scheduling.page_groups import NO_PAGE, ONE_GROUP
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.scheduler import Scheduler
from engines.native.scheduling.sequence import StepOutput
from engines.protocol import Logprobs, Request, Sampling, StepStats

PAGE = 4
VOCAB = 7


def ref(name, size=1, version=0):
    """The path says how big it is."""
    return AdapterRef(name, str(size), f"{name}@{version}")


def next_token(cells, seed):
    return zlib.crc32(repr((cells, seed)).encode()) % VOCAB


def last_visible(cells, windows):
    return cells if None in windows else cells[-max(windows) :]


def expected(request, choice, rope_boundary=None, windows=ONE_GROUP):
    """What a choice generates when it runs alone, with no pages at all."""
    digest, (index, offset) = (
        request.adapter and request.adapter.version,
        divmod(choice, len(request.seeds)),
    )
    tokens, output = list(request.prompts[index]), []
    while len(output) < request.sampling.max_tokens:
        long = rope_boundary is not None and len(tokens + output) > rope_boundary
        cells = [(token, at, digest, long) for at, token in enumerate(tokens + output)]
        output.append(next_token(last_visible(cells, windows), request.seeds[offset]))
        if output[-1] in request.sampling.stop_token_ids:
            break
    return output


@dataclass(eq=False)
class Blob:
    info: AdapterInfo
    nbytes: int


@dataclass(eq=False)
class Copy:
    blob: Blob
    polls_left: int
    freed: bool = False


class Disk:
    def __init__(self):
        self.reads, self.pending, self.slow = [], [], False
        self.hung, self.gone = [], set()

    def spill(self, blob):
        return blob

    def read(self, adapter, spill=None):
        self.reads.append(adapter.name)
        future = Future()
        if spill:
            future.set_result(spill)
        elif adapter.name.startswith("hung"):
            self.hung.append((adapter, future))
        else:
            self.pending.append((adapter, future))
        if not self.slow:
            self.finish()
        return future

    def finish(self):
        while self.pending:
            adapter, future = self.pending.pop()
            if adapter.name == "broken":
                future.set_exception(AdapterError("unreadable"))
            elif adapter.name in self.gone:
                future.set_exception(AdapterChangedError("gone"))
            else:
                info = AdapterInfo("", adapter.version, (), content_hash=adapter.version)
                future.set_result(Blob(info, int(adapter.path)))

    def in_the_way(self, blob, idle):
        """Now and then the oldest idle adapter is, as in an arena with mixed ranks."""
        return list(islice(idle, 1)) if blob.nbytes == 3 else []

    def place(self, blob):
        return Copy(blob, polls_left=1)

    def is_ready(self, copy):
        copy.polls_left -= 1
        return copy.polls_left < 0

    def free(self, copy):
        assert not copy.freed
        copy.freed = True


class HashRunner:
    windows = ONE_GROUP

    def __init__(self, overlaps, max_sequences, max_tokens):
        self.overlaps = overlaps
        self._limits = max_sequences, max_tokens
        self._pages, self._sampled, self._states = {}, [], {}

    def forward(self, batch):
        assert len(batch.chunks) <= self._limits[0]
        assert (
            sum(chunk.end - chunk.start for chunk in batch.chunks)
            == batch.tokens
            <= self._limits[1]
        )
        copies = [pair for pairs in batch.copies.values() for pair in pairs]
        self._pages |= {target: dict(self._pages[source]) for source, target in copies}
        self._used = []
        for chunk in batch.chunks:
            sequence, digest = chunk.sequence, None
            if adapter := sequence.seq_group.adapter:
                assert adapter.placed.polls_left < 0
                self._used.append(adapter.placed)
                digest = adapter.placed.blob.info.digest
            tokens = sequence.tokens(chunk.start, chunk.end)
            if chunk.pending_row is not None:
                tokens = [self._sampled[chunk.pending_row]]
            for position, token in zip(range(chunk.start, chunk.end), tokens, strict=True):
                for group in range(len(self.windows)):
                    cell = token, position, digest, sequence.long_rope
                    self._page(sequence, position, group)[position % PAGE] = group, cell
        self._advance_states([chunk for chunk in batch.chunks if chunk.state])
        for chunk in batch.chunks if self.windows != ONE_GROUP else ():
            self._cells(chunk)
        self._next = [
            next_token(last_visible(self._cells(chunk), self.windows), sampler.seed)
            for chunk in batch.chunks
            for sampler in chunk.sampled_seqs
        ]

    def sample(self, batch):
        tokens, used = self._next, self._used
        self._sampled = tokens
        scores = {c.sequence: [Logprobs(position) for position in c.scored] for c in batch.chunks}

        def outcome():
            assert not any(copy.freed for copy in used), "an adapter left during its step"
            return StepOutput(0.0, tokens, prompt_logprobs=scores)

        return outcome

    def _advance_states(self, chunks):
        """A state is all the cells before it. The chunks of a pass run side by side."""
        written = [slot for c in chunks for slot in (c.state.target, c.state.snapshot) if slot >= 0]
        assert len(written) == len(set(written))
        after = {}
        for chunk in chunks:
            slots, cells = chunk.state, self._cells(chunk)
            assert slots.source == slots.target or slots.source not in written
            assert (self._states[slots.source] if slots.source >= 0 else []) == cells[: chunk.start]
            after[slots.snapshot] = cells[: chunk.start + slots.snapshot_rows]
            after[slots.target] = cells
        self._states |= after

    def _cells(self, chunk):
        """Return the most that a group sees. The others must see the end of the same."""
        seen = []
        for group, window in enumerate(self.windows):
            positions = range(max(chunk.start - window + 1, 0) if window else 0, chunk.end)
            stored = [self._page(chunk.sequence, at, group)[at % PAGE] for at in positions]
            assert [(owner, cell[1]) for owner, cell in stored] == [(group, at) for at in positions]
            seen.append([cell for _, cell in stored])
        most = max(seen, key=len)
        assert all(cells == most[-len(cells) :] for cells in seen)
        return most

    def _page(self, sequence, position, group):
        page = sequence.page_table[position // PAGE * len(self.windows) + group]
        assert page != NO_PAGE
        return self._pages.setdefault(page, {})


class CountingRunner:
    """It computes nothing, for tests of long runs that only count passes and tokens."""

    def __init__(self, overlaps, max_sequences, max_tokens):
        self.overlaps = overlaps
        self.served = []
        """For each pass, the tokens that it computed for each request."""

    def forward(self, batch):
        self.served.append(served := Counter())
        for chunk in batch.chunks:
            served[chunk.sequence.seq_group.id] += chunk.end - chunk.start

    def sample(self, batch):
        return lambda: StepOutput(0.0, [1] * len(batch.sampled_seqs()))


@dataclass
class Reply:
    request: Request
    tokens: dict = field(default_factory=dict)
    reasons: dict = field(default_factory=dict)
    summary: object = None
    error: Exception | None = None


class Bare:
    def __init__(
        self,
        *,
        pages=64,
        sequences=8,
        tokens=32,
        device=100,
        host=100,
        loras=None,
        overlaps=True,
        rope_boundary=None,
        slots=None,
        windows=ONE_GROUP,
        read_timeout=1e9,
        runner=HashRunner,
    ):
        self.now, self.disk, self.replies, self.steps, self.events = 0.0, Disk(), {}, [], []
        self.loads, self.residents, self.ids = {}, {}, itertools.count()
        self.pool = PagePool(pages, PAGE)
        self.adapters = AdapterCache(self.disk, device, host, loras, read_timeout)
        self.states = slots and PagePool(slots, 1)
        scheduler = Scheduler(self.pool, sequences, tokens, rope_boundary, self.states, windows)
        self.rope_boundary, self.windows = rope_boundary, windows
        self.runner = runner = runner(overlaps, sequences, tokens)
        runner.windows = windows
        self.core = EngineCore(
            scheduler, self.adapters, runner, None, (), lambda: self.now, lambda: None
        )

    def submit(
        self,
        *prompts,
        adapter=None,
        n=1,
        cache_salt=None,
        tenant="",
        tenant_weight=1.0,
        priority=0,
        **sampling,
    ):
        key = next(self.ids)
        request = Request(
            prompts=prompts or ([1, 2, 3],),
            seeds=tuple(range(n)),
            sampling=Sampling(**{"max_tokens": 5} | sampling),
            adapter=adapter,
            cache_salt=cache_salt,
            tenant=tenant,
            tenant_weight=tenant_weight,
            priority=priority,
        )
        self.replies[key] = Reply(request)
        self.core.handle(Submit(key, request))
        return key

    def step(self, seconds=0.1):
        self.now += seconds
        busy = self.core.step() or self.core.polling
        frame = self.core.take_frame()
        self.load = frame.load
        self.events += frame.events
        self.steps += [event for event in frame.events if isinstance(event, StepStats)]
        self.residents = {k: v for k, v in (self.residents | frame.residents).items() if v}
        for key, delta in frame.deltas:
            reply = self.replies[key]
            assert reply.reasons.get(delta.choice) is None, "a delta came after the last"
            if reply.request.sampling.prompt_logprobs and delta.choice not in reply.tokens:
                prompt = reply.request.prompts[delta.choice // len(reply.request.seeds)]
                assert isinstance(delta.prompt_logprobs, list)
                assert [e.logprob for e in delta.prompt_logprobs] == list(range(len(prompt) - 1))
            reply.tokens.setdefault(delta.choice, []).extend(delta.tokens)
            reply.reasons[delta.choice] = delta.finish_reason
        for key, summary in frame.finished:
            self.replies[key].summary = summary
        self.loads |= dict(frame.loaded)
        for key, refusal in frame.refused:
            if key in self.replies:
                self.replies[key].error = refusal.error()
            else:
                self.loads[key] = refusal.error()
        return busy

    def run(self, steps, seconds=0.01):
        for _ in range(steps):
            self.step(seconds)

    def steps_to_first_token(self, key, seconds=0.01):
        for count in range(1, 20_000):
            self.step(seconds)
            if self.replies[key].tokens:
                return count
        raise AssertionError("the request never starts")

    def gave_its_own_tokens(self, key):
        reply = self.replies[key]
        choices = range(len(reply.request.prompts) * len(reply.request.seeds))
        alone = {one: expected(reply.request, one, windows=self.windows) for one in choices}
        return reply.tokens == alone

    def drain(self):
        """Step as the worker would, until nothing would wake it: no work, read or timer."""
        for _ in range(20_000):
            self.disk.finish()
            busy = self.step()
            if not (
                busy or self.adapters.reads.running or "adapter_memory" in self.adapters.blocked
            ):
                return
        raise AssertionError("the loop never comes to rest")
