"""This module reads `adapter_config.json`. It does not import torch.

Each of PEFT's options is applied, known to have no effect on inference, or refused.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from adapters.errors import AdapterError
from adapters.sources.files import PEFT_CONFIG, read_json

Positive = Annotated[int, Meta(gt=0, lt=2**31)]
InvocationTokens = Annotated[
    tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], Meta(max_length=1024)
]

MERGE = "Merge it into the base model (merge_and_unload) and serve the result as the model."
_CONVERT = (
    "Save it as plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...)."
)

INERT = frozenset(
    {
        # These record where the adapter came from.
        *("auto_mapping", "base_model_name_or_path", "revision"),
        # These act in training only.
        *("inference_mode", "lora_dropout", "runtime_config", "monteclora_config", "velora_config"),
        # These configure an initialisation, which `init_lora_weights` selects.
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
        # PEFT corrects this one for each module, and it does not change how factors are stored.
        "fan_in_fan_out",
        # These apply to kinds of layer that the served models do not have.
        *("megatron_config", "megatron_core", "qalora_group_size"),
    }
)
REFUSED = {
    "arrow_config": "Arrow routes each token between adapters. Serve those adapters one by one.",
    "kasa_config": f"KaSA changes the base weights. {MERGE}",
    "layer_replication": (
        "it adds layers to the model. Save the enlarged model, serve that, and remove the option."
    ),
}
_SWITCHES = ("use_rslora", "use_dora", "use_qalora", "lora_bias", "ensure_weight_tying")
PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
BASE_CHANGING_INITS = {
    "pissa": ("PiSSA", _CONVERT),
    "olora": ("OLoRA", _CONVERT),
    "corda": ("CorDA", _CONVERT),
    "astra": ("Astra", _CONVERT),
    "lora_ga": ("LoRA-GA", _CONVERT),
    "loftq": ("LoftQ", "Serve the base that LoftQ wrote, and set init_lora_weights to true."),
}


class BlockDiagonal(Struct, frozen=True):
    target_modules_bd_a: list[str] | None = None
    target_modules_bd_b: list[str] | None = None
    nblocks: Positive = 1


class PeftConfig(Struct, frozen=True):
    """These options are applied. If one is None, the file left it out and the tensors decide."""

    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    init_lora_weights: bool | str = True
    r: Positive | None = None
    lora_alpha: float = 8.0
    use_rslora: bool = False
    rank_pattern: dict[str, Positive] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    use_dora: bool | None = None
    lora_bias: bool | None = None
    bias: str = "none"
    use_bdlora: BlockDiagonal | None = None
    use_qalora: bool = False
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False
    alora_invocation_tokens: InvocationTokens = ()
    peft_version: Any = None
    lora_B_layout: Literal["rank_major", "grouped_by_expert"] | None = None
    """Unsloth writes this. It is the order of the columns of fused experts' B."""

    @property
    def names_targets(self) -> bool:
        return bool(self.target_modules or self.target_parameters)


def read_peft_config(file: Path) -> PeftConfig:
    raw = read_json(file)
    if not isinstance(raw, dict) or not raw.keys() & {"peft_type", "r", "lora_alpha"}:
        raise AdapterError(
            f"{PEFT_CONFIG} is not a PEFT configuration: it has no peft_type, r or lora_alpha. "
            "Use the file that save_pretrained wrote."
        )
    given = {name: value for name, value in raw.items() if value is not None}
    for name in given.keys() & {"peft_type", "task_type"}:
        given[name] = str(given[name]).strip().upper()
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        remedy = "Train it as LoRA." if "num_virtual_tokens" in given else MERGE
        raise AdapterError(
            f"{PEFT_CONFIG} has peft_type {kind!r}, and only LORA adapters are served. {remedy}"
        )
    _refuse_active(given)
    _refuse_quoted_switches(given)
    try:
        config = msgspec.convert(given, PeftConfig, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdapterError(f"{PEFT_CONFIG}: {error}. Correct that value.") from None
    _check_values(config)
    return config


def _refuse_active(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if not value or name in INERT or name in PeftConfig.__struct_fields__:
            continue
        if name in REFUSED:
            raise AdapterError(f"{PEFT_CONFIG} sets {name}, which is not served: {REFUSED[name]}")
        # PEFT switches its variants on with names of these two forms. Other unknown keys are
        # trainers' notes, which PEFT ignores too.
        if name.startswith("use_") or name.endswith("_config"):
            raise AdapterError(
                f"{PEFT_CONFIG} sets {name!r}, an option that loraplex does not know and that may "
                "change the maths. Upgrade loraplex, or remove the key if it only affects training."
            )


def _refuse_quoted_switches(given: Mapping[str, Any]) -> None:
    for name in _SWITCHES:
        if isinstance(given.get(name), str):
            raise AdapterError(
                f'{PEFT_CONFIG} has {name} in quotes, and PEFT takes even "false" for true. Write '
                "the bool without quotes."
            )


def _check_values(config: PeftConfig) -> None:
    if config.task_type in ("TOKEN_CLS", "QUESTION_ANS"):
        raise AdapterError(
            f"{PEFT_CONFIG} has task_type {config.task_type}, whose head scores every token. Only "
            "CAUSAL_LM and SEQ_CLS are served. Train it as one of those."
        )
    # An alpha beyond this would overflow float32.
    if not all(abs(alpha) < 1e30 for alpha in (config.lora_alpha, *config.alpha_pattern.values())):
        raise AdapterError(f"{PEFT_CONFIG}: lora_alpha and alpha_pattern must be finite numbers.")
    init = config.init_lora_weights
    if isinstance(init, bool) or init.lower() in PLAIN_INITS:
        return
    found = f"{PEFT_CONFIG} has init_lora_weights {init!r}"
    for prefix, (method, remedy) in BASE_CHANGING_INITS.items():
        if init.lower().startswith(prefix):
            raise AdapterError(f"{found}: {method} weights need a changed base model. {remedy}")
    raise AdapterError(
        f"{found}, which loraplex does not know. If it leaves the base weights unchanged, set the "
        "option to true."
    )
