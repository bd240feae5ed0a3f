"""This module writes the `vllm:` series, by which inference routers choose a replica.

A router scrapes them 20 times a second, on the event loop that carries every stream. So their text
is written here, since prometheus_client alone would take a third of a millisecond.
"""

import time
from collections.abc import Iterable

from engines.protocol import Engine, EngineInfo, Resident

_LORA_HELP = "Adapters on the device and adapters waited for; the time of the last change."


class RouterSeries:
    def __init__(self, base_name: str) -> None:
        # TRL's trainer finds only those of vLLM's series that have a label.
        self._model = _labels(model_name=base_name)
        self._residents: list[Resident] | None = None
        self._resident_labels = ""
        self._lora_labels = ""
        self._lora_changed_at = 0.0
        self._noted_change: float | None = None

    def note_adapter_change(self) -> None:
        """Record that the adapters on the device, or those waited for, may have changed."""
        self._noted_change = time.time()

    def render(self, engine: Engine, waiting_adapters: Iterable[str]) -> bytes:
        """Return the engine's present state in Prometheus's text format."""
        load, model = engine.load, self._model
        self._read_adapters(engine, waiting_adapters)
        usage = max(load.kv_usage, load.state_usage)
        series = (
            _gauge("num_requests_running", "Requests running.", model, load.running),
            _gauge("num_requests_waiting", "Requests waiting.", model, load.waiting),
            _gauge("kv_cache_usage_perc", "KV pages in use, from 0 to 1.", model, usage),
            _gauge("cache_config_info", "The size of the KV cache.", _cache_labels(engine.info), 1),
            _gauge("lora_requests_info", _LORA_HELP, self._lora_labels, self._lora_changed_at),
        )
        return "".join(series).encode()

    def _read_adapters(self, engine: Engine, waiting_adapters: Iterable[str]) -> None:
        if (residents := list(engine.residents.values())) != self._residents:
            on_device = [resident for resident in residents if resident.tier == "device"]
            self._residents = residents
            self._resident_labels = _labels(
                max_lora=_adapter_places(engine.info, [resident.nbytes for resident in on_device]),
                running_lora_adapters=",".join(sorted({resident.name for resident in on_device})),
            )
        waiting = _labels(waiting_lora_adapters=",".join(sorted(waiting_adapters)))
        if (labels := f"{self._resident_labels},{waiting}") != self._lora_labels:
            self._lora_labels, self._lora_changed_at = labels, self._noted_change or time.time()
        self._noted_change = None


def _gauge(name: str, text: str, labels: str, value: float) -> str:
    return (
        f"# HELP vllm:{name} {text}\n# TYPE vllm:{name} gauge\n"
        f"vllm:{name}{{{labels}}} {float(value)}\n"
    )


def _labels(**values: object) -> str:
    """Return the text between a series' braces. A value of None is left out."""
    pairs = []
    for name, value in values.items():
        if value is not None:
            text = str(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
            pairs.append(f'{name}="{text}"')
    return ",".join(pairs)


def _cache_labels(info: EngineInfo) -> str:
    """Return the sizes that the engine knows. Routers need the series, but no one label."""
    tokens, page = info.kv_cache_tokens, info.kv_page_tokens
    pages = tokens // page if tokens and page else None
    return _labels(kv_cache_size_tokens=tokens, block_size=page, num_gpu_blocks=pages)


def _adapter_places(info: EngineInfo, sizes: list[int]) -> int:
    """Return how many adapters fit on the device, which routers read as `max_lora`.

    Under a byte budget this is estimated from the sizes of the adapters there now.
    """
    if info.max_loras:
        return info.max_loras
    if info.adapter_bytes and sum(sizes):
        return info.adapter_bytes * len(sizes) // sum(sizes)
    return info.max_num_seqs
