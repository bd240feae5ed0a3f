"""This module handles `--engine-option`, which passes more arguments to the `LLM` constructor."""

from collections.abc import Mapping
from typing import Any

from engines.protocol import StartupError

_SET_BY_FLAG = {
    "model": "MODEL",
    "dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
    "tensor_parallel_size": "--tensor-parallel-size",
    "pipeline_parallel_size": "--pipeline-parallel-size",
    "max_seq_len": "--max-model-len",
    "max_batch_size": "--max-num-seqs",
    "max_num_tokens": "--max-num-batched-tokens",
    "kv_cache_config.free_gpu_memory_fraction": "--gpu-memory-utilization",
    "lora_config.lora_dir": "--adapters",
    "lora_config.max_loras": "--adapter-memory",
    "lora_config.max_cpu_loras": "--adapter-host-memory",
}
_RELIED_ON = (
    "backend",
    "enable_iter_perf_stats",
    "lora_config.trtllm_modules_to_hf_modules",
    "max_beam_width",
    "num_postprocess_workers",
    "sampler_type",
    "skip_tokenizer_init",
)


class EngineOptions:
    """Options are kept by dotted name, so `a.b=1` and `a={"b": 1}` are the same option."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._values = _flatten(options)
        for name, flag in _SET_BY_FLAG.items():
            if name in self._values:
                raise StartupError(f"--engine-option {name}: use {flag} instead.")
        for name in _RELIED_ON:
            self.forbid(name, "loraplex relies on its own setting")

    def forbid(self, name: str, reason: str) -> None:
        if any(f"{given}.".startswith(f"{name}.") for given in self._values):
            raise StartupError(f"--engine-option {name} cannot be set: {reason}. Leave it out.")

    def get(self, name: str, default: Any) -> Any:
        return self._values.get(name, default)

    def count(self, name: str, default: int) -> int:
        value = self.get(name, default)
        if name in self._values and (type(value) is not int or value < 1):
            raise StartupError(f"--engine-option {name} takes a positive integer, not {value!r}.")
        return int(value)

    def take_count(self, name: str, default: int) -> int:
        """Remove and return an option that is meant for loraplex instead of the constructor."""
        value = self.count(name, default)
        self._values.pop(name, None)
        return value

    def drop(self, *names: str) -> None:
        """Remove these options, and all that are nested in them."""
        for given in list(self._values):
            if any(f"{given}.".startswith(f"{name}.") for name in names):
                del self._values[given]

    def over(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return `arguments` with the options merged in, nested as the constructor takes them."""
        nested: dict[str, Any] = {}
        for name, value in (_flatten(arguments) | self._values).items():
            *parents, last = name.split(".")
            level = nested
            for parent in parents:
                if not isinstance(level.get(parent), dict):
                    level[parent] = {}
                level = level[parent]
            level[last] = value
        return nested


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{name}.{inner}": leaf for inner, leaf in _flatten(value).items()}
        else:
            flat[name] = value
    return flat
