"""This module turns flags into the `LLM` constructor's arguments, or refuses them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.protocol import EngineConfig, StartupError
from engines.trtllm.capacity import Capacity, choose_capacity
from engines.trtllm.dtype import checkpoint_in, choose_dtype
from engines.trtllm.grammar import GrammarChecker
from engines.trtllm.model import Model, Split, read_model
from engines.trtllm.options import EngineOptions
from engines.trtllm.releases import Runtime
from engines.trtllm.targets import why_no_adapters


@dataclass(frozen=True, kw_only=True)
class LlmArguments:
    runtime: Runtime
    model: Model
    grammar_checker: GrammarChecker
    kwargs: dict[str, Any]
    device: str
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_tokens: int
    max_prompt: int
    """The executor takes prompts of at most this many tokens."""
    kv_block: int
    reuse_block: int | None
    """Only a prompt longer than this many tokens can reuse KV. It is None if block reuse is off."""
    fp8_kv_cache: bool
    kv_token_bytes: int | None
    capacity: Capacity | None
    no_adapters: str | None
    """If `capacity` is None, this says why no adapters are served."""


def check_model(config: EngineConfig, runtime: Runtime) -> None:
    """Refuse what the flags and config.json rule out, without the weights. This call blocks."""
    model, options = read_model(Path(config.model)), EngineOptions(config.options)
    _check(config, model, runtime)
    _max_model_len(config, model)
    _has_fp8_kv_cache(config, model, options)
    no_adapters = why_no_adapters(model, _split(config, model), runtime, options)
    choose_dtype(config, model, runtime, options, adapters=no_adapters is None)


def make_arguments(config: EngineConfig, runtime: Runtime, scratch: Path) -> LlmArguments:
    """Read the model's config and settle the constructor's arguments. This call blocks.

    The arguments may name files in `scratch`, so the caller must keep it while the model runs.
    """
    model, options = read_model(Path(config.model)), EngineOptions(config.options)
    _check(config, model, runtime)
    split = _split(config, model)
    no_adapters = why_no_adapters(model, split, runtime, options)
    dtype = choose_dtype(config, model, runtime, options, adapters=no_adapters is None)
    device, gpu_bytes = _gpu()
    build = model.build or {}
    length = _max_model_len(config, model)
    sequences = _within(config.max_num_seqs, "--max-num-seqs", build.get("max_batch_size"), 256)
    tokens = _within(
        config.max_num_batched_tokens, "--max-num-batched-tokens", build.get("max_num_tokens"), 8192
    )
    paged = model.build is None or bool(build["plugin_config"].get("use_paged_context_fmha"))
    block = options.count("kv_cache_config.tokens_per_block", 32)
    if paged and tokens < block:
        raise StartupError(
            f"--max-num-batched-tokens must be at least {block} on TensorRT-LLM, which splits "
            "prompts into whole KV blocks."
        )
    kwargs: dict[str, Any] = {
        "model": str(checkpoint_in(dtype, model, scratch)),
        "trust_remote_code": config.trust_remote_code,
        "tensor_parallel_size": config.tensor_parallel_size,
        "pipeline_parallel_size": config.pipeline_parallel_size,
        "max_batch_size": sequences,
        "max_num_tokens": tokens,
        "enable_chunked_prefill": paged,
        "kv_cache_config.enable_block_reuse": paged,
        "kv_cache_config.free_gpu_memory_fraction": min(config.gpu_memory_utilization, 0.99),
    }
    grammar_checker = GrammarChecker(config, model.vocab_size)
    if model.build is None:
        for name in runtime.release.pytorch_arguments:
            options.forbid(name, f"{runtime.name} would then give wrong answers")
        kwargs |= runtime.release.pytorch_arguments
        kwargs |= {"max_seq_len": length, "enable_iter_perf_stats": True}
        if config.kv_cache_dtype == "fp8":
            kwargs["kv_cache_config.dtype"] = "fp8"
        if grammar_checker.is_usable():
            kwargs["guided_decoding_backend"] = "llguidance"
    guided = options.get("guided_decoding_backend", kwargs.get("guided_decoding_backend"))
    # TensorRT-LLM needs its own tokenizer only for grammars.
    kwargs["skip_tokenizer_init"] = guided is None
    if guided is not None and config.tokenizer is not None:
        kwargs["tokenizer"] = config.tokenizer

    fp8_kv_cache = _has_fp8_kv_cache(config, model, options)
    kv_token_bytes = _kv_token_bytes(model, "fp8" if fp8_kv_cache else dtype, split)
    if config.kv_cache_memory is not None:
        if kv_token_bytes is None:
            raise StartupError(
                f"--kv-cache-memory cannot be turned into tokens for a {model.family} model. Use "
                "--engine-option kv_cache_config.max_tokens=N."
            )
        kwargs["kv_cache_config.max_tokens"] = config.kv_cache_memory // kv_token_bytes

    capacity = None
    if no_adapters is None:
        capacity = choose_capacity(
            config, model, runtime, options, dtype=dtype, split=split, gpu_bytes=gpu_bytes
        )
        kwargs |= capacity.arguments
        if model.build:
            kwargs["enable_lora"] = True
        elif runtime.release.fusion_breaks_adapters and _fusion_quantises(model, split):
            # The workers would not see a variable that this process sets after the import.
            kwargs["env_overrides.TRTLLM_LLAMA_EAGER_FUSION_DISABLED"] = "1"
    else:
        options.drop("lora_config", "peft_cache_config", "loraplex")
    max_prompt = length
    if not options.get("enable_chunked_prefill", paged):
        max_prompt = min(length, tokens, build.get("max_input_len") or length)
    return LlmArguments(
        runtime=runtime,
        model=model,
        grammar_checker=grammar_checker,
        kwargs=options.over(kwargs),
        device=device if split.gpus == 1 else f"{split.gpus} x {device}",
        dtype=dtype,
        max_model_len=length,
        max_num_seqs=sequences,
        max_num_tokens=tokens,
        max_prompt=max_prompt,
        kv_block=block,
        reuse_block=block if options.get("kv_cache_config.enable_block_reuse", paged) else None,
        fp8_kv_cache=fp8_kv_cache,
        kv_token_bytes=kv_token_bytes,
        capacity=capacity,
        no_adapters=no_adapters,
    )


def _check(config: EngineConfig, model: Model, runtime: Runtime) -> None:
    if config.device == "cpu":
        raise StartupError(f"{runtime.name} runs on GPUs only. For the CPU, use --engine native.")
    if config.deterministic:
        raise StartupError(f"{runtime.name} cannot honour --deterministic. Use --engine native.")
    if config.quantization:
        raise StartupError(
            f"{runtime.name} cannot honour --quantization, because it takes the weights as they "
            "are stored. Serve a checkpoint that is already quantised, or use --engine native."
        )
    if config.logprobs_mode != "raw_logprobs":
        raise StartupError(
            f"{runtime.name} cannot honour --logprobs-mode {config.logprobs_mode}. Leave it out, "
            "or use --engine native."
        )
    if config.model_impl != "auto":
        raise StartupError(
            "--model-impl chooses the native engine's decoder. Leave it out, or use "
            "--engine native."
        )
    if config.hf_overrides:
        raise StartupError(
            f"{runtime.name} cannot honour --hf-overrides. Edit config.json in a copy of the "
            "model, or use --engine native."
        )
    if model.has_own_code and runtime.release.always_trusts_code and not config.trust_remote_code:
        raise StartupError(
            f"{runtime.name} would run the Python code that the model's config.json names in "
            "auto_map. Allow that with --trust-remote-code, or use TensorRT-LLM 1.3 or --engine "
            "native."
        )
    if model.build is not None and not runtime.release.runs_prebuilt:
        raise StartupError(
            f"{runtime.name} no longer runs prebuilt engines. Serve the Hugging Face checkpoint, "
            "or use TensorRT-LLM 1.2."
        )


def _split(config: EngineConfig, model: Model) -> Split:
    return model.split or Split(config.tensor_parallel_size, config.pipeline_parallel_size)


def _fusion_quantises(model: Model, split: Split) -> bool:
    """Return whether upstream's fused all-reduce would quantise the activations that LoRA reads."""
    is_large_llama = model.family == "llama" and model.shape and model.shape.hidden > 4096
    is_float = re.search("FP[48]", model.quantization or "", re.IGNORECASE)
    return bool(is_large_llama and is_float and split.tensor > 1)


def _max_model_len(config: EngineConfig, model: Model) -> int:
    length = config.max_model_len or model.context
    if length is None:
        raise StartupError("The model's config states no context length. Set --max-model-len.")
    if model.context is not None and length > model.context and not model.stretchable:
        raise StartupError(f"--max-model-len can be at most {model.context} for this model.")
    return length


def _within(value: int | None, flag: str, built: int | None, default: int) -> int:
    if value and built and value > built:
        raise StartupError(f"{flag} can be at most {built}, as the engine was built.")
    return value or built or default


def _has_fp8_kv_cache(config: EngineConfig, model: Model, options: EngineOptions) -> bool:
    """Return whether the KV cache will be in FP8. Refuse the flag if it would have no effect."""
    if model.build is not None:
        # Upstream accepts `kv_cache_config.dtype` for a prebuilt engine, and ignores it.
        if config.kv_cache_dtype == "fp8" and not model.fp8_kv_cache:
            raise StartupError(
                "This engine was built without an FP8 KV cache. Leave --kv-cache-dtype out, or "
                "serve the Hugging Face checkpoint."
            )
        return model.fp8_kv_cache
    chosen = options.get("kv_cache_config.dtype", config.kv_cache_dtype)
    if config.kv_cache_dtype == "fp8" and chosen != "fp8":
        options.forbid("kv_cache_config.dtype", "it contradicts --kv-cache-dtype fp8")
    return model.fp8_kv_cache if chosen == "auto" else bool(chosen == "fp8")


def _kv_token_bytes(model: Model, kv_dtype: str, split: Split) -> int | None:
    """Return what a token takes on the fullest GPU. No GPU has less than one KV head."""
    if model.shape is None:
        return None
    width = {"fp8": 1, "float32": 4}.get(kv_dtype, 2)
    layers = math.ceil(model.shape.layers / split.pipeline)
    heads = math.ceil(model.shape.kv_heads / split.tensor)
    return 2 * layers * heads * model.shape.head_dim * width


def _gpu() -> tuple[str, int | None]:
    """Return the first GPU's name and memory size, without creating a CUDA context."""
    import torch

    if not torch.cuda.is_available():
        return "cuda", None  # The `LLM` constructor will report what is missing.
    card = torch.cuda.get_device_properties(0)
    return card.name, card.total_memory
