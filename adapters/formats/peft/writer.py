"""This module writes an `Adapter` as the folder that PEFT itself would have saved for it."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from adapters.adapter import CLASSIFIER, Adapter, LowRank
from adapters.errors import AdapterError
from adapters.formats.peft.experts import FIRST_KNOWN_ORDER
from adapters.formats.peft.experts_writer import fuse_experts
from adapters.shape import ModelShape, as_spec
from adapters.sources.files import PEFT_CONFIG, SAFETENSORS
from adapters.spec import ModelSpec


def write_peft(
    adapter: Adapter, folder: Path, shape: ModelShape | ModelSpec, *, base_model: str | None = None
) -> None:
    """Create `folder` and write the adapter. Scales become alphas, so only experts change."""
    spec = as_spec(shape)
    tensors: dict[str, Tensor] = {}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base_model}
    options = _low_rank(adapter.low_rank, spec, tensors) | _whole(adapter, spec, tensors)
    if adapter.classifier is not None:
        tensors[f"{CLASSIFIER}.weight"] = adapter.classifier
        options["task_type"] = "SEQ_CLS"
    if adapter.info.invocation_tokens:
        options["alora_invocation_tokens"] = adapter.info.invocation_tokens
    if "target_parameters" in options:  # This tells a reader which sides of experts are the inputs.
        options["peft_version"] = str(FIRST_KNOWN_ORDER)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        # The tensors are cloned because safetensors refuses tensors that share memory.
        {
            f"base_model.model.{name}": tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        },
        folder / SAFETENSORS,
        metadata={"format": "pt"},
    )
    text = json.dumps(config | options | {"inference_mode": True}, indent=2, sort_keys=True)
    (folder / PEFT_CONFIG).write_text(text + "\n", encoding="utf-8")
    # safetensors makes its file private, and a server often runs as another user.
    (folder / SAFETENSORS).chmod((folder / PEFT_CONFIG).stat().st_mode)


def _low_rank(
    updates: Mapping[str, LowRank], spec: ModelSpec, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    modules = {m: update for m, update in updates.items() if spec.modules[m].kind != "experts"}
    for module, update in modules.items():
        factor = "lora_embedding_{}" if module == spec.embedding else "lora_{}.weight"
        parts = {
            factor.format("A"): update.a,
            factor.format("B"): update.b,
            "lora_magnitude_vector": update.magnitude,
            "lora_B.bias": update.bias,
        }
        tensors |= {f"{module}.{name}": part for name, part in parts.items() if part is not None}
    dora = {update.magnitude is not None for update in updates.values()}
    if len(dora) > 1:
        raise AdapterError(
            "Only some of the adapter's modules use DoRA, which a PEFT folder cannot express. "
            "Serve the files as they are."
        )
    ranks_and_scales = {module: (update.rank, update.scale) for module, update in modules.items()}
    parameters = []
    for router in [module for module in modules if spec.modules[module].router]:
        del modules[router]
        parameters.append(f"{router}.weight")
        ranks_and_scales[f"{router}.weight"] = ranks_and_scales.pop(router)
    for parameter, wrapper, update in fuse_experts(updates, spec):
        tensors |= {f"{wrapper}.lora_A.weight": update.a, f"{wrapper}.lora_B.weight": update.b}
        parameters.append(parameter)
        count = spec.experts[parameter.rpartition(".")[0]].count
        ranks_and_scales[parameter] = update.rank // count, update.scale
    ranks = {name: rank for name, (rank, _) in ranks_and_scales.items()}
    alphas = {name: _plain(scale * rank) for name, (rank, scale) in ranks_and_scales.items()}
    r, rank_pattern = _common_and_rest(ranks)
    lora_alpha, alpha_pattern = _common_and_rest(alphas)
    return {
        "r": r,
        "lora_alpha": lora_alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "target_modules": _targets(modules, spec),
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        "fan_in_fan_out": any(spec.modules[m].transposed for m in updates if m != spec.embedding),
        "use_dora": True in dora,
        "lora_bias": any(update.bias is not None for update in updates.values()),
    }


def _whole(adapter: Adapter, spec: ModelSpec, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Add the replaced parameters and token rows to `tensors`, and return their config keys.

    A module that PEFT wraps keeps its own weight under `base_layer`.
    """
    token_rows = dict(adapter.token_rows)
    shared = token_rows.get(spec.embedding)
    if spec.tied and shared and token_rows.get(spec.head) is shared:
        del token_rows[spec.head]
    for module, part in token_rows.items():
        tensors[f"{module}.token_adapter.trainable_tokens_delta"] = part.rows
    saved = []
    for name, tensor in adapter.replaced.items():
        module, _, parameter = name.rpartition(".")
        if module in adapter.low_rank:
            name = f"{module}.base_layer.{parameter}"
        elif module in adapter.token_rows:
            name = f"{module}.token_adapter.base_layer.{parameter}"
        elif parameter == "weight" and (
            # PEFT needs every parameter of a module that it copies.
            not spec.modules[module].bias or f"{module}.bias" in adapter.replaced
        ):
            saved.append(module)
        tensors[name] = tensor
    indices = {module: part.token_ids.tolist() for module, part in token_rows.items()}
    return {
        "modules_to_save": sorted(saved) or None,
        "bias": "all" if any(name.endswith(".bias") for name in adapter.replaced) else "none",
        **({"trainable_token_indices": indices} if indices else {}),
    }


def _targets(updates: Mapping[str, LowRank], spec: ModelSpec) -> list[str]:
    """Return `target_modules`: a short name if all modules of that name have updates."""
    if spec.towers or spec.experts:  # A short name could match a tower's modules or experts too.
        return sorted(updates)
    others = (spec.modules.keys() - updates.keys()) | spec.fixed
    ambiguous = {part for name in others for part in name.split(".")}
    short = {module: module.rpartition(".")[2] for module in updates}
    return sorted({module if name in ambiguous else name for module, name in short.items()})


def _common_and_rest(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    [(common, _)] = Counter(values.values() or [8]).most_common(1)
    return common, {f"^{re.escape(m)}": value for m, value in values.items() if value != common}


def _plain(number: float) -> float:
    """Remove rounding noise, so that the config says 16 instead of 16.000000000000004."""
    rounded = float(f"{number:.14g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 2**31 else rounded
