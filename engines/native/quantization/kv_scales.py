"""The scales that a checkpoint may hold for an FP8 KV cache."""

import re
from collections import defaultdict

from torch import Tensor

from adapters.spec import ModelSpec, layer_of, name_in_layer
from engines.native.weights.layers import Attention
from engines.protocol import StartupError

# compressed-tensors puts k_scale on the attention module, and ModelOpt on k_proj. AutoFP8 has one
# kv_scale, or an output_scale on each projection.
_KEYS = re.compile(r"\.(k_scale|kv_scale|k_proj\.output_scale)$")
_VALUES = re.compile(r"\.(v_scale|kv_scale|v_proj\.output_scale)$")
_OF_ATTENTION = re.compile(r"\.(q|k|v|kv|prob|[qkv]_proj\.output)_(scale|zero_point)$")


def take_attention_scales(tensors: dict[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """Remove from `tensors` all that describes the quantisation of attention, and return it."""
    # A family may have a true parameter with such a name.
    own = {name_in_layer(name) for name in spec.fixed}
    found = [n for n in tensors if _OF_ATTENTION.search(n) and name_in_layer(n) not in own]
    return {name: tensors.pop(name) for name in found}


def read_kv_scales(
    scales: dict[str, Tensor], spec: ModelSpec, attentions: dict[int, Attention]
) -> dict[int, tuple[float, float]]:
    """Return the scales of the keys and the values, by layer of the KV cache.

    `attentions` is keyed by the layer of the model.
    """
    towers = {tower.rpartition(".")[2] for tower in spec.towers}
    keys_and_values: dict[int, dict[str, float]] = defaultdict(dict)
    for name, tensor in scales.items():
        layer = layer_of(name)
        if layer is None or layer not in attentions or towers.intersection(name.split(".")):
            continue
        for kind, pattern in (("k_scale", _KEYS), ("v_scale", _VALUES)):
            if pattern.search(name):
                keys_and_values[layer][kind] = _one_number(name, tensor)
    by_kv_layer: dict[int, tuple[float, float]] = {}
    for layer, pair in sorted(keys_and_values.items()):
        if missing := {"k_scale", "v_scale"} - pair.keys():
            raise _refusal(f"layer {layer} has no {missing.pop()}")
        # Of the layers that share their KV, the first one writes it.
        by_kv_layer.setdefault(attentions[layer].kv_layer, (pair["k_scale"], pair["v_scale"]))
    return by_kv_layer


def _one_number(name: str, tensor: Tensor) -> float:
    if tensor.numel() != 1:
        raise _refusal(f"{name} is {tuple(tensor.shape)}, but should be one number for all heads")
    scale = float(tensor.float())
    if not 0 < scale < float("inf"):
        raise _refusal(f"{name} is {scale}, but should be positive and finite")
    return scale


def _refusal(problem: str) -> StartupError:
    return StartupError(
        f"The checkpoint's KV cache scales cannot be used: {problem}. "
        "Leave out --kv-cache-dtype fp8."
    )
