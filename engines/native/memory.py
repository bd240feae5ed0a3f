"""Splits memory between KV pages and adapters, where no flag says how."""

import bisect
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from adapters.spec import ModelSpec
from engines.native.execution.kv_layout import KVLayout, choose_layout
from engines.native.execution.runner import SCORED_ROWS
from engines.native.execution.state_cache import block_tokens_on, slot_bytes
from engines.native.models.config import ModelConfig
from engines.native.scheduling.page_groups import most_pages
from engines.native.weights.delta_net import PROJECTIONS
from engines.protocol import EngineConfig, StartupError

GIB = 2**30
_MERGED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_MERGED_WITH |= dict.fromkeys(PROJECTIONS, PROJECTIONS[0])
_SLOTS_EACH = 2
"""A sequence has use for a slot of recurrent state, and one for a snapshot."""


@dataclass(frozen=True)
class Budgets:
    max_sequences: int
    max_tokens: int
    max_length: int
    page_size: int
    pages: int
    kv_layout: KVLayout
    kv_tokens: int
    """The cache holds this many tokens, if they are in sequences of `max_length`."""
    weight_bytes: int
    kv_bytes: int
    adapter_bytes: int
    adapter_host_bytes: int
    state_slots: int
    """This is 0 unless the model has recurrent layers."""
    state_bytes: int


def split_memory(
    config: EngineConfig,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype,
    quantized: Mapping[str, int],
) -> Budgets:
    """This runs before anything is loaded, so that a model that cannot fit fails at once.

    `stored` is the dtype of the matrices that are multiplied, which may be narrower than `dtype`.
    `quantized` has the bytes of each module's matrix, for those that stay quantised.
    """
    spec, gpu = model.spec, device.type == "cuda"
    sequences = config.max_num_seqs or (256 if gpu else 64)
    tokens = config.max_num_batched_tokens or (2048 if gpu else 512)
    page_size = 64 if gpu else 16
    length = config.max_model_len or model.max_positions
    if length > model.max_positions:
        raise StartupError(
            f"--max-model-len {length} is beyond the model's {model.max_positions} positions."
        )

    embedding = spec.modules[spec.embedding]
    embedding_size = embedding.inputs * embedding.outputs
    weights = (model.trace.num_parameters - embedding_size) * stored.itemsize
    if not (spec.tied and gpu):  # On the CPU, even a tied head has a copy in its own layout.
        weights += embedding_size * dtype.itemsize
    weights += sum(size - _values(spec, name) * stored.itemsize for name, size in quantized.items())
    # For many rows a quantised matrix is expanded into a buffer. Temporaries take as much again.
    expanded = 2 * _largest_matrix(spec, quantized) * dtype.itemsize
    # The widest input of a linear module is the MLP's inner width. A layer holds three tensors of
    # that width and six of the model's, and the allocator may keep three times what is in use.
    inner = max(module.inputs for module in spec.modules.values() if module.kind == "linear")
    for sizes in spec.experts.values():  # A token has a row in them for each of its experts.
        inner = max(inner, model.trace.top_k * (sizes.width + sizes.hidden))
    for delta_net in model.trace.delta_nets.values():
        inner = max(inner, sum(delta_net.projection_widths))
    activations = 3 * tokens * (3 * inner + 6 * embedding.outputs) * dtype.itemsize
    logits = 3 * (sequences + SCORED_ROWS) * spec.vocab * torch.float32.itemsize
    host = _free_host_memory()
    if gpu:
        free, total = torch.cuda.mem_get_info(device)
        # One GiB is left for the graphs and the kernels' scratch memory.
        usable = min(free, int(total * config.gpu_memory_utilization)) - GIB
    else:
        usable = host
    spare = usable - weights - expanded - activations - logits
    if spare <= 0:
        remedy = "Free some, raise --gpu-memory-utilization" if gpu else "Free some"
        raise StartupError(
            f"Too little memory: the model needs {_gib(usable - spare)} and {_gib(usable)} can be "
            f"used. {remedy} or serve a smaller model."
        )

    kv_itemsize = 1 if config.kv_cache_dtype == "fp8" else dtype.itemsize
    layout = KVLayout.plain(model.trace.attentions)
    if not model.trace.delta_nets:
        layout = choose_layout(model.trace.attentions, length, page_size, tokens)
    page_bytes = layout.values_per_token * kv_itemsize * page_size
    pages_for = partial(most_pages, windows=layout.windows, page_size=page_size, chunk=tokens)
    pages_each = pages_for(length)
    slot = slot_bytes(list(model.trace.delta_nets.values()), dtype, block_tokens_on(device))
    adapters, kv = config.adapter_memory, config.kv_cache_memory
    if adapters is None:
        # A program that embeds the server can still load an adapter that no flag has named.
        part = 4 if config.expects_adapters else 64
        adapters = min(spare // part, max(spare - (kv or 0), 0))
    if kv is None:
        each = pages_each * page_bytes + _SLOTS_EACH * slot
        kv = min(max(spare - adapters, 0), sequences * each)
        if not gpu:  # Most of a shared machine is left alone.
            kv = min(kv, spare // 2, max(4 * GIB, each))
    needed = kv
    if gpu:  # On the CPU, adapters take memory only as they are read.
        needed += adapters
    if needed > spare:
        raise StartupError(
            f"Too little memory: {_gib(spare)} is left beside the model, but --kv-cache-memory is "
            f"{_gib(kv)} and --adapter-memory is {_gib(adapters)}. Lower them."
        )
    promised = pages_each * page_bytes if config.max_model_len else 0
    slots = _state_slots(kv, slot, sequences, promised)
    pages = max(kv - slots * slot, 0) // page_bytes
    max_length = bisect.bisect_right(range(1, length + 1), pages, key=pages_for)
    if max_length < (config.max_model_len or 1):
        raise StartupError(
            f"Too little memory: the KV cache holds {max_length} tokens, not one sequence "
            f"of {length}. Lower --max-model-len or --adapter-memory, or raise --kv-cache-memory."
        )
    adapter_host = config.adapter_host_memory
    if adapter_host is None:  # The host has a copy of all that is on the device.
        adapter_host = max((host if gpu else spare) // 4, min(adapters, host // 2))
    return Budgets(
        max_sequences=sequences,
        max_tokens=tokens,
        max_length=max_length,
        page_size=page_size,
        pages=pages,
        kv_layout=layout,
        kv_tokens=pages * math.ceil(max_length / page_size) // pages_for(max_length) * page_size,
        weight_bytes=weights,
        kv_bytes=pages * page_bytes,
        adapter_bytes=adapters,
        adapter_host_bytes=adapter_host,
        state_slots=slots,
        state_bytes=slots * slot,
    )


def _state_slots(budget: int, slot: int, sequences: int, promised_kv: int) -> int:
    """State gets up to half of the KV cache's budget, but not what --max-model-len needs."""
    if not slot:
        return 0
    return max(min(min(budget // 2, budget - promised_kv) // slot, _SLOTS_EACH * sequences), 1)


def least_quantized_bytes(model: ModelConfig) -> dict[str, int]:
    """Estimate `quantized` from the config alone. Scales and 16-bit layers will add to this."""
    if model.scheme is None:
        return {}
    spec, bits = model.spec, min(format.bits for format in model.scheme.formats)
    return {
        name: _values(spec, name) * bits // 8
        for name, module in spec.modules.items()
        if module.kind in ("linear", "experts") and name != spec.head
    }


def _values(spec: ModelSpec, module: str) -> int:
    return math.prod(spec.modules[module].weight_shape)


def _largest_matrix(spec: ModelSpec, modules: Mapping[str, int]) -> int:
    """Return the most values in one matrix, once the modules that share an input are merged."""
    sizes = Counter[tuple[str, str]]()
    for name in modules:
        parent, _, own = name.rpartition(".")
        sizes[parent, _MERGED_WITH.get(own, own)] += _values(spec, name)
    return max(sizes.values(), default=0)


def _free_host_memory() -> int:
    """Return the free memory, within the container's limit if there is one."""
    free = int(psutil.virtual_memory().available)
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - 2 * psutil.Process().memory_info().rss)
    return free


def _gib(size: int) -> str:
    return f"{max(size, 0) / GIB:.2f} GiB"
