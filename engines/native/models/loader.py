"""Loads a checkpoint into transformers' own model, which knows each family's names for tensors.

The files are memory-mapped. A decoder then moves the tensors to its device and layout one at a
time, so there is never a second copy of the weights.
"""

import copy
import ctypes
import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_utils import load_state_dict

from adapters.spec import ModelSpec
from engines.native.models.config import ModelConfig
from engines.native.models.errors import UnsupportedModelError, summarize
from engines.native.models.placeholders import Placeholders
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.models.stored_experts import ExpertPlaceholders
from engines.native.quantization.scheme import Format
from engines.native.quantization.stored import FLOATS, StoredModule
from engines.protocol import StartupError

Item = TypeVar("Item")
Result = TypeVar("Result")

_LAYER_NUMBER = re.compile(r"\.\d+\.")


def open_tensors(folder: Path) -> dict[str, Tensor]:
    """Map the checkpoint's files. Pickled ones are read weights-only, so they run no code."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        path, index = folder / name, folder / f"{name}.index.json"
        if path.exists() or index.exists():
            break
    else:
        raise StartupError(
            f"{folder} has no model.safetensors or pytorch_model.bin, whole or in shards. "
            "Serve a checkpoint in transformers' format."
        )
    tensors: dict[str, Tensor] = {}
    try:
        files = [name]
        if not path.exists():
            path = index
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        for file in files:
            path = folder / file
            tensors |= load_state_dict(str(path), weights_only=True)
    except Exception as error:  # A damaged file raises nearly any type of error.
        raise StartupError(
            f"Cannot read {path}: it is missing, damaged, or holds more than tensors "
            f"({summarize(error)}). Download it again, or save the model as safetensors."
        ) from error
    return {name: value for name, value in tensors.items() if isinstance(value, Tensor)}


def stored_dtype(tensors: dict[str, Tensor]) -> torch.dtype | None:
    """Return the dtype that all the unquantised weights have, if they have the same one."""
    endings = "weight", "A_log", "dt_bias"
    dtypes = {tensor.dtype for name, tensor in tensors.items() if name.endswith(endings)}
    dtypes.intersection_update(FLOATS)
    return dtypes.pop() if len(dtypes) == 1 else None


def load_model(
    tensors: dict[str, Tensor],
    model: ModelConfig,
    dtype: torch.dtype,
    progress: Callable[[str], None],
    *,
    cut_short: bool = False,
    expand: bool = False,
) -> Any:
    """Return transformers' model on the CPU, without its towers, and empty `tensors`.

    With `cut_short`, the operator may have asked for fewer layers than the checkpoint has.
    Each quantised module is a `QuantizedLinear`, which with `expand` gives a plain matrix.
    """
    spec, scheme = model.spec, model.scheme
    experts = ExpertPlaceholders(tensors, spec, scheme, dtype)
    placeholders = Placeholders(tensors, scheme.formats if scheme else (), spec, dtype)
    for name, tensor in tensors.items():
        if name.endswith(("weight", ".weight_packed")) and tensor.dtype not in FLOATS:
            reason = (
                f"it is quantised in a way that its config does not name ({name} is {tensor.dtype})"
            )
            raise UnsupportedModelError(spec.model_type, reason, "Serve the unquantised model.")
    config = copy.deepcopy(model.hf)
    if spec.experts:  # The other implementations are only for some dtypes and sizes.
        config._experts_implementation = "eager"
    if spec.tied:
        _keep_stored_head(tensors, spec, config)
    try:
        loaded, report = model.hf_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            generation_config=GenerationConfig(),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no error type of its own for this.
        raise StartupError(f"transformers cannot load the weights: {summarize(error)}") from error
    tensors.clear()

    report["unexpected_keys"] = set(report["unexpected_keys"]) - placeholders.spare_biases(loaded)
    towers = tuple(f"{tower}." for tower in spec.towers)
    for name, fault in _faults(report, model, cut_short):
        if not name.startswith(towers):
            raise StartupError(f"The weights do not match config.json: {name} {fault}.")
    if unused := sorted(report["unexpected_keys"]):
        progress(f"Ignoring {len(unused)} tensors that the model does not use, such as {unused[0]}")
    for tower in sorted(spec.towers):
        progress(f"Leaving out {tower}, which text does not pass through")
        loaded.get_submodule(tower).to("meta")
    experts.replace(loaded.requires_grad_(False), expand=expand)
    placeholders.replace(loaded, expand=expand)
    if scheme and scheme.at_load:
        _quantize_at_load(loaded, spec, scheme.formats[0], expand)
    return loaded


def map_on(
    device: torch.device, load: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Load each item. For a GPU this uses threads, since one cannot keep its link busy."""
    if device.type == "cuda":
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(torch.inference_mode()(load), items))
        _release_freed_memory()
        return results
    results = []
    for item in items:
        results.append(load(item))
        _release_freed_memory()
    return results


def _release_freed_memory() -> None:
    """glibc keeps the pages of freed tensors, which would add up to a second copy of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _quantize_at_load(loaded: Any, spec: ModelSpec, format: Format, expand: bool) -> None:
    """Have the decoder's linear modules, but for the head and routers, quantised when read."""
    for name, module in spec.modules.items():
        if module.kind == "linear" and name != spec.head and not module.router:
            plain = loaded.get_submodule(name)
            matrix = plain.weight.data.T if module.transposed else plain.weight.data
            stored = StoredModule(name, {"weight": matrix})
            loaded.set_submodule(name, QuantizedLinear(plain, stored, format, expand))


def _keep_stored_head(tensors: dict[str, Tensor], spec: ModelSpec, config: Any) -> None:
    """transformers 4 overwrites a tied head with the embedding, even one that is not stored."""

    def stored(module: str) -> Tensor | None:
        ending = f".{module.rpartition('.')[2]}.weight"
        return next((one for name, one in tensors.items() if f".{name}".endswith(ending)), None)

    head, embedding = stored(spec.head), stored(spec.embedding)
    if head is None:
        return
    if embedding is None:
        tensors[f"{spec.embedding}.weight"] = head
    elif not torch.equal(head, embedding):
        config.tie_word_embeddings = False
        config.get_text_config(decoder=True).tie_word_embeddings = False


def _faults(report: dict[str, Any], model: ModelConfig, cut_short: bool) -> list[tuple[str, str]]:
    """List the tensors that show that the config describes another model, each with its fault."""
    faults = [(name, "is missing") for name in report["missing_keys"]]
    for mismatch in report["mismatched_keys"]:
        if isinstance(mismatch, str):  # transformers 4 gives only the name.
            faults.append((mismatch, "has another shape"))
        else:
            name, found, expected = mismatch
            faults.append((name, f"is {tuple(found)}, but should be {tuple(expected)}"))
    # Other heads and old buffers are harmless, but a further layer, bias or scale is not.
    in_any_layer = {_LAYER_NUMBER.sub(".N.", name) for name in model.spec.parameters}
    # A quantiser may also put a scale between two modules, as AWQ does after some activations.
    parents = {name.rpartition(".")[0] + "." for name in model.spec.modules}
    in_layers = tuple(filter(_LAYER_NUMBER.search, parents))
    for name in report["unexpected_keys"]:
        module, _, own = name.rpartition(".")
        of_further_layer = _LAYER_NUMBER.sub(".N.", name) in in_any_layer and not cut_short
        is_scale = model.scheme and "scale" in own and name.startswith(in_layers)
        if of_further_layer or is_scale or module in model.spec.modules:
            faults.append((name, "should be absent"))
    return sorted(faults)
