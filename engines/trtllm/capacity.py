"""This module decides how much memory the executor's adapters get."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from adapters.shape import ModelShape
from adapters.spec import ModelSpec
from engines.protocol import EngineConfig, StartupError
from engines.trtllm.families import O_PROJ, read_spec
from engines.trtllm.model import Model, Split
from engines.trtllm.options import EngineOptions
from engines.trtllm.releases import Runtime
from engines.trtllm.targets import MODULES, choose_targets

_SPLIT_BY_INPUT = (O_PROJ, "mlp.down_proj")
"""Tensor parallelism splits the inputs of these projections, and the outputs of the others."""
_GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """Sizes are per GPU. Caches are sized in slots, and a slot fits an adapter of `max_rank`."""

    engine: str
    spec: ModelSpec
    """Adapters are read against these modules, which are the model's own."""
    shape: ModelShape
    """Their copies are written for these projections, which are upstream's."""
    dtype: str
    gpus: int
    projections: frozenset[str]
    left_out: Mapping[str, str]
    """For each projection that upstream would get wrong, this gives the cause."""
    max_rank: int
    rank_bytes: int
    """One unit of rank reserves this many bytes."""
    device_slots: int
    host_slots: int
    max_loras: int | None
    """At most this many adapters may be in use at once, however small they are."""
    folder_bytes: int
    leak_bytes: int | None
    """An option may limit the host memory of all named adapters that are ever loaded."""
    mix_leak_bytes: int | None
    """Another option may do the same for mixes."""
    gpu_leak_bytes: int | None
    """Named adapters may leak this much GPU memory. It is None if the release leaks none."""

    @property
    def slot_bytes(self) -> int:
        return self.max_rank * self.rank_bytes

    @property
    def device_bytes(self) -> int:
        return self.device_slots * self.slot_bytes

    @property
    def host_bytes(self) -> int:
        return self.host_slots * self.slot_bytes

    @property
    def arguments(self) -> dict[str, Any]:
        return {
            "lora_config": {
                "lora_target_modules": [MODULES[p] for p in MODULES if p in self.projections],
                "max_lora_rank": self.max_rank,
                "max_loras": self.device_slots,
                "max_cpu_loras": self.host_slots,
            },
            "peft_cache_config": {"max_adapter_size": self.max_rank},
        }


def choose_capacity(
    config: EngineConfig,
    model: Model,
    runtime: Runtime,
    options: EngineOptions,
    *,
    dtype: str,
    split: Split,
    gpu_bytes: int | None,
) -> Capacity:
    shape = model.shape
    assert shape is not None
    targets = choose_targets(model, split, runtime, options)
    # The option has been read. Left in, it would bring back the projections that were left out.
    options.drop("lora_config.lora_target_modules")
    values = _values_per_rank(shape, targets.projections, split.tensor)
    rank_bytes = values * (4 if dtype == "float32" else 2)
    slot = targets.max_rank * rank_bytes
    device, host = _slots(config, slot, gpu_bytes)

    # A CUDA graph gives each adapter a whole slot, and the executor dies when it has none left.
    graphs = runtime.release.pytorch_arguments.get("cuda_graph_config", {})
    has_graphs = options.get("cuda_graph_config", graphs) is not None

    gpu_leak_bytes = None
    if runtime.release.leaks_gpu_memory and gpu_bytes is not None:
        free = gpu_bytes - model.weight_bytes // split.gpus
        gpu_leak_bytes = int(free * (1 - config.gpu_memory_utilization) / 2)
    folder_bytes = max(8 * _GIB, 2 * host * slot * split.tensor)
    return Capacity(
        engine=runtime.name,
        spec=shape.to_spec() if model.build else read_spec(model.folder),
        shape=shape,
        dtype=dtype,
        gpus=split.gpus,
        projections=targets.projections,
        left_out=targets.left_out,
        max_rank=targets.max_rank,
        rank_bytes=rank_bytes,
        device_slots=device,
        host_slots=host,
        max_loras=device if has_graphs else config.max_loras,
        folder_bytes=options.take_count("loraplex.adapter_folder_bytes", folder_bytes),
        leak_bytes=options.take_count("loraplex.adapter_leak_bytes", 0) or None,
        mix_leak_bytes=options.take_count("loraplex.mix_leak_bytes", 0) or None,
        gpu_leak_bytes=gpu_leak_bytes,
    )


def _values_per_rank(shape: ModelShape, projections: frozenset[str], tensor_parallel: int) -> int:
    """Return how many values upstream reserves on each GPU for one unit of rank.

    It sizes every module as the widest one, rounded up to a multiple of the narrowest. Each stage
    of a pipeline reserves room for all the layers.
    """
    widths = []
    for name in projections:
        outputs, inputs = shape.projections[name]
        divided, whole = (inputs, outputs) if name in _SPLIT_BY_INPUT else (outputs, inputs)
        widths.append(divided // tensor_parallel + whole)
    widest = math.ceil(max(widths) / min(widths)) * min(widths)
    return shape.layers * len(projections) * widest


def _slots(config: EngineConfig, slot: int, gpu_bytes: int | None) -> tuple[int, int]:
    """Return the numbers of device and host slots. The host cache also holds all on the device."""
    for flag, size in (
        ("--adapter-memory", config.adapter_memory),
        ("--adapter-host-memory", config.adapter_host_memory),
    ):
        if size is not None and size < slot:
            raise StartupError(
                f"{flag} must hold one adapter of the largest rank, which takes {slot:,} bytes on "
                "TensorRT-LLM. Raise it, or lower --engine-option lora_config.max_lora_rank."
            )
    default = 8 if gpu_bytes is None else max(1, gpu_bytes // 20 // slot)
    device = config.adapter_memory // slot if config.adapter_memory else default
    device = min(device, config.max_loras or device)
    host = config.adapter_host_memory // slot if config.adapter_host_memory else 4 * device
    if config.adapter_memory and host < device:
        raise StartupError(
            "On TensorRT-LLM, --adapter-host-memory must be at least --adapter-memory."
        )
    return min(device, host), host
