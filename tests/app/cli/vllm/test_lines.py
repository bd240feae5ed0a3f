"""Command lines of the kinds that vLLM's users have, and what each becomes."""

import shlex

import pytest

from tests.app.cli.vllm.lines import command, no_effect, note, refusal, settings, translated

# Each has the line for vLLM, the same in our own flags, and what has no effect.
LINES = {
    "a first try": (
        "org/base --enable-lora --lora-modules sql=org/sql-lora chat=/lora/chat --max-lora-rank 64",
        "org/base --adapter sql=org/sql-lora --adapter chat=/lora/chat",
        "--enable-lora --max-lora-rank",
    ),
    "the image": (
        "--host 0.0.0.0 --port 8080 --model org/base --dtype half --max-model-len 32k "
        "--gpu-memory-utilization 0.85 --trust-remote-code --enforce-eager -tp 1",
        "org/base --host 0.0.0.0 --port 8080 --dtype float16 --max-model-len 32000 "
        "--gpu-memory-utilization 0.85 --trust-remote-code",
        "--enforce-eager",
    ),
    "an operator with two names for everything": (
        "--model=/mnt/models --served-model-name base publishers/ns/models/base --enable-lora "
        """--lora-modules '{"name": "sql", "path": "/mnt/sql", "base_model_name": "base"}' """
        """'{"name": "publishers/ns/models/sql", "path": "/mnt/sql", """
        """"is_3d_lora_weight": false}' """
        "--ssl-certfile /tls/tls.crt --ssl-keyfile /tls/tls.key --shutdown-timeout 40 "
        "--disable-access-log-for-endpoints /health,/metrics",
        "/mnt/models --served-model-name base publishers/ns/models/base --adapter sql=/mnt/sql "
        "--adapter publishers/ns/models/sql=/mnt/sql --ssl-certfile /tls/tls.crt "
        "--ssl-keyfile /tls/tls.key --drain-timeout 40",
        "--enable-lora --disable-access-log-for-endpoints",
    ),
    "a chart that spells out defaults": (
        "VLLM_API_KEY=k VLLM_PORT=5570 VLLM_USE_V1=1 org/base --no-enable-chunked-prefill "
        "--enable-prefix-caching --gpu_memory_utilization 0.8 --max_loras 4 --max-cpu-loras 12 "
        "--max-num-seq 256 --runner generate --data-parallel-size 1 --no-enable-sleep-mode "
        "--quantization None --tokenizer '' --disable-log-requests --uvicorn-log-level warning",
        "org/base --api-key k --gpu-memory-utilization 0.8 --max-loras 4 --max-num-seqs 256 "
        "--no-log-requests --log-level warning",
        "VLLM_USE_V1 VLLM_PORT --no-enable-chunked-prefill --enable-prefix-caching --max-cpu-loras "
        "--runner --data-parallel-size --no-enable-sleep-mode --quantization --tokenizer",
    ),
    "an agent's server": (
        "org/base --enable-auto-tool-choice --tool-call-parser hermes --enable-reasoning "
        "--reasoning-parser qwen3 --default-chat-template-kwargs.enable_thinking false "
        "--chat-template ./tools.jinja --api-key first second --scheduling-policy priority "
        """--allowed-origins '["https://a.example", "https://b.example"]' """
        """--generation-config auto --override-generation-config '{"temperature": 0.6}'""",
        "org/base --tool-call-parser hermes --reasoning-parser qwen3 --chat-template ./tools.jinja "
        """--default-chat-template-kwargs '{"enable_thinking": false}' --api-key first """
        "--api-key second --allowed-origins https://a.example --allowed-origins https://b.example "
        """--generation-config auto --override-generation-config '{"temperature": 0.6}'""",
        "--enable-auto-tool-choice --enable-reasoning --scheduling-policy",
    ),
    "a trainer's server": (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True VLLM_SERVER_DEV_MODE=1 VLLM_LOGGING_LEVEL=DEBUG "
        "org/base --enable-lora --max-model-len -1 --logprobs-mode processed_logprobs --seed 0 "
        "--return-tokens-as-token-ids --generation-config vllm --lora-extra-vocab-size 0",
        "org/base --allow-runtime-lora-updating --log-level debug --return-tokens-as-token-ids "
        "--logprobs-mode processed_logprobs",
        "VLLM_SERVER_DEV_MODE --enable-lora --seed --lora-extra-vocab-size",
    ),
    "a folder of adapters": (
        "VLLM_PLUGINS=lora_filesystem_resolver VLLM_LORA_RESOLVER_CACHE_DIR=/lora "
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 org/base --enable-lora",
        "org/base --adapters /lora --allow-runtime-lora-updating",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_PLUGINS --enable-lora",
    ),
    "QLoRA": (
        "org/base -q bitsandbytes --load-format bitsandbytes --dtype float --max-model-len auto",
        "org/base --quantization nf4 --dtype float32",
        "",
    ),
    "an AWQ checkpoint": (
        "org/base-awq --quantization awq_marlin --load-format safetensors --model-impl vllm "
        "--kv-cache-dtype fp8_e4m3 --kv-cache-memory-bytes 8G --max-num-batched-tokens 8K",
        "org/base-awq --model-impl fused --kv-cache-dtype fp8 --kv-cache-memory 8GiB "
        "--max-num-batched-tokens 8192",
        "--quantization --load-format",
    ),
    "tuned for speed": (
        "-O3 --async-scheduling --block-size 32 org/base --swap-space 16 --enable-expert-parallel "
        """--compilation-config '{"mode": 3}' -cc.cudagraph_mode=FULL --language-model-only """
        "--max-cudagraph-capture-size 512 --stream-interval 4 --cudagraph-capture-sizes 1 2 4 "
        "--limit-mm-per-prompt.image 0 --mm-processor-cache-gb 0 -q fp8 "
        "--structured-outputs-config.backend xgrammar",
        "org/base --quantization fp8",
        "-O --async-scheduling --block-size --swap-space --enable-expert-parallel -cc "
        "--language-model-only --max-cudagraph-capture-size --stream-interval "
        "--cudagraph-capture-sizes --limit-mm-per-prompt --mm-processor-cache-gb "
        "--structured-outputs-config",
    ),
    "a long context on TensorRT-LLM": (
        "org/base --engine trtllm -tp 4 -pp 2 --max-lora-rank 128 --max-model-len 128K "
        "--hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0",
        "org/base --engine trtllm --tensor-parallel-size 4 --pipeline-parallel-size 2 "
        "--engine-option lora_config.max_lora_rank=128 --max-model-len 131072 "
        """--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}'""",
        "",
    ),
}


@pytest.mark.parametrize("kind", LINES)
def test_a_line_gives_the_same_settings_as_our_own_flags(kind):
    theirs, ours, unused = LINES[kind]
    translation = translated(theirs)
    assert translation.settings.model_dump() == settings(ours).model_dump()
    assert no_effect(translation) == unused.split()
    assert translated(ours).notes == []


@pytest.mark.parametrize("kind", LINES)
def test_the_logged_command_can_be_pasted_and_needs_no_translation(kind):
    translation = translated(LINES[kind][0])
    again = translated(command(translation))
    assert again.notes == []
    but_keys = {"exclude": {"api_key"}}
    assert again.settings.model_dump(**but_keys) == translation.settings.model_dump(**but_keys)


def test_the_log_shows_no_key():
    translation = translated(
        "m --api-key secret1 secret2 --admin-key=secret3 --hf-token secret4 --download-dir '/a b'"
    )
    assert translation.variables == {"HF_TOKEN": "secret4", "HF_HUB_CACHE": "/a b"}
    assert shlex.split(note(translation, "In loraplex's own flags, this is: ")) == [
        *("HF_TOKEN=***", "HF_HUB_CACHE=/a b", "loraplex", "serve", "m"),
        *("--api-key", "***", "***", "--admin-key", "***"),
    ]
    assert "secret" not in refusal("m --admin-key secret1 secret2")
    assert "secret" not in refusal("m --api-keys=secret1")


def test_the_log_gives_advice_where_the_operator_may_want_to_act():
    translation = translated(
        "m --max-loras 2 --max-cpu-loras 8 --lora-modules a=/a --lora-mod b=/b"
    )
    assert translation.settings.adapter == ["b=/b"]
    assert "only a cap" in note(translation, "--max-loras: ")
    assert "--adapter-host-memory" in note(translation, "--max-cpu-loras: ")
    assert "Only the last" in note(translation, "--lora-modules: ")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--no-enable-prefix-caching", "cache_salt"),
        ("--logprobs-mode processed_logits", "use processed_logprobs"),
        ("--logprobs-mode raw_logits", "use raw_logprobs"),
        ("--quantization gguf", "fp8 or nf4"),
        ("--kv-cache-dtype fp8_e5m2", "'auto' or 'fp8'"),
        ("--load-format dummy", "safetensors"),
        ("--tokenizer-mode mistral", "leave the flag out"),
        ("""--kv-transfer-config '{"kv_role": "kv_both"}'""", "wait in vain"),
        ("""--weight-transfer-config '{"backend": "nccl"}'""", "load_lora_adapter"),
        ("""--rope-scaling '{"factor": 4}'""", "--hf-overrides"),
        ("--middleware auth.CheckToken", "proxy"),
        ("--tool-parser-plugin mine.py", "plug-ins"),
        ("--ssl-cert-reqs 2", "client certificates"),
        ("--ssl-ca-certs ca.pem", "client certificates"),
        ("--allow-credentials", "no cookies"),
        ("""--allowed-methods '["GET"]'""", "every method"),
        ("-dp 4", "Ray"),
        ("--data-parallel-address 10.0.0.1", "Ray"),
        ("--runner pooling", "Keep this model on vLLM"),
        ("""--structured-outputs-config '{"disable_any_whitespace": true}'""", "Remove that key"),
        ("--lora-modules /lora/sql", "NAME=PATH"),
        ("""--lora-modules '{"name": "a=b", "path": "/a"}'""", "cannot hold '='"),
        ("--max-lora-rank high", "whole number"),
        ("--max-model-len 1.5K", "32k or 32K"),
        ("--shutdown-timeout soon", "(our --drain-timeout): Input should be a valid number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_with_a_remedy(flags, remedy):
    message = refusal(f"m {flags}")
    assert message.startswith(flags.split()[0])
    assert remedy in message


def test_all_refusals_come_at_once():
    message = refusal("m --uds /tmp/s --enable-lora --middleware a.B")
    assert "--uds: " in message and "--middleware: " in message


def test_our_flags_and_variables_win_over_vllms_variables():
    theirs = "VLLM_LOGGING_LEVEL=ERROR VLLM_LORA_RESOLVER_CACHE_DIR=/theirs"
    translation = translated(f"{theirs} LORAPLEX_LOG_LEVEL=debug m --adapters /ours")
    assert translation.settings.log_level == "debug"
    assert list(map(str, translation.settings.adapters)) == ["/ours"]
    assert no_effect(translation) == ["VLLM_LORA_RESOLVER_CACHE_DIR", "VLLM_LOGGING_LEVEL"]
    assert refusal("VLLM_LOGGING_LEVEL=LOUD m").startswith("VLLM_LOGGING_LEVEL (our --log-level)")
    assert "unset the variable" in refusal("VLLM_USE_MODELSCOPE=true m")


@pytest.mark.parametrize(
    "line",
    ["=0 m", "=1 m --admin-key k", "=1 LORAPLEX_ADMIN_KEY=k m", "=1 m --no-allow-runtime-lora"],
)
def test_vllms_variable_opens_the_load_route_only_if_nothing_says_otherwise(line):
    assert not settings(f"VLLM_ALLOW_RUNTIME_LORA_UPDATING{line}").allow_runtime_lora_updating


def test_the_largest_rank_joins_the_operators_own_engine_options():
    line = "m --engine trtllm --max-lora-rank 32"
    joined = settings(f"LORAPLEX_ENGINE_OPTION=a=1 {line}").engine_options
    assert joined == {"a": 1, "lora_config.max_lora_rank": 32}
    own = settings(f"{line} --engine-option lora_config.max_lora_rank=8").engine_options
    assert own == {"lora_config.max_lora_rank": 8}
