"""This table says what becomes of each of vLLM's flags and variables.

A flag that is the same in both servers, such as `--port`, needs no row. A test keeps the tables in
docs/from-vllm.md equal to this one.
"""

from app.cli.vllm import values
from app.cli.vllm.rules import Accepted, Mapped, Refused, Rule
from app.cli.vllm.values import respelled, to

TABLE: list[Rule] = [
    Mapped("--model MODEL", "`MODEL`.", to("model")),
    Mapped(
        "--lora-modules MODULE...",
        "One `--adapter` for each `NAME=PATH` or JSON object.",
        values.lora_modules,
    ),
    Mapped(
        "--max-lora-rank N",
        "No effect on the native engine, which takes any rank. On TensorRT-LLM, "
        "`--engine-option lora_config.max_lora_rank=N`.",
        values.max_lora_rank,
        trtllm_only=True,
    ),
    Mapped(
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        "`--allow-runtime-lora-updating`, unless an admin key is set.",
        to("allow_runtime_lora_updating"),
    ),
    Mapped(
        "VLLM_LORA_RESOLVER_CACHE_DIR DIR", "`--adapters`.", lambda folder: {"adapters": [folder]}
    ),
    Mapped("VLLM_BATCH_INVARIANT", "`--deterministic`.", to("deterministic")),
    Mapped(
        "--dtype NAME",
        "The same. `half` is `float16`, and `float` is `float32`.",
        respelled("dtype", {"half": "float16", "float": "float32"}),
    ),
    Mapped(
        "--kv-cache-dtype NAME",
        "`auto` or `fp8`. `fp8_e4m3` is `fp8`.",
        respelled("kv_cache_dtype", {"fp8_e4m3": "fp8"}),
    ),
    Mapped(
        "--model-impl NAME",
        "The same. `vllm` is `fused`.",
        respelled("model_impl", {"vllm": "fused"}),
    ),
    Mapped(
        "--quantization -q NAME",
        "`fp8` is the same, and `bitsandbytes` is `nf4`. The names of AWQ, GPTQ, "
        "compressed-tensors and ModelOpt have no effect, because a checkpoint says what it is. "
        "Others are refused.",
        values.quantization,
    ),
    Mapped(
        "--load-format NAME",
        "`bitsandbytes` is `--quantization nf4`. Readers of the usual weights have no effect. "
        "Others, such as `dummy`, `gguf` and `mistral`, are refused.",
        values.load_format,
    ),
    Mapped(
        "--logprobs-mode NAME",
        "`raw_logprobs` and `processed_logprobs` are the same. The modes that return logits are "
        "refused.",
        values.logprobs_mode,
    ),
    Mapped("--tensor-parallel-size -tp N", "The same.", to("tensor_parallel_size")),
    Mapped("--pipeline-parallel-size -pp N", "The same.", to("pipeline_parallel_size")),
    Mapped(
        "--kv-cache-memory-bytes SIZE",
        "`--kv-cache-memory`, in bytes. Here `8G` is binary, as in vLLM.",
        values.kv_cache_bytes,
    ),
    Mapped("--max-num-queued-reqs N", "`--max-queue`.", to("max_queue")),
    Mapped(
        "--structured-outputs-config JSON",
        "`reasoning_parser` is `--reasoning-parser`, and `backend` has no effect. Other keys are "
        "refused.",
        values.structured_outputs_config,
    ),
    Mapped("--hf-token [TOKEN]", "`HF_TOKEN`.", values.hf_token),
    Mapped("--download-dir DIR", "`HF_HUB_CACHE`.", to("HF_HUB_CACHE")),
    Mapped("--shutdown-timeout SECONDS", "`--drain-timeout`.", to("drain_timeout")),
    Mapped("VLLM_HTTP_TIMEOUT_KEEP_ALIVE SECONDS", "`--keep-alive`.", to("keep_alive")),
    Mapped(
        "--disable-log-requests, --disable-uvicorn-access-log",
        "`--no-log-requests`. `--enable-log-requests` is `--log-requests`.",
        lambda disabled: {"log_requests": not disabled},
    ),
    Mapped(
        "--log-level LEVEL, --uvicorn-log-level LEVEL, VLLM_LOGGING_LEVEL LEVEL",
        "`--log-level`. `trace` is `debug`, and `critical` is `error`.",
        values.log_level,
    ),
    Accepted(
        "--enable-lora, --enable-auto-tool-choice, --enable-chunked-prefill, "
        "--enable-prompt-tokens-details, --enable-request-id-headers, --enable-offline-docs, "
        "--exclude-tools-when-tool-choice-none, --enable-reasoning, --language-model-only",
        "loraplex always works this way.",
    ),
    Accepted(
        "--max-cpu-loras N",
        "Adapters in host memory have a budget in bytes, `--adapter-host-memory`.",
        explain=True,
    ),
    Accepted("--seed N", "Only a request's own `seed` makes its sampling repeat.", explain=True),
    Accepted("--scheduling-policy NAME", "A request's `priority` always counts."),
    Accepted("--max-logprobs N", "A request can ask for up to 20.", explain=True),
    Accepted(
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "The native engine refuses a context beyond the model's, unless `--hf-overrides` extends "
        "it.",
    ),
    Accepted(
        "--fully-sharded-loras, --specialize-active-lora, --lora-dtype NAME, "
        "--lora-extra-vocab-size N, --enable-mixed-moe-lora-format, --enable-moe-shared-loras",
        "They tune vLLM's kernels for adapters.",
    ),
    Accepted(
        "--enforce-eager, --compilation-config -cc JSON, --optimization-level -O JSON, "
        "--performance-mode NAME, --cudagraph-capture-sizes N..., --max-cudagraph-capture-size N, "
        "--max-seq-len-to-capture N, --attention-backend NAME, --attention-config -ac JSON, "
        "--kernel-config JSON, --moe-backend NAME, --linear-backend NAME, "
        "--enable-flashinfer-autotune, --disable-cascade-attn, --use-fp64-gumbel, "
        "--guided-decoding-backend NAME, --mamba-*, --gdn-*, --kda-*, VLLM_USE_V1, "
        "VLLM_ATTENTION_BACKEND NAME",
        "They choose and compile vLLM's kernels.",
    ),
    Accepted(
        "--block-size N, --swap-space GIB, --cpu-offload-gb GIB, --offload-*, --kv-offloading-*, "
        "--num-gpu-blocks-override N, --prefix-caching-hash-algo NAME, "
        "--disable-hybrid-kv-cache-manager, --enable-cumem-allocator, --watermark SHARE, "
        "VLLM_CPU_KVCACHE_SPACE GIB",
        "They tune vLLM's memory.",
    ),
    Accepted(
        "--async-scheduling, --stream-interval N, --num-scheduler-steps N, "
        "--max-num-scheduled-tokens N, --max-num-active-seqs N, --max-num-queued-tokens N, "
        "--max-num-partial-prefills N, --long-prefill-token-threshold N, "
        "--scheduler-reserve-full-isl, --speculative-config -sc JSON, --spec-*",
        "They tune vLLM's scheduler, or guess tokens ahead to save time.",
    ),
    Accepted(
        "--distributed-executor-backend NAME, --disable-custom-all-reduce, "
        "--enable-expert-parallel -ep, --enable-eplb, --eplb-config JSON, --all2all-backend NAME, "
        "--enable-dbo, --numa-*, --api-server-count -asc N, --renderer-num-workers N, "
        "--disable-frontend-multiprocessing, --max-parallel-loading-workers N, "
        "--model-loader-extra-config JSON, --safetensors-*, --ignore-patterns PATTERN..., "
        "--use-tqdm-on-load, VLLM_WORKER_MULTIPROC_METHOD NAME, VLLM_PLUGINS NAMES",
        "They arrange vLLM's processes and its loading.",
    ),
    Accepted("VLLM_PORT PORT", "It is an internal port of vLLM's, and never `--port`."),
    Accepted(
        "--limit-mm-per-prompt JSON, --mm-*, --skip-mm-profiling, --media-io-kwargs JSON, "
        "--allowed-local-media-path DIR, --allowed-media-domains DOMAIN..., "
        "--disable-chunked-mm-input, --interleave-mm-strings, --enable-tower-connector-lora, "
        "--video-*",
        "loraplex serves text only, and fetches no media.",
    ),
    Accepted(
        "--disable-log-stats, --disable-access-log-for-endpoints PATHS, --max-log-len N, "
        "--enable-log-outputs, --enable-log-deltas, --log-error-stack, --log-config-file FILE, "
        "--logging-config JSON, --enable-server-load-tracking, --enable-mfu-metrics, "
        "--kv-cache-metrics, --kv-cache-metrics-sample SHARE, --cudagraph-metrics, "
        "--show-hidden-metrics-for-version VERSION, --profiler-config JSON",
        "loraplex has its own metrics and log, which leaves out prompts, answers and probes.",
    ),
    Accepted(
        "--otlp-traces-endpoint URL, --collect-detailed-traces NAME...",
        "loraplex sends no traces.",
        explain=True,
    ),
    Accepted("--enable-tokenizer-info-endpoint", "It adds no route here.", explain=True),
    Accepted(
        "VLLM_SERVER_DEV_MODE",
        "`/server_info` is always served, and `/pause` and `/resume` are open to whoever may load "
        "adapters. vLLM's other routes for development do not exist.",
        explain=True,
    ),
    Refused(
        "--disable-prefix-caching",
        "The prefix cache is always on, so `--enable-prefix-caching` is accepted and its `--no-` "
        "form is not. To keep clients apart, give each its own `cache_salt`.",
    ),
    Refused(
        "--rope-scaling JSON, --rope-theta N, --disable-sliding-window, --hf-config-path SOURCE",
        "Change the model's config with `--hf-overrides` instead.",
    ),
    Refused(
        "--tokenizer-revision REVISION, --code-revision REVISION",
        "`--revision` chooses the version of the whole model. For another tokenizer, give its "
        "folder to `--tokenizer`.",
    ),
    Refused(
        "--tokenizer-mode NAME, --config-format NAME, --skip-tokenizer-init, --tokens-only",
        "loraplex reads Hugging Face's config and tokenizer. If the model has those, leave the "
        "flag out.",
        harmless=(False, "auto", "hf"),
    ),
    Refused(
        "--quantization-config JSON, --calculate-kv-scales, --kv-cache-dtype-skip-layers N..., "
        "--lora-target-modules NAME..., --default-mm-loras JSON, --watermark-config JSON",
        "Answers would differ, because loraplex has no such setting. If that is fine, leave the "
        "flag out.",
    ),
    Refused(
        "--runner NAME, --task NAME, --convert NAME, --pooler-config JSON, "
        "--enable-prompt-embeds, --enable-mm-embeds, --diffusion-config -dc JSON",
        "loraplex generates text from text. Keep this model on vLLM.",
        harmless=(False, "auto", "generate", "none"),
    ),
    Refused(
        "--chat-template-content-format NAME, --trust-request-chat-template, "
        "--reasoning-config JSON",
        "The server's chat template decides the prompt. Give another with `--chat-template`.",
        harmless=(False, "auto", "string"),
    ),
    Refused(
        "--response-role NAME, --enable-force-include-usage, --enable-per-request-metrics, "
        "--enable-return-routed-experts, --return-sampling-mask, --fingerprint-*",
        "Replies would not have the fields that clients expect of it. If none needs them, leave "
        "the flag out.",
        harmless=(False, "assistant"),
    ),
    Refused(
        "--middleware NAME, --tool-parser-plugin FILE, --reasoning-parser-plugin FILE, "
        "--logits-processors NAME..., --io-processor-plugin NAME, --scheduler-cls NAME, "
        "--worker-cls NAME, --worker-extension-cls NAME, --model-class-overrides JSON, "
        "--additional-config JSON, --tool-server ADDRESS",
        "loraplex runs no plug-ins, and one may check keys or change answers. Move that work to a "
        "proxy or the client.",
    ),
    Refused(
        "--kv-transfer-config JSON, --kv-events-config JSON, --ec-transfer-config JSON",
        "The KV cache stays in this server, so a peer would wait in vain. Run whole replicas "
        "without the flag.",
    ),
    Refused(
        "--weight-transfer-config JSON, --enable-sleep-mode",
        "A trainer cannot replace or free the base weights. Have it save adapters and call "
        "`/v1/load_lora_adapter`.",
    ),
    Refused(
        "--data-parallel-size -dp N, --nnodes -n N, --decode-context-parallel-size -dcp N, "
        "--prefill-context-parallel-size -pcp N, --data-parallel-*, --master-*, --node-rank -r N, "
        "--headless",
        "A server is one replica on one machine. Start several behind a balancer, or on Ray.",
        harmless=(False, "0", "1"),
    ),
    Refused("--device-ids IDS", "Choose GPUs with `CUDA_VISIBLE_DEVICES`."),
    Refused(
        "--ssl-ca-certs FILE, --ssl-cert-reqs N, --ssl-ciphers LIST, --enable-ssl-refresh",
        "loraplex checks no client certificates, keeps Python's ciphers, and reads its "
        "certificate once. For more, end TLS in a proxy.",
        harmless=(False, "0"),
    ),
    Refused(
        "--allow-credentials, --allowed-methods LIST, --allowed-headers LIST",
        "A page of `--allowed-origins` may use every method and header, but no cookies. If that "
        "is fine, leave the flag out.",
        harmless=(False, '["*"]'),
    ),
    Refused(
        "--disable-fastapi-docs, --h11-*",
        "`/docs` is always served, and `/openapi.json` behind the API key; the limits on headers "
        "are fixed. If that is fine, leave the flag out.",
    ),
    Refused(
        "--uds FILE, --root-path PATH, --grpc",
        "loraplex serves HTTP at the root of a TCP port. Use `--host` and `--port`, and let a "
        "proxy strip its prefix.",
    ),
    Refused(
        "VLLM_USE_MODELSCOPE",
        "The same id can be another model on Hugging Face's Hub. Download the model, give its "
        "folder, and unset the variable.",
    ),
]
