"""This module parses the name of a tensor in a PEFT file, however the trainer spelled it."""

import re
from typing import Literal, NamedTuple

Role = Literal[
    # These are the parts of a low-rank update.
    "a", "b", "embedding_a", "embedding_b", "magnitude", "lora_bias",
    # For these two, a key's `parameter` is whatever follows `experts` in the name.
    "experts_a", "experts_b",
    # These are whole parameters: one whose owner the name does not state, the base model's own, and
    # a trained copy.
    "parameter", "base", "copy",
    "token_rows", "training",
]  # fmt: skip

# torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# PEFT, DistributedDataParallel, TRL's value-head wrapper and multimodal shells put these in front.
_PREFIX = re.compile(r"((base_model|model|module|pretrained_model|language_model)\.)*")
# This is the part of that prefix which lies outside the base model.
_OUTER = re.compile(r"^((base_model|model|module|pretrained_model)\.)*base_model\.model\.")
_NAME = r"(?:\.[^.]+)??"  # This matches the adapter's name, where the trainer left it in.
_PARAMETER = r"\.(?P<parameter>weight|bias)"
_OF_EXPERTS = r"(?<=\.experts)(?P<parameter>\.base_layer|\.\d{1,9}\.\w+|\.w[123]|)"
_ENDINGS: dict[Role, str] = {
    "experts_a": rf"{_OF_EXPERTS}\.lora_A{_NAME}\.weight",
    "experts_b": rf"{_OF_EXPERTS}\.lora_B{_NAME}\.weight",
    "a": rf"\.lora_A{_NAME}\.weight",
    "b": rf"\.lora_B{_NAME}\.weight",
    "lora_bias": rf"\.lora_B{_NAME}\.bias",
    "embedding_a": rf"\.lora_embedding_A{_NAME}",
    "embedding_b": rf"\.lora_embedding_B{_NAME}",
    "magnitude": rf"\.lora_magnitude_vector{_NAME}(?:\.weight)?",
    "token_rows": rf"\.token_adapter\.trainable_tokens_delta{_NAME}",
    "training": r"\.lora_(?:velora_embed|monteclora_sampler)\b.*",
    "base": rf"\.(?:token_adapter\.base_layer|base_layer|original_module){_PARAMETER}",
    "copy": rf"\.modules_to_save{_NAME}{_PARAMETER}",
    "parameter": _PARAMETER,
}
_PATTERNS = {role: re.compile(f"{ending}$") for role, ending in _ENDINGS.items()}


class Key(NamedTuple):
    module: str
    role: Role
    parameter: str = "weight"


def parse_key(name: str) -> Key | None:
    """Return the tensor's role, and its module as the file spells it."""
    name = unwrapped(name)
    for role, pattern in _PATTERNS.items():
        if found := pattern.search(name):
            return Key(name[: found.start()], role, found.groupdict().get("parameter", "weight"))
    return None


def unwrapped(name: str) -> str:
    """Return the name without the parts that PEFT and the trainer's wrappers added to it."""
    return _OUTER.sub("", _WRAPPERS.sub("", name), count=1)


def bare(name: str) -> str:
    """Return the part of a name that all its spellings share, such as `layers.0.mlp.up_proj`."""
    return _PREFIX.sub("", name, count=1)
