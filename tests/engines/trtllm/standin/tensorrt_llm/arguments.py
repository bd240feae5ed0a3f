"""The constructor's and a request's arguments. An unknown name or a wrong type is an error.

The names and defaults are those of upstream's llmapi/llm_args.py, lora_helper.py,
sampling_params.py and executor/request.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from tensorrt_llm.version import OLD


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class KvCacheConfig(Strict):
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = Field(0.9, gt=0, lt=1)
    host_cache_size: int | None = None
    tokens_per_block: int = 32
    dtype: str = "auto"


class LoraConfig(Strict):
    lora_dir: list[str] = []
    max_lora_rank: int = 64
    lora_target_modules: list[str] = []
    max_loras: int | None = None
    max_cpu_loras: int | None = None


class PeftCacheConfig(Strict):
    optimal_adapter_size: int = 8
    max_adapter_size: int = 64


class SharedArguments(Strict):
    model: str
    tokenizer: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    dtype: str = "auto"
    max_batch_size: int = 2048
    max_seq_len: int | None = None
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    enable_lora: bool = False
    lora_config: LoraConfig | None = None
    peft_cache_config: PeftCacheConfig = PeftCacheConfig()
    guided_decoding_backend: Literal["xgrammar"] | None = None
    gather_generation_logits: bool = False


_SAMPLERS = ("auto", "TorchSampler", *(["TRTLLMSampler"] if OLD else []))  # TensorRT-LLM#18232


class PytorchArguments(SharedArguments):
    guided_decoding_backend: Literal["xgrammar", "llguidance"] | None = None
    cuda_graph_config: dict | None = {}
    sampler_type: Literal[_SAMPLERS] = "auto"
    disable_overlap_scheduler: bool = False
    enable_iter_perf_stats: bool = False
    stream_interval: int = 1
    enable_attention_dp: bool = False
    env_overrides: dict[str, str] = {}  # TensorRT-LLM#9104
    pp_partition: list[int] | None = None
    if not OLD:  # _torch/model_config.py
        model_kwargs: dict = {}


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: str | None = None
    grammar: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    max_tokens: int = 32
    bad_token_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    embedding_bias: torch.Tensor | None = None
    logits_processor: Any = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    min_p: float | None = None
    logprobs: int | None = None
    guided_decoding: GuidedDecodingParams | None = None
    ignore_eos: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if min(self.temperature or 0, self.top_k or 0, self.top_p or 0) < 0:
            raise ValueError("temperature, top_k and top_p cannot be negative")
        if (self.top_p or 0) > 1:
            raise ValueError("top_p cannot be above 1")

    @property
    def greedy(self):
        """Leaving all three unset is greedy too (sampling_params.py)."""
        unset = self.temperature is None and self.top_k is None and self.top_p is None
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


@dataclass(slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""

    def __post_init__(self):
        if not Path(self.lora_path).exists():  # executor/request.py
            raise ValueError(f"lora_path ({self.lora_path}) does not exist")
