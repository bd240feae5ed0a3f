"""The config of NVIDIA's ModelOpt, from hf_quant_config.json or from config.json."""

from typing import Any

import msgspec

from engines.native.quantization.fp8 import Fp8Format, Strategy
from engines.native.quantization.scheme import Scheme, UnsupportedSchemeError
from engines.native.weights.fp8 import BLOCK

_WEIGHT_ONLY = "FP8_PB_WO"
_STRATEGIES: dict[str, Strategy] = {
    "FP8": "tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "channel",
    _WEIGHT_ONLY: "block",
}


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _Config(_Layer):
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: dict[str, Any] | str | None = None
    quantized_layers: dict[str, _Layer] | None = None


def read_scheme(settings: dict[str, Any]) -> Scheme:
    config = msgspec.convert(settings.get("quantization", settings), _Config)
    layers: list[_Layer] = [config]
    if config.quant_algo == "MIXED_PRECISION" and config.quantized_layers:
        layers = list(config.quantized_layers.values())
    algorithms = set()
    for layer in layers:
        if layer.quant_algo is None:
            continue
        algorithm = layer.quant_algo.upper()
        if algorithm not in _STRATEGIES:
            raise UnsupportedSchemeError(f"ModelOpt's {layer.quant_algo}")
        if algorithm == _WEIGHT_ONLY and layer.group_size not in (None, BLOCK):
            raise UnsupportedSchemeError(f"{algorithm} with group_size={layer.group_size}")
        algorithms.add(algorithm)
    strategies = tuple(_STRATEGIES[algorithm] for algorithm in sorted(algorithms))
    fp8 = Fp8Format(strategies, quantizes_inputs=_WEIGHT_ONLY not in algorithms)
    formats = (fp8,) if algorithms else ()
    return Scheme(f"ModelOpt, {fp8.name}", formats, "fp8", other_kv_cache=_other_kv_cache(config))


def _other_kv_cache(config: _Config) -> str | None:
    cache = config.kv_cache_quant_algo or config.kv_cache_scheme
    if isinstance(cache, dict):
        kind = "FP" if cache.get("type") == "float" else "INT"
        cache = f"{kind}{cache.get('num_bits')}"
    return cache if cache and cache.upper() != "FP8" else None
