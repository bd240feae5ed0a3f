"""This module decides on which projections a release applies adapters correctly, if on any."""

from dataclasses import dataclass

from engines.protocol import StartupError
from engines.trtllm.families import FAMILIES, O_PROJ, PREBUILT_FAMILIES, QKV
from engines.trtllm.model import Model, Split
from engines.trtllm.options import EngineOptions
from engines.trtllm.releases import Runtime

MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_dense",
    "mlp.gate_proj": "mlp_h_to_4h",
    "mlp.up_proj": "mlp_gate",
    "mlp.down_proj": "mlp_4h_to_h",
}
"""These are TensorRT-LLM's names for the projections. `mlp_gate` is indeed the up projection."""


@dataclass(frozen=True)
class Targets:
    projections: frozenset[str]
    max_rank: int
    left_out: dict[str, str]
    """For each projection that upstream would get wrong, this gives the cause."""


def why_no_adapters(
    model: Model, split: Split, runtime: Runtime, options: EngineOptions
) -> str | None:
    """Return the reason why only the base model can be served, or None if adapters can."""
    if options.get("lora_config", {}) is None:
        return "--engine-option lora_config=null turned adapters off. Restart without it."
    if model.shape is None:
        families = ", ".join(PREBUILT_FAMILIES if model.build else FAMILIES)
        return (
            f"{runtime.name} serves adapters on {families} models, not on {model.family}. Use "
            "--engine native."
        )
    if model.build is not None:
        if not model.build["plugin_config"].get("lora_plugin"):
            return "This prebuilt engine has no LoRA plugin. Build it with --lora_plugin auto."
    elif model.family in runtime.release.crashes_on_adapters:
        raise StartupError(
            f"{runtime.name} crashes on or ignores adapters for {model.family} models. Use "
            "TensorRT-LLM 1.3, a prebuilt engine or --engine native; for the base model alone, add "
            "--engine-option lora_config=null."
        )
    elif model.family in runtime.release.ignores_adapters:
        return f"{runtime.name} ignores adapters for {model.family} models. Use TensorRT-LLM 1.3."
    # Upstream's adapter cache gives every stage equally many layers, whatever the model does.
    layers, stages = model.shape.layers, split.pipeline
    even = [layers // stages] * stages
    if layers % stages or (options.get("pp_partition", None) or even) != even:
        return (
            f"{runtime.name} loses some layers of an adapter unless the pipeline's stages are "
            f"equal. Use a --pipeline-parallel-size that divides {layers}, and no pp_partition."
        )
    if split.tensor > 1 and options.get("enable_attention_dp", False):
        return f"{runtime.name} mis-sizes adapters under enable_attention_dp. Restart without it."
    targets = choose_targets(model, split, runtime, options)
    if not targets.projections:
        cause = next(iter(targets.left_out.values()), f"it skips them on {model.family} models")
        return f"{runtime.name} would apply none of lora_target_modules: {cause}. Name others."
    return None


def choose_targets(model: Model, split: Split, runtime: Runtime, options: EngineOptions) -> Targets:
    shape = model.shape
    assert shape is not None
    left_out: dict[str, str] = {}
    if shape.kv_heads % split.tensor:
        # The query projection goes too, because upstream adapts all three or none.
        left_out |= dict.fromkeys(
            QKV,
            f"it mis-sizes q_proj, k_proj and v_proj unless --tensor-parallel-size divides the "
            f"model's {shape.kv_heads} KV heads",
        )
    if runtime.release.assumes_square_o_proj and shape.heads * shape.head_dim != shape.hidden:
        left_out[O_PROJ] = (
            "it mis-sizes o_proj when the heads do not add up to the hidden size, which "
            "TensorRT-LLM 1.3 has fixed"
        )
    projections, max_rank = _asked_for(model, options)
    projections &= frozenset(FAMILIES[model.family])
    left_out = {name: reason for name, reason in left_out.items() if name in projections}
    return Targets(projections.difference(left_out), max_rank, left_out)


def _asked_for(model: Model, options: EngineOptions) -> tuple[frozenset[str], int]:
    if model.build is not None:
        for name in ("lora_config.lora_target_modules", "lora_config.max_lora_rank"):
            options.forbid(name, "it was fixed when the engine was built")
        built = model.build["lora_config"]
        modules, max_rank = built["lora_target_modules"], built["max_lora_rank"]
    else:
        modules = options.get("lora_config.lora_target_modules", list(MODULES.values()))
        max_rank = options.count("lora_config.max_lora_rank", 64)
        if not isinstance(modules, list) or any(m not in MODULES.values() for m in modules):
            modules = []
    projections = frozenset(name for name, module in MODULES.items() if module in modules)
    if not projections:
        raise StartupError(
            f"lora_target_modules must be a list of some of {', '.join(MODULES.values())}."
        )
    if projections.intersection(QKV):  # Upstream adapts all three or none.
        projections = projections.union(QKV)
    return projections, max_rank
