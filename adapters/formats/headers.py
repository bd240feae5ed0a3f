"""This module counts an adapter's values from its files' headers, before any tensor is read."""

import math
from pathlib import Path

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats import triton_npy
from adapters.formats.peft.keys import Role, parse_key
from adapters.formats.peft.names import ModelNames
from adapters.formats.peft.parts import FACTORS
from adapters.formats.tensors import read_header_size, read_shapes
from adapters.sources.files import PICKLE, SAFETENSORS, AdapterFiles, file_size, find_files
from adapters.spec import ModelSpec

_LOW_RANK: tuple[Role, ...] = (*FACTORS, "experts_a", "experts_b", "magnitude", "lora_bias")
_LONG_HEADER = 2**18
"""A header of this many bytes lists about 2,000 tensors."""


def low_rank_values_over(limit: int, folder: Path, spec: ModelSpec) -> int | None:
    """Return how many values the low-rank updates have at least, if that is more than `limit`.

    An engine must keep all of these. Other tensors are not counted, since a saved embedding or
    head may turn out to be the base model's own, and those of a vision tower are left out.
    """
    try:
        files = find_files(folder)
        # Parsing the names takes milliseconds under the GIL, which a small file is spared.
        if files.weights.name == SAFETENSORS and _most_values(files) <= limit:
            return None
        count = _count_peft(files, spec) if files.format == "peft" else _count_npy(files, spec)
    except AdapterUnavailableError:
        raise
    except AdapterError:
        return None  # The reader meets the same fault, and explains it.
    return count if count > limit else None


def has_many_tensors(folder: Path) -> bool:
    """A pickled file cannot tell without being parsed, so it is taken to have many."""
    weights = find_files(folder).weights
    if weights.name == SAFETENSORS:
        return read_header_size(weights) > _LONG_HEADER
    return weights.name == PICKLE


def _most_values(files: AdapterFiles) -> int:
    """Return what the weights file could hold. No dtype that is served has under two bytes."""
    return file_size(files.weights) // 2


def _count_peft(files: AdapterFiles, spec: ModelSpec) -> int:
    shapes = read_shapes(files.weights)
    names = ModelNames(spec, shapes)
    return sum(
        math.prod(shape)
        for name, shape in shapes.items()
        if (key := parse_key(name)) and key.role in _LOW_RANK and not names.is_tower(name)
    )


def _count_npy(files: AdapterFiles, spec: ModelSpec) -> int:
    # A damaged config can claim any rank. A fused row's A serves three modules.
    return min(triton_npy.count_values(files, spec), 3 * _most_values(files))
