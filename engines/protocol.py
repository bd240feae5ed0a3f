"""This is the interface between the front end and an engine. It does not import torch.

Everything here is called on the front end's event loop and never blocks it.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from adapters.errors import LoraplexError
from adapters.identity import AdapterInfo, AdapterRef, Tier
from adapters.tokens import AddedTokens

FinishReason = Literal["stop", "length"]
Limit = Literal["sequences", "tokens", "kv_cache", "adapter_memory", "adapter_loading"]
Feature = Literal[
    "seed",
    "penalties",
    "min_p",
    "min_tokens",
    "logit_bias",
    "bad_words",
    "top_logprobs",
    "prompt_logprobs",
    "guide",
    "cache_salt",
    "allowed_token_ids",
    "logprob_token_ids",
    "prompt_top_logprobs",
    "priority",
    "classify",
    "mix",
    "added_tokens",
]

OPT_IN_FEATURES: frozenset[Feature] = frozenset(
    {
        *("allowed_token_ids", "logprob_token_ids", "prompt_top_logprobs", "priority"),
        *("classify", "mix", "added_tokens"),
    }
)
"""An engine that is older than one of these would ignore it, so it must list those that it has."""

LOWEST_LOGPROB = -9999.0
"""This value stands for minus infinity, which JSON cannot express."""


class StartupError(LoraplexError):
    """The engine cannot start with this model, machine or configuration."""


class InvalidRequestError(LoraplexError):
    """The engine refuses this request. Other requests are not affected."""


class EngineError(LoraplexError):
    """The engine died, stalled or was closed while the request was running."""


class EngineConfig(Struct, frozen=True, kw_only=True):
    """These flags configure an engine, which refuses any that it cannot honour.

    A value of None asks for the engine's own default.
    """

    model: str
    """The model is given as a local folder."""
    eos_token_ids: tuple[int, ...] = ()
    unknown_token_ids: tuple[int, ...] = ()
    """The model has output rows for these ids, but the tokenizer has no token for them."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    trust_remote_code: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory: int | None = None
    adapter_memory: int | None = None
    adapter_host_memory: int | None = None
    max_loras: int | None = None
    deterministic: bool | None = None
    """By default an engine is deterministic where it can be. With True it must be, or refuse."""
    stall_timeout: float = 120.0
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    options: dict[str, Any] = {}
    model_impl: Literal["auto", "fused", "transformers"] = "auto"
    """This chooses the native engine's decoder. `auto` is the fused one where there is one."""
    hf_overrides: dict[str, Any] = {}
    """These values replace those in the model's config.json."""
    tokenizer: str | None = None
    """The local folder of the tokenizer, if that is not the model's folder."""
    adapter_read_timeout: float = 60.0
    """A read that takes longer fails its requests with `AdapterUnavailableError`."""
    expects_adapters: bool = True
    """This is False if no flag offers adapters. The KV cache may then have most of their memory."""
    quantization: Literal["fp8", "nf4"] | None = None
    """A 16-bit checkpoint is quantised to this while it loads. A quantised one needs no value."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """A sampled token's log-probability is the model's own, or the one that it was drawn with."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """These are the settings of a started engine. A figure that it cannot know is None."""

    name: str
    """The name is shown to people, as in `native` or `TensorRT-LLM 1.2.1`."""
    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_loras: int | None = None
    deterministic: bool = False
    weight_bytes: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    adapter_bytes: int | None = None
    adapter_host_bytes: int | None = None
    unsupported: dict[Feature, str] = {}
    """The front end must refuse these features, each with the reason given here."""
    model_impl: Literal["fused", "transformers"] | None = None
    """The decoder that the native engine runs."""
    cuda_graphs: bool | None = None
    """This is False if the model runs eagerly on a GPU, and None on a CPU."""
    quantization: str | None = None
    """This names the weights' format for people, as in `AWQ, 4 bits in groups of 128`."""
    weights_expanded: bool = False
    """This is True if quantised weights were expanded at load, as they are on a CPU."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    not_deterministic_because: str | None = None
    opted_in: frozenset[Feature] = frozenset()
    """The front end must refuse each of `OPT_IN_FEATURES` that is not listed here."""
    max_lora_rank: int | None = None
    """This is None if an adapter may have any rank, and 0 if the engine serves no adapters."""
    kv_page_tokens: int | None = None
    """A KV page, which is vLLM's block, holds this many tokens."""
    state_slots: int | None = None
    """A model with recurrent layers has room for this many states, in `state_bytes`."""
    state_bytes: int | None = None


class Grammar(Struct, frozen=True):
    """A grammar constrains the output. Its text is a JSON schema, or in llguidance's Lark."""

    kind: Literal["json_schema", "lark"]
    text: str
    forces_little: bool = False
    """Its author sets this if it never forces a long text. It then compiles faster."""
    plain: bool = False
    """Its author sets this if it is known to be cheap to compile. It then needs no sandbox."""
    added_tokens: AddedTokens | None = None
    """The grammar is compiled for the model's tokenizer with these tokens of an adapter."""


Guide = Grammar
"""`Grammar` was released under this name."""


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """These parameters say how to continue a prompt. The front end has checked all their values.

    The order is: penalties, bias and bans, temperature, min-p, top-k, top-p.
    """

    max_tokens: int
    """A value of 0 only scores the prompt: each choice then ends with `length` and no token."""
    temperature: float = 1.0
    """A value of 0 is greedy. The front end also sends 0 for a tiny temperature or `top_p: 0`."""
    top_p: float = 1.0
    top_k: int = 0
    """A value of 0 turns top-k off. In a greedy request, 1 says that a filter made it greedy."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """This penalty counts the prompt's tokens too; the other two do not."""
    logit_bias: dict[int, float] = {}
    bad_words: tuple[tuple[int, ...], ...] = ()
    """The engine never completes one of these token sequences."""
    stop_token_ids: frozenset[int] = frozenset()
    """These ids end a choice. They include the model's end tokens, unless those are ignored."""
    min_tokens: int = 0
    """No stop token is sampled before this many tokens."""
    logprobs: int | None = None
    """This many alternatives go with each token. None turns log-probabilities off."""
    prompt_logprobs: bool = False
    guide: Grammar | None = None
    allowed_token_ids: tuple[int, ...] = ()
    """If there are any, no other token is sampled, not even a stop token."""
    logprob_token_ids: tuple[int, ...] = ()
    """These replace the likeliest as a sampled token's alternatives. `logprobs` is their number."""
    prompt_top_logprobs: int | None = None
    """With `prompt_logprobs`, each prompt token has its `rank` and this many alternatives.

    With None it has no rank, and as many alternatives as `logprobs` says.
    """


class Request(Struct, frozen=True, kw_only=True):
    """This is one HTTP request. Choice `i` of prompt `p` has index `p * len(seeds) + i`."""

    prompts: tuple[list[int], ...]
    """No prompt is empty, and each fits `max_model_len` together with `max_tokens`."""
    seeds: tuple[int, ...]
    """There is one int64 seed for each choice of a prompt."""
    sampling: Sampling
    adapter: AdapterRef | None = None
    cache_salt: str | None = None
    tenant: str = ""
    """A busy engine is shared between tenants first, then between adapters, then requests."""
    lazy_logprobs: bool = False
    """If this is true, a delta's `prompt_logprobs` may be a compact sequence instead of a list."""
    priority: int = 0
    """A lower value goes first among the tenant's own requests. No tenant's share depends on it."""
    tenant_weight: float = 1.0
    """Busy tenants share the engine in proportion to their weights."""
    task: Literal["generate", "classify"] = "generate"
    """To classify, the adapter's classifier head scores each prompt. `max_tokens` is then 0."""
    open_ended: bool = False
    """If this is true, nobody chose `max_tokens`: it is the rest of the context."""


class Logprobs(Struct, frozen=True, array_like=True):
    """This is a token's log-probability. For a sampled token, `logprobs_mode` says which."""

    logprob: float
    top: list[tuple[int, float]] = []
    """These are the likeliest (token id, log-probability) pairs, best first."""
    rank: int | None = None
    """If asked for, this is 1 plus the number of likelier tokens."""


class Delta(Struct, frozen=True, array_like=True):
    """A delta holds new tokens of one choice. A stop token is included, as the last one."""

    choice: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    """The reason is set on each choice's last delta."""
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: Sequence[Logprobs] | None = None
    """If asked for, each choice's first delta has these for every prompt token but the first."""
    class_logits: list[float] | None = None
    """A request to classify gets one delta for each prompt, with a logit for each label."""


class Summary(Struct, frozen=True, kw_only=True):
    """A summary says how a request was served. A figure that the engine cannot know is None."""

    steps: int | None = None
    mean_requests: float | None = None
    max_requests: int | None = None
    queue_ms: float | None = None
    adapter_source: Tier | None = None
    adapter_digest: str | None = None
    cached_tokens: int = 0
    """This many prompt tokens came from the prefix cache, counted once per prompt."""


class StepStats(Struct, frozen=True, kw_only=True, tag=True):
    """This event describes one forward pass."""

    requests: float
    sequences: int
    tokens: int
    seconds: float
    adapters: dict[str, int] | None = None
    """This counts requests by adapter name, with '' for the base model. It is None if unknown."""
    blocked: tuple[Limit, ...] = ()
    """These limits kept some request out of this pass."""
    preempted: int = 0
    """This many sequences gave up their KV pages, and will be recomputed."""


class PromptTokens(Struct, frozen=True, tag=True):
    """This event counts prompt tokens by where their KV came from."""

    computed: int = 0
    cached: int = 0
    shared: int = 0


class CacheEvent(Struct, frozen=True, tag=True):
    kind: Literal["hit", "miss", "eviction"]
    tier: Literal["device", "host"]


class AdapterRead(Struct, frozen=True, tag=True):
    """An adapter was read from disk, or refused with `error`."""

    version: str
    seconds: float
    info: AdapterInfo | None = None
    error: str | None = None


class UnknownTokens(Struct, frozen=True, tag=True):
    """An engine that cannot mask the ids that the tokenizer lacks has sampled some of them."""

    count: int


class Progress(Struct, frozen=True, tag=True):
    """A stage of start-up has begun."""

    message: str
    warning: bool = False
    """True if the message tells of something that the operator should put right."""


Event = StepStats | PromptTokens | CacheEvent | AdapterRead | UnknownTokens | Progress
Listener = Callable[[Event], None]


class Load(Struct, frozen=True):
    """These are the engine's gauges. `running` and `waiting` count requests."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    """This is the share of KV pages that live sequences hold."""
    device_bytes: int = 0
    host_bytes: int = 0
    state_usage: float = 0.0
    """This is the share of the slots for recurrent state that live sequences hold."""


class Resident(Struct, frozen=True):
    """This describes an adapter version in memory. `tier` is the fastest tier that has it."""

    name: str
    tier: Literal["device", "host"]
    nbytes: int
    info: AdapterInfo
    pinned: bool = False


class Generation(Protocol):
    """A generation is a request in an engine. It buffers deltas, so a slow reader stalls nobody."""

    @property
    def summary(self) -> Summary:
        """Return the summary, which is complete once iteration has ended."""

    def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Yield all deltas since the last read, until every choice has finished.

        `AdapterError` is raised before any delta, unless a paused request's adapter cannot be read
        again. So is `InvalidRequestError`, unless a grammar fails midway. `EngineError` can be
        raised at any time.
        """

    def stop(self, choice: int) -> None:
        """End one choice. Tokens under way may still arrive, then its finishing delta."""

    def close(self) -> None:
        """Cancel the unfinished choices. Every caller must call this, and may do so repeatedly."""


class Engine(Protocol):
    """An engine is built from an `EngineConfig` and a `Listener`, and is idle until `start`."""

    @property
    def info(self) -> EngineInfo:
        """Return the engine's settings, which are known once `start` has returned."""

    @property
    def load(self) -> Load: ...

    @property
    def residents(self) -> Mapping[str, Resident]:
        """Return the adapters in memory, keyed by `AdapterRef.version`."""

    async def start(self) -> None:
        """Return when ready for requests, or raise `StartupError`."""

    def generate(self, request: Request) -> Generation:
        """Submit the request now. Its adapter is read on first use."""

    async def load_adapter(self, adapter: AdapterRef, *, pinned: bool = False) -> AdapterInfo:
        """Read and check an adapter, or raise `AdapterError`. A pinned one stays on the device."""

    def unload_adapter(self, adapter: AdapterRef) -> None:
        """Unpin this version and free it once its requests have ended. Unknown ones are ignored."""

    async def failed(self) -> EngineError:
        """Return when the engine has died or stalled. Its requests have failed by then."""

    async def close(self) -> None:
        """Fail running requests and free everything. This is safe at any time, and to repeat."""


@runtime_checkable
class ChecksConfig(Protocol):
    """An engine that can refuse a model before its weights have been downloaded."""

    async def check_config(self) -> None:
        """Raise `StartupError` if the model's config shows that it cannot be served.

        The model's folder may have no weights yet. The caller fetches them, then calls `start`.
        """
