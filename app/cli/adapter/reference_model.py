"""This module loads the base model for `adapter verify`, with transformers and in float32."""

import re
from typing import Any

import torch
from transformers import AutoConfig

from adapters.errors import LoraplexError
from engines.checkpoint import resolve_checkpoint
from engines.native.models.hf_config import auto_class

_QUANTIZED_TENSOR = re.compile(r"\.(weight_scale\w*|weight_packed|qweight)$")


def load_reference_model(name: str, device: str) -> tuple[Any, str | None]:
    """Return the model, and its `quant_method` if the checkpoint is quantised.

    Quantised weights are expanded, so that PEFT sees ordinary linear layers.
    """
    # Given a Hub id, transformers would wait for a failing Hub once for every file.
    folder, method = resolve_checkpoint(name), None
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        quantization = getattr(config, "quantization_config", None) or {}
        if quantization:
            method = str(quantization.get("quant_method", "bitsandbytes"))
            if method == "compressed-tensors":
                quantization["run_compressed"] = False
            elif method == "fp8":
                quantization["dequantize"] = True
        # The default attention, sdpa, leaves out Gemma 2's soft cap.
        model, loading = auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if method == "fp8" and (block := quantization.get("weight_block_size")):
            _check_whole_blocks(model, block)
        elif method == "bitsandbytes":
            model = model.dequantize().float()
        elif method == "compressed-tensors":
            from compressed_tensors.quantization import disable_quantization

            # The library would otherwise imitate the rounding of activations.
            model.apply(disable_quantization)
        model.to(device).eval()
        if method:
            # Some formats load anywhere, and fail only when their kernels first run.
            with torch.no_grad():
                model(torch.zeros(1, 1, dtype=torch.long, device=device))
    except Exception as error:  # transformers has no error type of its own.
        reason = " ".join(str(error).split())[:500]
        if method:
            raise _cannot_load_quantized(name, reason) from None
        raise LoraplexError(f"transformers cannot load the base model {name}: {reason}") from None
    # transformers only warns of a format that it does not know, and then has wrong weights.
    if any(map(_QUANTIZED_TENSOR.search, loading["unexpected_keys"])):
        raise _cannot_load_quantized(name, "It leaves out the weights' scales.")
    return model, method


def _check_whole_blocks(model: Any, block: list[int]) -> None:
    """Refuse a short last block, which transformers misreads because it takes all as equal."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            sides = zip(module.weight.shape, block, strict=True)
            if any(size > step and size % step for size, step in sides):
                raise ValueError(f"{name} is not a whole number of blocks of {block}.")


def _cannot_load_quantized(name: str, reason: str) -> LoraplexError:
    return LoraplexError(
        f"{name} is quantised, and transformers cannot run its format here. Pass --model with the "
        f"original model, which its model card usually names. The cause: {reason}"
    )
