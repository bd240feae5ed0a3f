"""This module declares the Prometheus gauges, which are read from the engine at each scrape."""

from prometheus_client import CollectorRegistry, Gauge

from app.observability.router_series import RouterSeries
from engines.protocol import Engine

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
            return Gauge(f"loraplex_{name}", text, labels, registry=registry)

        cache_bytes = gauge("adapter_cache_bytes", "Adapter bytes in this tier.", "tier")
        self._load = {
            "running": gauge("requests_running", "Requests running."),
            "waiting": gauge("requests_waiting", "Requests waiting."),
            "kv_usage": gauge("kv_cache_usage_ratio", "KV pages in use, from 0 to 1."),
            "state_usage": gauge("state_usage_ratio", "Recurrent state in use, from 0 to 1."),
            "device_bytes": cache_bytes.labels("device"),
            "host_bytes": cache_bytes.labels("host"),
        }
        self._ready = gauge("ready", "1 while /health answers 200.")
        self._info = gauge("engine_info", "The engine and its limits.", "engine", *_INFO_LABELS)
        self.for_routers = RouterSeries(base_name)

    def note_adapter_change(self) -> None:
        """Record that the adapters on the device, or those waited for, may have changed."""
        self.for_routers.note_adapter_change()

    def read(self, engine: Engine, *, ready: bool) -> None:
        """Update the gauges. Each scrape calls this, so that they cost nothing between scrapes."""
        load, info = engine.load, engine.info
        self._ready.set(ready)
        self._info.labels(info.name, *(_text(getattr(info, name)) for name in _INFO_LABELS)).set(1)
        for field, gauge in self._load.items():
            gauge.set(getattr(load, field))


def _text(value: object) -> str:
    return "" if value is None else str(value)
