"""This module takes the heads that the base model does not have out of a PEFT file.

A classifier or reward head is served. PPO's value head is left out, as PEFT leaves it out.
"""

from msgspec.structs import replace
from torch import Tensor

from adapters.adapter import CLASSIFIER
from adapters.errors import AdapterError
from adapters.formats.peft.keys import bare, parse_key, unwrapped
from adapters.formats.peft.names import OTHER_MODEL
from adapters.formats.tensors import checked
from adapters.shape import HEAD_NAMES
from adapters.sources.files import PEFT_CONFIG
from adapters.sources.peft_config import PeftConfig

MAX_LABELS = 4096
_VALUE_HEAD = "v_head"
_SAVE_THE_HEAD = f"Train it with task_type SEQ_CLS, which saves the whole of `{CLASSIFIER}`."


def take_classifier(
    file: str, tensors: dict[str, Tensor], config: PeftConfig, hidden_size: int | None
) -> Tensor | None:
    """Remove the heads from `tensors`, and return the classifier's weight if there is one."""
    classifier = None
    for name in list(tensors):
        module = bare(unwrapped(name)).partition(".")[0]
        if module == _VALUE_HEAD:
            del tensors[name]
        elif module == CLASSIFIER:
            label, tensor, key = f"{file}: tensor {name!r}", tensors.pop(name), parse_key(name)
            if key and ".original_module." in name:
                continue  # This is the head from before training.
            if not key or key.role not in ("parameter", "copy") or key.parameter != "weight":
                raise AdapterError(f"{label} is not a classifier's whole weight. {_SAVE_THE_HEAD}")
            if classifier is not None:
                raise AdapterError(f"{label} is a second classifier. Save one adapter to a folder.")
            classifier = checked(tensor, label)
            _check_shape(label, classifier, hidden_size)
    if classifier is None and config.task_type == "SEQ_CLS":
        raise AdapterError(
            f"{PEFT_CONFIG} has task_type SEQ_CLS, but {file} has no {CLASSIFIER}.weight. Save the "
            "adapter again, or if it generates text, set task_type to CAUSAL_LM."
        )
    return classifier


def without_lm_head(config: PeftConfig) -> PeftConfig:
    """Return a classifier's config. Its model has no such head, but trainers may list one."""
    saved = [name for name in config.modules_to_save if name not in HEAD_NAMES]
    return replace(config, modules_to_save=saved)


def _check_shape(label: str, weight: Tensor, hidden_size: int | None) -> None:
    if weight.dim() != 2 or hidden_size not in (None, weight.shape[1]):
        raise AdapterError(
            f"{label} has shape {list(weight.shape)}, where the model needs "
            f"[labels, {hidden_size or 'hidden size'}]. {OTHER_MODEL}"
        )
    if len(weight) > MAX_LABELS:
        raise AdapterError(f"{label} has {len(weight)} labels, and the limit is {MAX_LABELS}.")
