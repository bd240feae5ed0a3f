"""Builds the engine for a model and a device: first from the config alone, then with weights."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from engines.native.backends.backend import Backend
from engines.native.backends.cpu import backend as cpu
from engines.native.backends.cpu.build import Library
from engines.native.device import choose_device
from engines.native.execution.kv_cache import KVCache, KVScales
from engines.native.execution.runner import ModelRunner
from engines.native.execution.state_cache import StateCache, block_tokens_on
from engines.native.lora.packing import pack
from engines.native.lora.reading import SizeLimit
from engines.native.lora.store import HostStore
from engines.native.memory import Budgets, least_quantized_bytes, split_memory
from engines.native.models.config import ModelConfig, read_config
from engines.native.models.decoder import Decoder
from engines.native.models.errors import UnsupportedModelError, summarize
from engines.native.models.families import Family, choose_decoder
from engines.native.models.loader import load_model, open_tensors, stored_dtype
from engines.native.models.quantized_linear import quantized_bytes
from engines.native.models.stored_experts import quantized_expert_bytes
from engines.native.models.transformers_decoder import TransformersDecoder, move_to_device
from engines.native.process.messages import Submit
from engines.native.proof import PROOF_PAGES, Proof
from engines.native.quantization.kv_scales import read_kv_scales, take_attention_scales
from engines.native.sampling.grammar import GrammarCompiler
from engines.native.scheduling.adapter_cache import AdapterCache
from engines.native.scheduling.core import EngineCore
from engines.native.scheduling.pages import PagePool
from engines.native.scheduling.scheduler import Scheduler
from engines.native.weights import dense
from engines.native.weights.fp8 import has_fp8_arithmetic
from engines.protocol import (
    OPT_IN_FEATURES,
    EngineConfig,
    EngineInfo,
    Request,
    Sampling,
    StartupError,
)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Report = Callable[[str], None]
"""It sends one line to the server's log."""
Wake = Callable[[], None]
"""It is called, from any thread, when background work has finished."""


@dataclass(frozen=True)
class Setup:
    """All that is decided before a weight is read."""

    config: EngineConfig
    model: ModelConfig
    family: Family | None
    """The fused decoder, or None for the transformers decoder."""
    device: torch.device
    dtype_name: str
    library: Library | None
    """The C kernels, if they serve."""
    expands_weights: bool
    """True if quantised weights are expanded at load, since a CPU has no kernels for them."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    def split_memory(self, quantized: dict[str, int] | None = None) -> Budgets:
        """`quantized` has the bytes of each quantised matrix, once the checkpoint is open."""
        stored = self.dtype
        if self.library and self.model.dtype == "bfloat16" and not self.model.scheme:
            stored = torch.bfloat16
        if self.expands_weights:
            quantized = {}
        elif quantized is None:
            quantized = least_quantized_bytes(self.model)
        return split_memory(self.config, self.model, self.device, self.dtype, stored, quantized)


def prepare(config: EngineConfig, progress: Report, warn: Report) -> Setup:
    """Refuse whatever config.json and the flags show to be impossible, memory included."""
    model = read_config(config)
    family = choose_decoder(config, model)
    device = choose_device(config, warn)
    fp8_kv = config.kv_cache_dtype == "fp8"
    if fp8_kv and device.type == "cuda" and not has_fp8_arithmetic(device):
        raise StartupError(
            "--kv-cache-dtype fp8 needs compute capability 8.9 or more, which "
            f"{torch.cuda.get_device_name()} lacks. Leave the flag out."
        )
    library = None
    if device.type == "cpu":
        # The C kernels cannot read an FP8 cache.
        dtype_name, library = cpu.choose(config.dtype, None if fp8_kv else family, progress)
    elif config.dtype != "auto":
        dtype_name = config.dtype
    else:
        dtype_name = model.dtype if model.dtype in DTYPES else "bfloat16"
    setup = Setup(config, model, family, device, dtype_name, library, device.type == "cpu")
    setup.split_memory()
    return setup


def build(setup: Setup, progress: Report, wake: Wake) -> tuple[EngineCore, EngineInfo]:
    try:
        return _build(setup, progress, wake)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "Too little memory on the GPU. Lower --gpu-memory-utilization, --kv-cache-memory or "
            "--max-num-batched-tokens, or stop what else is using it."
        ) from error
    except Exception as error:
        if setup.family or isinstance(error, StartupError):
            raise
        # The transformers decoder has run a family's own code, which can raise anything.
        reason = f"its code does not run on packed rows ({summarize(error)})"
        raise UnsupportedModelError(setup.model.spec.model_type, reason) from error


def _build(setup: Setup, progress: Report, wake: Wake) -> tuple[EngineCore, EngineInfo]:
    config, budgets = setup.config, setup.split_memory()
    progress(f"Loading the weights in {setup.dtype_name}")
    loaded, fp8_scales = _load(setup, progress)
    if setup.model.spec.tied and not _is_tied(loaded):
        # Whatever the config says, a stored head that is not the embedding is kept.
        setup = replace(setup, model=setup.model.untied())
    quantized = quantized_bytes(loaded, setup.dtype)
    quantized |= quantized_expert_bytes(loaded, setup.model.spec, setup.dtype)
    if not quantized:  # Whatever the config says, the tensors decide.
        setup = replace(setup, model=replace(setup.model, scheme=None))
    if not setup.expands_weights:
        # Nothing is on the GPU yet, and the sizes of the weights are now known.
        budgets = setup.split_memory(quantized)
    model = setup.model
    decoder, proof = _make_decoder(setup, loaded, budgets, fp8_scales)
    del loaded
    compiler = GrammarCompiler(config, model.spec.vocab)
    vocabulary = compiler.prepare()

    weights = decoder.weights
    kv_cache = _make_cache(model, weights.embedding, budgets, fp8_scales)
    trial = pack(proof.adapter, weights) if proof else None
    trial_bytes = trial.nbytes if trial else 0
    backend, store = _make_backend(setup, budgets, decoder, kv_cache, trial_bytes, progress, wake)
    processed = config.logprobs_mode == "processed_logprobs"
    runner = ModelRunner(
        decoder, kv_cache, backend, config.unknown_token_ids, processed_logprobs=processed
    )
    if proof and trial:
        progress("Checking the model's answers against transformers' own forward pass")
        placed = store.place(trial)
        while not store.is_ready(placed):
            time.sleep(0.001)
        proof.check(runner, placed)
        store.free(placed)
    wait([vocabulary])

    def new_core() -> EngineCore:
        pool = PagePool(budgets.pages, budgets.page_size)
        tiers = budgets.adapter_bytes, budgets.adapter_host_bytes
        adapters = AdapterCache(store, *tiers, config.max_loras, config.adapter_read_timeout)
        states = PagePool(budgets.state_slots, 1) if budgets.state_slots else None
        limits = budgets.max_sequences, budgets.max_tokens
        scheduler = Scheduler(pool, *limits, model.rope_boundary, states, budgets.kv_layout.windows)
        eos = config.eos_token_ids
        return EngineCore(scheduler, adapters, runner, compiler, eos, time.monotonic, wake)

    _warm_up(new_core(), budgets)
    return new_core(), _describe(setup, budgets, backend)


def _load(setup: Setup, progress: Report) -> tuple[Any, KVScales | None]:
    """Return transformers' model, and the KV cache's scales if it is to hold FP8."""
    model, tensors, dtype = setup.model, open_tensors(Path(setup.config.model)), setup.dtype
    scales, fp8_scales = take_attention_scales(tensors, model.spec), None
    if setup.config.kv_cache_dtype == "fp8":
        fp8_scales = read_kv_scales(scales, model.spec, model.trace.attention_by_layer)
        if not fp8_scales:
            progress("The checkpoint has no scales for the FP8 KV cache, so they are 1")
    if setup.family:
        # The fused decoder converts each tensor as it takes it, so they can stay in the file.
        dtype = stored_dtype(tensors) or dtype
    overridden = bool(setup.config.hf_overrides)
    loaded = load_model(
        tensors, model, dtype, progress, cut_short=overridden, expand=setup.expands_weights
    )
    return loaded, fp8_scales


def _is_tied(loaded: Any) -> bool:
    return loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


def _make_decoder(
    setup: Setup, loaded: Any, budgets: Budgets, fp8_scales: KVScales | None
) -> tuple[Decoder, Proof | None]:
    model, device, max_length = setup.model, setup.device, budgets.max_length
    lay_out: dense.LayOut = dense.for_torch
    if setup.library:
        lay_out = partial(dense.in_panels, lanes=setup.library.lanes)
    decoder: Decoder
    proof = None
    if setup.family:
        decoder = setup.family(loaded, model, device, setup.dtype, lay_out, max_length)
    else:
        experts = move_to_device(loaded, model, device)
        proof = Proof(loaded, experts, model, budgets, fp8_scales)
        decoder = TransformersDecoder(loaded, model, lay_out, max_length, experts)
    torch.cuda.empty_cache()
    return decoder, proof


def _make_cache(
    model: ModelConfig, like: torch.Tensor, budgets: Budgets, fp8_scales: KVScales | None
) -> KVCache:
    trace, layout, recurrent = model.trace, budgets.kv_layout, None
    sizes = max(budgets.pages, PROOF_PAGES * layout.groups), budgets.page_size, budgets.max_length
    if trace.delta_nets:
        layers, block_tokens = list(trace.delta_nets.values()), block_tokens_on(like.device)
        recurrent = StateCache(layers, like, budgets.state_slots, block_tokens)
    return KVCache(trace.attentions, like, *sizes, fp8_scales, recurrent, layout)


def _make_backend(
    setup: Setup,
    budgets: Budgets,
    decoder: Decoder,
    kv_cache: KVCache,
    trial_bytes: int,
    progress: Report,
    wake: Wake,
) -> tuple[Backend, HostStore]:
    config = setup.config
    if not setup.family:
        config = structs.replace(config, deterministic=False)
    if setup.device.type == "cuda":
        # This import needs Triton, which a machine without a GPU may lack.
        from engines.native.backends.cuda.backend import build_backend

        return build_backend(config, budgets, decoder, kv_cache, trial_bytes, progress, wake)
    if setup.library:
        backend = cpu.kernel_backend(decoder, kv_cache, setup.library)
    else:
        backend = cpu.reference_backend(decoder, kv_cache, config.deterministic)
    limit = SizeLimit.of(budgets.adapter_bytes, budgets.adapter_host_bytes)
    return backend, HostStore(decoder.weights, wake, limit)


def _warm_up(core: EngineCore, budgets: Budgets) -> None:
    """Run a few throw-away requests, so that no user waits for torch to load its own kernels."""
    plain = Sampling(max_tokens=min(3, budgets.max_length - 3))
    rich = structs.replace(plain, top_p=0.9, logprobs=2, presence_penalty=1, bad_words=((0,),))
    for key, (sampling, n) in enumerate([(plain, 1), (rich, 2), (plain, 24)]):
        request = Request(prompts=([0, 0, 0],), seeds=tuple(range(n)), sampling=sampling)
        core.handle(Submit(key, request))
        while core.step():
            pass


def _describe(setup: Setup, budgets: Budgets, backend: Backend) -> EngineInfo:
    device = setup.device.type
    if device == "cuda":
        device += f" ({torch.cuda.get_device_name()})"
    scheme = setup.model.scheme
    reason = backend.not_deterministic_because
    if not setup.family:
        reason = "the transformers decoder cannot promise it"
    return EngineInfo(
        name="native",
        device=device,
        dtype=setup.dtype_name,
        vocab_size=setup.model.spec.vocab,
        max_model_len=budgets.max_length,
        max_num_seqs=budgets.max_sequences,
        max_num_batched_tokens=budgets.max_tokens,
        max_loras=setup.config.max_loras,
        deterministic=reason is None,
        not_deterministic_because=reason,
        weight_bytes=budgets.weight_bytes,
        kv_cache_bytes=budgets.kv_bytes,
        kv_cache_tokens=budgets.kv_tokens,
        kv_page_tokens=budgets.page_size,
        adapter_bytes=budgets.adapter_bytes,
        adapter_host_bytes=budgets.adapter_host_bytes,
        model_impl="fused" if setup.family else "transformers",
        cuda_graphs=backend.cuda_graphs,
        quantization=scheme.name if scheme else None,
        weights_expanded=scheme is not None and setup.expands_weights,
        kv_cache_dtype=setup.config.kv_cache_dtype,
        state_slots=budgets.state_slots or None,
        state_bytes=budgets.state_bytes or None,
        opted_in=OPT_IN_FEATURES,
    )
