"""This module tells whether a checkpoint was quantised by a method that rescales activations.

AWQ and SmoothQuant multiply a projection's input columns by scales, and divide the norm or the
projection before it by the same scales. The base model's function is kept. But an adapter that was
trained on the original model then reads inputs of other sizes, and answers differently.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines.checkpoint import RECIPE, read_quantization

_MODIFIER = re.compile(r"^[^#\n]*\b(AWQ|SmoothQuant)Modifier\b", re.MULTILINE)


def rescaling_method(folder: Path, overrides: Mapping[str, Any] | None = None) -> str | None:
    """Return "AWQ" or "SmoothQuant" if the checkpoint's files say that it was used."""
    quantization = read_quantization(folder, overrides)
    if str(quantization.get("quant_method")).lower() == "awq":
        return "AWQ"
    # ModelOpt has names such as W4A16_AWQ and W8A8_SQ_PER_CHANNEL, for the model or by layer.
    layers = quantization.get("quantized_layers")
    for part in (quantization, *(layers.values() if isinstance(layers, dict) else ())):
        words = str(part.get("quant_algo")).upper().split("_") if isinstance(part, dict) else []
        if "AWQ" in words:
            return "AWQ"
        if "SQ" in words:
            return "SmoothQuant"
    # The config that llm-compressor writes gives only the format. The method is in its recipe.
    try:
        modifier = _MODIFIER.search((folder / RECIPE).read_text("utf-8", errors="replace"))
    except OSError:
        return None
    return modifier[1] if modifier else None


def rescaling_warning(folder: Path, overrides: Mapping[str, Any] | None = None) -> str | None:
    """Return what the operator should know if the checkpoint is rescaled, and otherwise None."""
    method = rescaling_method(folder, overrides)
    if method is None:
        return None
    return (
        f"This checkpoint was quantised with {method}, which rescales the inputs that adapters "
        "read. An adapter that was trained on this checkpoint is fine, but one that was trained on "
        "the original model may answer differently. Measure how far with `loraplex adapter verify "
        "URL NAME PATH --model ORIGINAL`, or serve a copy that is not rescaled, such as plain FP8."
    )
