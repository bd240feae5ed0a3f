"""This module reads the pair of .npy files in which Triton Inference Server keeps an adapter.

Row i of the config is (module id, layer, rank) and perhaps a DoRA flag. Row i of the weights is A,
then B with the scale already in it, then DoRA's magnitudes if flagged, then zeros. The files hold
no sizes, so the zeros are the only sign that they fit this model.
"""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adapters.adapter import Adapter, LowRank
from adapters.errors import AdapterError
from adapters.formats.digest import make_adapter
from adapters.formats.tensors import checked
from adapters.sources.faults import raise_if_passing
from adapters.sources.files import NPY_CONFIG, NPY_WEIGHTS, AdapterFiles, file_size
from adapters.spec import ModelSpec, layer_of, name_in_layer

MODULES = {
    0: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    1: ("self_attn.q_proj",),
    2: ("self_attn.k_proj",),
    3: ("self_attn.v_proj",),
    4: ("self_attn.o_proj",),
    5: ("mlp.gate_proj",),  # TensorRT-LLM calls this module mlp_h_to_4h.
    6: ("mlp.down_proj",),
    7: ("mlp.up_proj",),  # TensorRT-LLM calls this module mlp_gate.
}
_OTHER_MODEL = "Serve the base model that the adapter was trained on."
_CONVERT_AGAIN = "Convert the adapter again, or serve the PEFT folder that it was made from."


def read_triton_npy(files: AdapterFiles, spec: ModelSpec) -> Adapter:
    rows, weights = read_pair(files)
    low_rank: dict[str, LowRank] = {}
    places = _places(spec)
    for index, (row, values) in enumerate(zip(rows, weights, strict=True)):
        modules = _modules(index, row, spec, places)
        for module, update in _updates(index, row, values, spec, modules).items():
            if low_rank.setdefault(module, update) is not update:
                raise AdapterError(f"{NPY_CONFIG}: row {index} repeats {module}. {_CONVERT_AGAIN}")
    _refuse_divided_magnitudes([u.magnitude for u in low_rank.values() if u.magnitude is not None])
    return make_adapter("triton-npy", low_rank, {}, {})


def read_pair(files: AdapterFiles) -> tuple[list[list[int]], Tensor]:
    """Return the config's rows, each with four columns, and the weights as [rows, width]."""
    rows, weights = _read_config(files.config), _load(files.weights)
    if len(rows) != len(weights):
        raise AdapterError(
            f"{NPY_CONFIG} has {len(rows)} rows and {NPY_WEIGHTS} has {len(weights)}, "
            f"so they are not a pair. {_CONVERT_AGAIN}"
        )
    return rows, checked(_to_torch(weights), NPY_WEIGHTS)


def count_values(files: AdapterFiles, spec: ModelSpec) -> int:
    """Return how many values the modules' updates have, from the config alone."""
    count, places = 0, _places(spec)
    for index, row in enumerate(_read_config(files.config)):
        _, _, rank, dora = row
        for name in _modules(index, row, spec, places):
            module = spec.modules[name]
            count += rank * (module.inputs + module.outputs) + dora * module.outputs
    return count


def _places(spec: ModelSpec) -> dict[tuple[int | None, str], str]:
    return {(layer_of(module), name_in_layer(module)): module for module in spec.modules}


def _read_config(file: Path) -> list[list[int]]:
    config = _load(file)
    # Adding a column with np.append or np.hstack turns the integers into floats.
    whole = config.dtype.kind in "iuf" and np.isfinite(config).all() and not (config % 1).any()
    if not whole or config.shape[1] not in (3, 4):
        raise AdapterError(
            f"{NPY_CONFIG} is {config.dtype} with {config.shape[1]} columns, where whole numbers "
            f"in 3 or 4 columns are expected. {_CONVERT_AGAIN}"
        )
    rows = [[*map(int, row), 0][:4] for row in config.tolist()]
    for index, (module_id, layer, rank, dora) in enumerate(rows):
        if module_id not in MODULES:
            raise AdapterError(
                f"{NPY_CONFIG}: row {index} has module id {module_id}, and only 0 to 7 are read "
                f"(no cross attention, experts or fused gate_up_proj). {_OTHER_MODEL}"
            )
        if layer < 0 or rank < 1 or dora not in (0, 1):
            raise AdapterError(
                f"{NPY_CONFIG}: row {index} is {config[index].tolist()}, where a module id, a "
                f"layer, a positive rank and a DoRA flag of 0 or 1 are expected. {_CONVERT_AGAIN}"
            )
    return rows


def _load(file: Path) -> NDArray[Any]:
    try:
        with file.open("rb") as stream:
            # Given a real file, NumPy reads it in C and takes an I/O error for the file's end.
            reader: Any = SimpleNamespace(read=stream.read)
            array = np.lib.format.read_array(reader, allow_pickle=False)
    except Exception as error:  # The header is parsed as Python, so damage raises many types.
        if not (isinstance(error, MemoryError) and _claims_too_much(error, file)):
            raise_if_passing(error)
        raise AdapterError(
            f"{file.name} is cut short or is not a plain .npy array ({error}). "
            "Wait for the copy to end, or copy it again."
        ) from None
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size:
        raise AdapterError(
            f"{file.name} has shape {list(array.shape)}, where [1, rows, columns] or "
            f"[rows, columns] is expected. {_CONVERT_AGAIN}"
        )
    return array


def _claims_too_much(error: MemoryError, file: Path) -> bool:
    """Return whether the array that NumPy failed to allocate is larger than its whole file."""
    return math.prod(getattr(error, "shape", ())) > file_size(file)


def _to_torch(array: NDArray[Any]) -> Tensor:
    if array.dtype == np.dtype("V2"):  # NumPy has no bfloat16, so the converter stores raw bits.
        return torch.from_numpy(np.ascontiguousarray(array).view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise AdapterError(
            f"{NPY_WEIGHTS} has dtype {array.dtype}, where float16, float32 or bfloat16 (V2) is "
            f"expected. {_CONVERT_AGAIN}"
        )
    return torch.from_numpy(np.ascontiguousarray(array, dtype=array.dtype.newbyteorder("=")))


def _modules(
    index: int, row: list[int], spec: ModelSpec, places: dict[tuple[int | None, str], str]
) -> list[str]:
    """Return the full names of the modules that a row updates."""
    module_id, layer, *_ = row
    if layer >= spec.layers:
        raise AdapterError(
            f"{NPY_CONFIG}: row {index} is for layer {layer}, but the model has {spec.layers} "
            f"layers, counted from 0. {_OTHER_MODEL}"
        )
    for name in MODULES[module_id]:
        if (layer, name) not in places:
            raise AdapterError(
                f"{NPY_CONFIG}: row {index} has module id {module_id}, which needs {name}, and "
                f"layer {layer} of this {spec.model_type} model has no such module. "
                "Serve the PEFT folder that the files were made from."
            )
    return [places[layer, name] for name in MODULES[module_id]]


def _updates(
    index: int, row: list[int], values: Tensor, spec: ModelSpec, modules: list[str]
) -> dict[str, LowRank]:
    module_id, layer, rank, dora = row
    names = MODULES[module_id]
    widths = [spec.modules[module].outputs for module in modules]
    inputs, outputs = spec.modules[modules[0]].inputs, sum(widths)
    sizes = [rank * inputs, outputs * rank, outputs if dora else 0]
    used = sum(sizes)
    if used > len(values) or values[used:].any():
        found = int(values.nonzero().max()) + 1 if used <= len(values) else len(values)
        raise AdapterError(
            f"{NPY_WEIGHTS}: row {index} ({' + '.join(names)} of layer {layer}, rank {rank}) has "
            f"{found:,} values, where the model needs {used:,}. {_OTHER_MODEL}"
        )
    # The slice is cloned so that the row's padding can be freed.
    a, b, magnitude = values[:used].clone().split(sizes)
    magnitudes = magnitude.split(widths) if dora else [None] * len(names)
    parts = zip(modules, b.view(outputs, rank).split(widths), magnitudes, strict=True)
    return {
        module: LowRank(a.view(rank, inputs), part, 1.0, vector) for module, part, vector in parts
    }


def _refuse_divided_magnitudes(magnitudes: list[Tensor]) -> None:
    """Refuse DoRA magnitudes that may already have been divided by the weights' norms.

    TensorRT-LLM's normalize_weights.py does that division, which leaves them near 1. The files do
    not say whether it ran.
    """
    near_one = [vector for vector in magnitudes if 0.85 < float(vector.float().median()) < 1.15]
    if 2 * len(near_one) > len(magnitudes):
        raise AdapterError(
            f"{NPY_WEIGHTS}: most DoRA magnitudes are near 1, so they may already be divided by "
            "the weights' norms (normalize_weights.py), and the file does not say. "
            "Serve the PEFT folder as it was before that step."
        )
