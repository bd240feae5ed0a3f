"""These are the columns of the GPU comparison, and the servers that each column needs."""

from dataclasses import dataclass

from app.cli.bench.workloads import WORKLOADS, Workload
from benchmarks.results import US

PEER = "vLLM"
GIB = 2**30
DEVICE_ROOM = 32
"""Every server keeps at most this many adapters on the device."""

# These sizes are the 7B shape's, in GiB. They only decide which servers share the GPU.
BF16, EIGHT_BITS, FOUR_BITS = 14.2, 8.2, 5.5
RANK_16_ADAPTER = 0.076
OVERHEAD = 3.0
"""This covers a server's CUDA context, graphs and activations."""


@dataclass(frozen=True)
class Variant:
    column: str
    servers: dict[str, tuple[str, ...]]
    """This lists the workloads of each server, by the end of the server's name."""
    flags: tuple[str, ...] = ()
    weights_gib: float = BF16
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
class ServerPlan:
    """A server is sized for all of its workloads, so that any later call can use it."""

    name: str
    variant: Variant
    workload_names: tuple[str, ...]

    @property
    def workloads(self) -> list[Workload]:
        return [WORKLOADS[name] for name in self.workload_names]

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
        # In bf16, 3 GiB hold 56,000 tokens, and 64 requests of 640 fit. `long` needs 6.9 GiB.
        size = 7.5 if "long" in self.workload_names else 3
        return size / 2 if self.variant.has_fp8_kv else size

    @property
    def adapter_gib(self) -> float:
        most = min(max(self.adapters.values(), default=0), DEVICE_ROOM)
        if self.variant.is_peer:  # Each of vLLM's places has room for the highest rank.
            return most * RANK_16_ADAPTER * (4 if "mix" in self.adapters else 1)
        # The 32 adapters of `ranks` take 4.5 GiB.
        if max(self.adapters.values()) > DEVICE_ROOM or "mix" in self.adapters:
            return 5
        return most * RANK_16_ADAPTER + 0.25

    @property
    def gpu_gib(self) -> float:
        return self.variant.weights_gib + self.kv_cache_gib + self.adapter_gib + OVERHEAD


def plans_of(name: str, variant: Variant) -> list[ServerPlan]:
    return [ServerPlan(name + end, variant, names) for end, names in variant.servers.items()]


def next_wave(waiting: list[ServerPlan], free_gib: float, *, idle: bool) -> list[ServerPlan]:
    """Choose the servers to start together. On an `idle` GPU, at least one is tried.

    loraplex's 16-bit servers differ by a few percent, so they wait until they can take turns. If
    they do not fit even an idle GPU, as many start as do.
    """
    close = [p for p in waiting if not p.variant.is_peer and p.variant.weights_gib == BF16]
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
