"""This module builds the summary that the server logs when start-up ends."""

import socket
from collections.abc import Mapping
from ipaddress import ip_address
from typing import TYPE_CHECKING

from pydantic import ByteSize

from adapters.sources.folders import printable
from app.generation.chat.thinking_tags import tags_in
from app.runtime.acceptor import max_requests
from app.serving.request_defaults import RequestDefaults
from app.settings import Settings
from engines.protocol import EngineInfo

if TYPE_CHECKING:
    from app.serving.service import Service

NAMES_SHOWN = 6
_LOOPBACK = "on loopback only; --host 0.0.0.0 lets other machines connect"


def summarize(service: "Service", listener: socket.socket) -> dict[str, str]:
    info, settings = service.engine.info, service.settings
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    memory = {
        "weights": info.weight_bytes,
        "KV cache": info.kv_cache_bytes,
        "recurrent state": info.state_bytes,
        "adapters": info.adapter_bytes,
        "host adapters": info.adapter_host_bytes,
    }
    sizes = [f"{name} {_size(size)}" for name, size in memory.items() if size is not None]
    limits = [f"{info.max_num_seqs:,} sequences and {info.max_num_batched_tokens:,} tokens a pass"]
    if info.kv_cache_tokens is not None:
        limits.append(f"{info.kv_cache_tokens:,} tokens of KV")
    if info.state_slots is not None:
        limits.append(f"state for {info.state_slots:,} sequences and snapshots")
    if info.max_loras is not None:
        limits.append(f"--max-loras {info.max_loras}")
    return {
        "model": f"{' or '.join(settings.base_names)}, {info.max_model_len:,} tokens of context",
        "engine": _engine(info),
        "device": _device(info),
        **({"weights": _weights(info)} if info.quantization else {}),
        "memory": ", ".join(sizes) or "not reported by this engine",
        "batching": ", ".join(limits),
        **_defaults(service.request_defaults),
        **_reasoning(service),
        **_logprobs(settings),
        "adapters": _adapters(service.registry.names(), settings.pin),
        "keys": _keys(settings),
        **({"tenants": _tenants(service)} if settings.tenants else {}),
        "requests": f"up to {max_requests():,} at once, by the limit on open files",
        **({"listening": _LOOPBACK} if ip_address(host).is_loopback else {}),
        "url": f"{url}/v1",
        "dashboard": f"{url}/dashboard",
    }


def _engine(info: EngineInfo) -> str:
    parts = [info.name]
    if info.model_impl:
        parts.append(f"{info.model_impl} decoder")
    if info.cuda_graphs is False:
        parts.append("without CUDA graphs")
    if info.deterministic:
        parts.append("deterministic")
    elif info.not_deterministic_because:
        parts.append(f"not deterministic: {info.not_deterministic_because}")
    else:
        parts.append("not deterministic")
    return ", ".join(parts)


def _device(info: EngineInfo) -> str:
    text = f"{info.device}, {info.dtype}"
    return f"{text}, FP8 KV cache" if info.kv_cache_dtype == "fp8" else text


def _weights(info: EngineInfo) -> str:
    if info.weights_expanded:
        return f"{info.quantization}; expanded at load on a CPU, so they save no memory"
    return str(info.quantization)


def _defaults(defaults: RequestDefaults) -> dict[str, str]:
    """Return a line on the defaults of requests, unless the flags and the model leave OpenAI's."""
    parts = [_listed(defaults.values) or "OpenAI's"]
    if defaults.unused:
        parts.append(
            f"--generation-config auto would take the model's {_listed(defaults.unused)}, "
            "as vLLM does"
        )
    return {"defaults": "; ".join(parts)} if defaults.values or defaults.unused else {}


def _reasoning(service: "Service") -> dict[str, str]:
    """Return a line on thinking, if the flag is given or the model's template shows any."""
    from app.generation.chat.templates import model_templates

    if parser := service.settings.reasoning_parser:
        return {"reasoning": f"returned apart from the answer ({parser})"}
    if any(map(tags_in, model_templates(service.tokenizer).values())):
        return {"reasoning": "stays in `content`; --reasoning-parser auto returns it apart"}
    return {}


def _logprobs(settings: Settings) -> dict[str, str]:
    if settings.logprobs_mode == "raw_logprobs":
        return {}
    return {"logprobs": "processed: after penalties, temperature and filters"}


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _adapters(names: list[str], pinned: list[str]) -> str:
    if not names:
        return "none yet; --adapters DIR serves each subfolder of DIR"
    text = _counted(names)
    if pinned:
        text += f" ({len(set(pinned))} pinned)"
    return text


def _tenants(service: "Service") -> str:
    names, settings = service.keyring.tenant_names, service.settings
    text = f"{_counted(names) if names else 'none yet'}; {settings.tenants} is watched for changes"
    if not (settings.api_keys or settings.admin_key):
        text += "; nobody can use the dashboard without --api-key or --admin-key"
    return text


def _counted(names: list[str]) -> str:
    text = f"{len(names):,}: " + ", ".join(printable(name) for name in names[:NAMES_SHOWN])
    return f"{text}, ..." if len(names) > NAMES_SHOWN else text


def _size(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(separator=" ")


def _keys(settings: Settings) -> str:
    count = len(settings.api_keys)
    api = f"{count} API keys" if count > 1 else "API key"
    parts = [f"{api} {_set(count > 0)}, admin key {_set(settings.admin_key is not None)}"]
    if settings.allow_runtime_lora_updating:
        parts.append("loading and unloading need no admin key")
    needs_key = bool(settings.api_keys or settings.tenants)
    if needs_key and settings.public_metrics:
        parts.append("/metrics and /metrics/router need no key, and show adapters' names")
    elif needs_key and settings.public_router_metrics:
        parts.append("/metrics needs a key; /metrics/router needs none, and shows adapters' names")
    elif needs_key:
        parts.append("/metrics needs a key, unless --public-metrics")
    return "; ".join(parts)


def _set(is_set: bool) -> str:
    return "set" if is_set else "not set"
