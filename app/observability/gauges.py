"""This module declares the Prometheus gauges, which are read from the engine at each scrape."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Gauge

from engines.protocol import Engine, EngineInfo

_INFO_LABELS = (
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_loras",
    "kv_cache_tokens",
    "adapter_bytes",
    "adapter_host_bytes",
)


class Gauges:
    def __init__(self, registry: CollectorRegistry, base_name: str) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, registry=registry)

        def twins(name: str, vllm_name: str, text: str) -> list[Gauge]:
            # TRL's trainer finds only those of vLLM's series that have a label.
            vllms = gauge(f"vllm:{vllm_name}", text, "model_name").labels(base_name)
            return [gauge(f"loraplex_{name}", text), vllms]

        cache_bytes = gauge("loraplex_adapter_cache_bytes", "Adapter bytes in this tier.", "tier")
        self._load = {
            "running": twins("requests_running", "num_requests_running", "Requests running."),
            "waiting": twins("requests_waiting", "num_requests_waiting", "Requests waiting."),
            "kv_usage": twins(
                "kv_cache_usage_ratio", "kv_cache_usage_perc", "KV pages in use, from 0 to 1."
            ),
            "device_bytes": [cache_bytes.labels("device")],
            "host_bytes": [cache_bytes.labels("host")],
        }
        self._ready = gauge("loraplex_ready", "1 while /health answers 200.")
        self._info = gauge(
            "loraplex_engine_info", "The engine and its limits.", "engine", *_INFO_LABELS
        )
        self._lora_info = gauge(
            "vllm:lora_requests_info",
            "Adapters on the device and adapters waited for; the time of the last change.",
            *("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
        )
        self._cache_info = gauge(
            "vllm:cache_config_info", "The size of the KV cache.", "kv_cache_size_tokens"
        )
        self._lora_labels: tuple[str, ...] = ()
        self._adapters_changed_at: float | None = None

    def note_adapter_change(self) -> None:
        """Record that the adapters on the device, or those waited for, may have changed."""
        self._adapters_changed_at = time.time()

    def read(self, engine: Engine, waiting_adapters: Iterable[str], *, ready: bool) -> None:
        """Update the gauges. Each scrape calls this, so that they cost nothing between scrapes."""
        load, info = engine.load, engine.info
        self._ready.set(ready)
        self._info.labels(info.name, *(_text(getattr(info, name)) for name in _INFO_LABELS)).set(1)
        if info.kv_cache_tokens is not None:
            self._cache_info.labels(info.kv_cache_tokens).set(1)
        for field, gauges in self._load.items():
            for gauge in gauges:
                gauge.set(getattr(load, field))
        on_device = [r for r in engine.residents.values() if r.tier == "device"]
        labels = (
            str(_adapter_places(info, [resident.nbytes for resident in on_device])),
            ",".join(sorted({resident.name for resident in on_device})),
            ",".join(sorted(waiting_adapters)),
        )
        if labels != self._lora_labels:
            self._lora_info.clear()
            self._lora_info.labels(*labels).set(self._adapters_changed_at or time.time())
            self._lora_labels = labels
        self._adapters_changed_at = None


def _adapter_places(info: EngineInfo, sizes: list[int]) -> int:
    """Return how many adapters fit on the device, which routers read as `max_lora`.

    Under a byte budget this is estimated from the sizes of the adapters there now.
    """
    if info.max_loras:
        return info.max_loras
    if info.adapter_bytes and sum(sizes):
        return info.adapter_bytes * len(sizes) // sum(sizes)
    return info.max_num_seqs


def _text(value: object) -> str:
    return "" if value is None else str(value)
