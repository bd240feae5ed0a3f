"""This module holds the `vllm:` series, by which inference routers choose a replica."""

import time
from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from engines.protocol import Engine, EngineInfo


class RouterSeries(Collector):
    """A router scrapes these 20 times a second, so they can be rendered without the rest."""

    def __init__(self, base_name: str) -> None:
        self._base_name = base_name
        self._families: list[Metric] = []
        self._lora_labels: dict[str, str] = {}
        self._lora_changed_at = 0.0
        self._noted_change: float | None = None

    def note_adapter_change(self) -> None:
        """Record that the adapters on the device, or those waited for, may have changed."""
        self._noted_change = time.time()

    def read(self, engine: Engine, waiting_adapters: Iterable[str]) -> None:
        """Take the engine's present state. Each scrape calls this first."""
        load = engine.load
        # TRL's trainer finds only those of vLLM's series that have a label.
        model = {"model_name": self._base_name}
        # The list is replaced and never changed, because /metrics may be rendering it in a thread.
        self._families = [
            _gauge("num_requests_running", "Requests running.", model, load.running),
            _gauge("num_requests_waiting", "Requests waiting.", model, load.waiting),
            _gauge("kv_cache_usage_perc", "KV pages in use, from 0 to 1.", model, load.kv_usage),
            _gauge("cache_config_info", "The size of the KV cache.", _cache_labels(engine.info), 1),
            self._lora_info(engine, waiting_adapters),
        ]

    def collect(self) -> list[Metric]:
        return self._families

    def _lora_info(self, engine: Engine, waiting_adapters: Iterable[str]) -> Metric:
        on_device = [r for r in engine.residents.values() if r.tier == "device"]
        labels = {
            "max_lora": str(_adapter_places(engine.info, [r.nbytes for r in on_device])),
            "running_lora_adapters": ",".join(sorted({r.name for r in on_device})),
            "waiting_lora_adapters": ",".join(sorted(waiting_adapters)),
        }
        if labels != self._lora_labels:
            self._lora_labels, self._lora_changed_at = labels, self._noted_change or time.time()
        self._noted_change = None
        text = "Adapters on the device and adapters waited for; the time of the last change."
        return _gauge("lora_requests_info", text, labels, self._lora_changed_at)


def _gauge(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(f"vllm:{name}", text)
    family.add_sample(family.name, labels, value)
    return family


def _cache_labels(info: EngineInfo) -> dict[str, str]:
    """Return the sizes that the engine knows. Routers need the series, but no one label."""
    labels = {}
    if info.kv_cache_tokens is not None:
        labels["kv_cache_size_tokens"] = str(info.kv_cache_tokens)
        if info.kv_page_tokens is not None:
            labels["block_size"] = str(info.kv_page_tokens)
            labels["num_gpu_blocks"] = str(info.kv_cache_tokens // info.kv_page_tokens)
    return labels


def _adapter_places(info: EngineInfo, sizes: list[int]) -> int:
    """Return how many adapters fit on the device, which routers read as `max_lora`.

    Under a byte budget this is estimated from the sizes of the adapters there now.
    """
    if info.max_loras:
        return info.max_loras
    if info.adapter_bytes and sum(sizes):
        return info.adapter_bytes * len(sizes) // sum(sizes)
    return info.max_num_seqs
