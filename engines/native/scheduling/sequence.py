"""The state of requests inside the engine, and the batch of one forward pass."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from msgspec import Struct

from adapters.identity import Tier
from engines.native.scheduling.activation import adapted_from
from engines.native.scheduling.cached_adapter import CachedAdapter
from engines.native.scheduling.pages import hash_page
from engines.native.scheduling.state_slots import StateSlots
from engines.packed_logprobs import PackedLogprobs
from engines.protocol import Limit, Logprobs, Request, Sampling, Summary


@dataclass(eq=False, slots=True, weakref_slot=True)
class SequenceGroup:
    """One request. Each of its choices is a `Sequence`."""

    id: int
    request: Request
    arrived: float
    stop_token_ids: frozenset[int]
    owners: tuple[str, int, str, int]
    """Its tenant, its priority, its adapter's name and its id.

    Tenants share the engine by weight, and a tenant's priorities are served in order. It is shared
    equally at the other levels.
    """
    adapter: CachedAdapter | None = None
    adapter_source: Tier | None = None
    grammar: object | None = None
    """The `GrammarState` at the start of the grammar. Each choice advances a copy."""
    live: dict[int, "Sequence"] = field(default_factory=dict)
    """The unfinished choices, by index."""
    stopped: set[int] = field(default_factory=set)
    waiting: OrderedDict["Sequence", None] = field(default_factory=OrderedDict)
    """The sequences that have no pages, apart from forks. The first one starts next."""
    prefilling: "Sequence | None" = None
    """The sequence that has its pages and is in prefill. A request has one at a time."""
    paused: bool = True
    """True while it cannot run, because its adapter or its grammar is not ready."""
    started: float | None = None
    cached_tokens: int = 0
    steps: int = 0
    batch_size_sum: int = 0
    """The number of requests in each step that it took part in, summed over those steps."""
    max_batch_size: int = 0

    def add_sequences(self) -> None:
        """Create its choices. Its adapter must have been read, since their KV depends on it."""
        request = self.request
        root = blake2b(ascii(request.cache_salt).encode(), digest_size=16).digest()
        invocation_tokens = self.adapter.info.invocation_tokens if self.adapter else ()
        for index, prompt in enumerate(request.prompts):
            start = adapted_from(prompt, invocation_tokens)
            leader, *forks = choices = [
                Sequence(self, request.sampling, choice, seed, prompt, root, start)
                for choice, seed in enumerate(request.seeds, index * len(request.seeds))
            ]
            leader.forks = forks
            for sequence in choices:
                sequence.prompt_logprobs = leader.prompt_logprobs
                self.live[sequence.choice] = sequence
            self.waiting[leader] = None

    def summary(self) -> Summary:
        assert self.started is not None
        return Summary(
            steps=self.steps,
            mean_requests=self.batch_size_sum / self.steps,
            max_requests=self.max_batch_size,
            queue_ms=1000 * (self.started - self.arrived),
            adapter_source=self.adapter_source,
            adapter_digest=self.adapter.info.digest if self.adapter else None,
            cached_tokens=self.cached_tokens,
        )


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """One choice. It is in prefill while more than one of its tokens has no KV, then in decode."""

    seq_group: SequenceGroup
    sampling: Sampling
    choice: int
    seed: int
    prompt: list[int]
    root: bytes
    """The hash that precedes its first page. It covers the cache salt."""
    adapted_from: int = 0
    """Its adapter applies from this position on. That is 0 unless it is an activated LoRA."""
    forks: list["Sequence"] = field(default_factory=list)
    """The prompt's other choices, which wait for this one to compute it."""
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)
    """The forks share this object."""
    output: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    """The tokens that have KV. Scheduled tokens count too, because steps run in order."""
    num_counted_tokens: int = 0
    """The prompt tokens that the metrics and the prompt's log-probabilities already cover."""
    num_pending_tokens: int = 0
    """The tokens that are scheduled to be sampled, but that the host has not read yet."""
    sample_row: int = 0
    """The index of its newest token among the tokens that its step sampled."""
    page_table: "array[int]" = field(default_factory=lambda: array("i"))
    page_hashes: list[bytes] = field(default_factory=list)
    num_cached_pages: int = 0
    """How many of its first pages have been offered to the prefix cache."""
    long_rope: bool = False
    """True once it is past LongRoPE's boundary. All its KV is then rotated differently."""
    was_preempted: bool = False
    protected_until: int = 0
    """Other requests cannot preempt it until it has this many output tokens."""
    finished: bool = False

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def wants_token(self) -> bool:
        """Return False once its last token has been scheduled."""
        return len(self.output) + self.num_pending_tokens < self.sampling.max_tokens

    def count_prompt(self, end: int) -> int:
        """Count the prompt tokens before `end` once, even if preemption makes them run again."""
        new = max(min(end, len(self.prompt)) - self.num_counted_tokens, 0)
        self.num_counted_tokens += new
        return new

    def tokens(self, start: int, end: int) -> list[int]:
        split = len(self.prompt)
        if start >= split:
            return self.output[start - split : end - split]
        return self.prompt[start:end] + self.output[: max(end - split, 0)]

    def use_long_rope(self) -> None:
        """Its pages get other hashes, so that they are never mixed up with a short sequence's."""
        self.long_rope = True
        self.root += b"long"
        self.page_hashes = []

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Return a page's hash. From the first adapted token on, hashes cover the adapter."""
        hashes, adapter = self.page_hashes, self.seq_group.adapter
        while len(hashes) <= index:
            start = len(hashes) * page_size
            parent = hashes[-1] if hashes else self.root
            if adapter and start <= self.adapted_from < start + page_size:
                parent += f" {adapter.info.content_hash} from {self.adapted_from}".encode()
            hashes.append(hash_page(parent, self.tokens(start, start + page_size)))
        return hashes[index]


class Chunk(Struct):
    """A sequence's rows in one pass, at positions `start` up to `end`. In decode there is one."""

    sequence: Sequence
    start: int
    end: int
    pending_row: int | None
    """If its one token is still on the device, this is its index in the previous step's sample."""
    scored: range
    """The positions whose next prompt token needs a log-probability."""
    sampled_seqs: list[Sequence]
    """The sequences that sample from the last row. The list is empty in the middle of a prefill."""
    state: StateSlots | None = None
    """Only a model with recurrent layers has this."""

    @property
    def adapter(self) -> CachedAdapter | None:
        """Return the adapter of its rows. No chunk reaches across `Sequence.adapted_from`."""
        sequence = self.sequence
        return sequence.seq_group.adapter if self.start >= sequence.adapted_from else None

    def adapter_order(self) -> int:
        adapter = self.adapter
        return adapter.order if adapter else -1


@dataclass(slots=True)
class ScheduledBatch:
    chunks: list[Chunk] = field(default_factory=list)
    """Chunks with the same adapter are adjacent."""
    copies: dict[Sequence, list[tuple[int, int]]] = field(default_factory=dict)
    """The (source, target) pages to copy before the pass, by the sequence that will write there."""
    classified: list[Sequence] = field(default_factory=list)
    """Those of the sampled sequences whose last row goes through a classifier head."""
    blocked: set[Limit] = field(default_factory=set)
    tokens: int = 0
    sequences: int = 0
    computed_prompt: int = 0
    cached_prompt: int = 0
    shared_prompt: int = 0
    preempted: int = 0

    def sampled_seqs(self) -> list[Sequence]:
        return [sequence for chunk in self.chunks for sequence in chunk.sampled_seqs]


@dataclass(slots=True)
class StepOutput:
    """What one step produced."""

    seconds: float
    tokens: list[int]
    """There is one for each of `ScheduledBatch.sampled_seqs`. It is -1 if none could be sampled."""
    logprobs: dict[Sequence, Logprobs] = field(default_factory=dict)
    prompt_logprobs: dict[Sequence, list[Logprobs]] = field(default_factory=dict)
    errors: dict[Sequence, str] = field(default_factory=dict)
    class_logits: dict[Sequence, list[float]] = field(default_factory=dict)
