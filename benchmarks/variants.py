"""These are the columns of the GPU comparison, and the servers that each column needs."""

from dataclasses import dataclass, replace

from app.cli.bench.workloads import WORKLOADS, Workload
from benchmarks.results import US

PEER = "vLLM"
GIB = 2**30
DEVICE_ROOM = 32
"""Every server keeps at most this many adapters on the device."""

# These are the sizes of a format's weights, as shares of those in bf16.
BF16, EIGHT_BITS, FOUR_BITS = 1.0, 0.58, 0.39
OVERHEAD = 3.0
"""This many GiB cover a server's CUDA context, graphs and activations."""


@dataclass(frozen=True)
class Variant:
    column: str
    servers: dict[str, tuple[str, ...]]
    """This lists the workloads of each server, by the end of the server's name."""
    flags: tuple[str, ...] = ()
    weights_share: float = BF16
    checkpoint: str | None = None
    """This names the format of a quantised copy of the model, which is served in its place."""

    @property
    def is_peer(self) -> bool:
        return self.column.startswith(PEER)

    @property
    def has_fp8_kv(self) -> bool:
        return "--kv-cache-dtype" in self.flags


_NO_ADAPTER = ("base", "single-base")
_SHORT = ("single", "mixed")
_SHORT_AND_LONG = (*_SHORT, "long")
# The flood of `neighbour` is meant to overfill the KV cache, so it cannot share that of `long`.
_EVERY_ROW = {
    "": (*_NO_ADAPTER, *_SHORT_AND_LONG, "fanout", "churn", "ranks", "churn-ranks"),
    "-neighbour": ("neighbour",),
}
_FP8 = ("--quantization", "fp8")
_FP8_KV = (*_FP8, "--kv-cache-dtype", "fp8")

# Servers start in this order, as memory allows. vLLM's are first, since they take minutes.
VARIANTS = {
    # vLLM is fastest with LoRA off, and otherwise with no higher a rank than the workload needs.
    # It reads all its adapters as it starts, so the workloads with 128 have servers of their own.
    "vllm": Variant(
        PEER,
        {
            "-base": _NO_ADAPTER,
            "-r16": (*_SHORT_AND_LONG, "fanout"),
            "-mix": ("ranks",),
            "-churn": ("churn", "neighbour"),
            "-churn-ranks": ("churn-ranks",),
        },
    ),
    "vllm-fp8": Variant(
        f"{PEER} FP8", {"-base": _NO_ADAPTER, "-r16": _SHORT_AND_LONG}, _FP8, EIGHT_BITS
    ),
    "vllm-fp8-kv": Variant(f"{PEER} FP8+KV", {"": ("long",)}, _FP8_KV, EIGHT_BITS),
    "bf16": Variant(US, _EVERY_ROW),
    "no-deterministic": Variant(f"{US} --no-deterministic", _EVERY_ROW, ("--no-deterministic",)),
    "fp8": Variant(f"{US} FP8", {"": (*_NO_ADAPTER, *_SHORT_AND_LONG)}, _FP8, EIGHT_BITS),
    "fp8-no-deterministic": Variant(
        f"{US} FP8 --no-deterministic",
        {"": _SHORT_AND_LONG},
        (*_FP8, "--no-deterministic"),
        EIGHT_BITS,
    ),
    "fp8-kv": Variant(f"{US} FP8+KV", {"": ("long",)}, _FP8_KV, EIGHT_BITS),
    "fp8-block": Variant(f"{US} block FP8", {"": _SHORT}, (), EIGHT_BITS, checkpoint="fp8-block"),
    "int4": Variant(f"{US} int4", {"": _SHORT}, (), FOUR_BITS, checkpoint="ct-w4a16"),
    "nf4": Variant(f"{US} NF4", {"": _SHORT}, ("--quantization", "nf4"), FOUR_BITS),
    "transformers": Variant(
        f"{US} --model-impl=transformers", {"": ("mixed",)}, ("--model-impl=transformers",)
    ),
}


@dataclass(frozen=True)
class Model:
    """A model that can be measured. Its sizes are in GiB."""

    layers: int
    weights_gib: float
    rank_16_gib: float
    kv_cache_gib: float
    """This holds 64 requests of 640 tokens, with their recurrent state."""
    adapters: int = 128
    """It has this many adapters of each kind, and no workload uses more."""
    variants: tuple[str, ...] = ("vllm", "bf16")
    workloads: tuple[str, ...] = (*_NO_ADAPTER, *_SHORT)
    peer_flags: tuple[str, ...] = ()
    peer_warm_ups: int = 0
    """vLLM compiles some kernels only when a batch first needs them, which takes several runs."""

    def workload(self, name: str) -> Workload:
        return replace(WORKLOADS[name], adapters=min(WORKLOADS[name].adapters, self.adapters))


# The bundle of vLLM has no FlashInfer, whose kernel for this prefill is built at first use.
_TEXT_ONLY = ("--language-model-only", "--gdn-prefill-backend", "triton")
# They are named as in shapes.py.
MODELS = {
    "7b": Model(28, 14.2, 0.076, 3, variants=tuple(VARIANTS), workloads=tuple(WORKLOADS)),
    "hybrid": Model(32, 16.7, 0.082, 8, adapters=32, peer_flags=_TEXT_ONLY, peer_warm_ups=2),
    "moe": Model(16, 19.8, 0.53, 2, adapters=16, peer_warm_ups=4),
}


@dataclass(frozen=True)
class ServerPlan:
    """A server is sized for all of its workloads, so that any later call can use it."""

    name: str
    variant: Variant
    workload_names: tuple[str, ...]
    model: Model

    @property
    def workloads(self) -> list[Workload]:
        return [self.model.workload(name) for name in self.workload_names]

    @property
    def adapters(self) -> dict[str, int]:
        """Return how many adapters the workloads use from each folder."""
        counts: dict[str, int] = {}
        for workload in self.workloads:
            if workload.adapters:
                folder = workload.pattern.removesuffix("-*")
                counts[folder] = max(counts.get(folder, 0), workload.adapters)
        return counts

    @property
    def max_model_len(self) -> int:
        return 16_384 if "long" in self.workload_names else 4096

    @property
    def kv_cache_gib(self) -> float:
        # In bf16, `long` needs 6.9 GiB for the 7B shape.
        size = 7.5 if "long" in self.workload_names else self.model.kv_cache_gib
        return size / 2 if self.variant.has_fp8_kv else size

    @property
    def adapter_gib(self) -> float:
        most = min(max(self.adapters.values(), default=0), DEVICE_ROOM)
        if self.variant.is_peer:  # Each of vLLM's places has room for the highest rank.
            return most * self.model.rank_16_gib * (4 if "mix" in self.adapters else 1)
        # The 32 adapters of `ranks` take 4.5 GiB.
        if max(self.adapters.values()) > DEVICE_ROOM or "mix" in self.adapters:
            return 5
        return most * self.model.rank_16_gib + 0.25

    @property
    def gpu_gib(self) -> float:
        weights = self.model.weights_gib * self.variant.weights_share
        return weights + self.kv_cache_gib + self.adapter_gib + OVERHEAD


def plans_of(name: str, variant: Variant, model: Model = MODELS["7b"]) -> list[ServerPlan]:
    plans = []
    for end, names in variant.servers.items():
        if own := tuple(one for one in names if one in model.workloads):
            plans.append(ServerPlan(name + end, variant, own, model))
    return plans


def next_wave(waiting: list[ServerPlan], free_gib: float, *, idle: bool) -> list[ServerPlan]:
    """Choose the servers to start together. On an `idle` GPU, at least one is tried.

    loraplex's 16-bit servers differ by a few percent, so they wait until they can take turns. If
    they do not fit even an idle GPU, as many start as do.
    """
    close = [p for p in waiting if not p.variant.is_peer and p.variant.weights_share == BF16]
    wave: list[ServerPlan] = []
    for plan in waiting:
        needed = plan.gpu_gib
        if plan in close and not any(other in close for other in wave) and (wave or not idle):
            needed = sum(other.gpu_gib for other in close)
            if needed > free_gib or plan is not close[0]:
                continue
        if needed <= free_gib or (idle and not wave):
            wave.append(plan)
            free_gib -= plan.gpu_gib
    return wave
