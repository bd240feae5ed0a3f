"""This module checks an activated LoRA (aLoRA), which leaves the start of a prompt unadapted."""

from adapters.adapter import Adapter
from adapters.errors import AdapterError
from adapters.sources.files import PEFT_CONFIG
from adapters.spec import ModelSpec


def check_activated(adapter: Adapter, spec: ModelSpec) -> None:
    """Refuse what PEFT applies to every token, since it cannot begin at the invocation."""
    if not (tokens := adapter.info.invocation_tokens):
        return
    option = f"{PEFT_CONFIG} sets alora_invocation_tokens"
    if max(tokens) >= spec.vocab:
        raise AdapterError(
            f"{option} with token {max(tokens)}, but the model has {spec.vocab} tokens. Serve the "
            "base model that the adapter was trained on."
        )
    faults = ["LoRA on the embedding"] if spec.embedding in adapter.low_rank else []
    faults += [f"a fully trained {name}" for name in adapter.replaced]
    faults += [f"trainable tokens in {name}" for name in adapter.token_rows]
    if any(update.magnitude is not None for update in adapter.low_rank.values()):
        faults.append("DoRA")
    if adapter.classifier is not None:
        faults.append("a classifier head")
    if faults:
        raise AdapterError(
            f"{option}, and the adapter also has {faults[0]}. Only plain LoRA on linear modules "
            "can begin at the invocation. Train it without one of the two."
        )
