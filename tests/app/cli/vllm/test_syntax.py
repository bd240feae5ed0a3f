"""vLLM's syntax is read, and every released line keeps its meaning."""

import pytest

from app.cli.main import _implies_serve, main
from tests.app.cli.vllm.lines import refusal, settings


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("m --kv-cache-memory 8G", "kv_cache_memory", 8 * 10**9),
        ("m --adapter a=/a --adapter b=/b=c", "adapter", ["a=/a", "b=/b=c"]),
        ("--adapter a=/a m", "model", "m"),
        ("--api-key k m", "model", "m"),
        ("--api-key k m", "api_key", "k"),
        ("--served-model-name a m --port 1", "base_names", ["a"]),
        ("LORAPLEX_MODEL=other --served-model-name a m", "model", "m"),
        ("m --served-model-name a --served-model-name b", "served_model_name", "b"),
        ("m --served-model-name a,b", "base_names", ["a,b"]),
        ("m --api-key -starts-with-a-dash", "api_key", "-starts-with-a-dash"),
        ("m --api-key None", "api_key", "None"),
        ("m --admin-key None", "admin_key", "None"),
        ("m --host ''", "host", ""),
        ("--port=1 -- -m", "model", "-m"),
        ("m --no-trust-remote-code --trust-remote-code", "trust_remote_code", True),
    ],
)
def test_a_released_line_keeps_its_meaning(line, field, value):
    assert getattr(settings(line), field) == value


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("m --api-key a 'b c' --port 1 --api-key=d", "api_keys", ["a", "b c", "d"]),
        ("--api-key a b --model m", "api_keys", ["a", "b"]),
        ("LORAPLEX_MODEL=m --served-model-name a b c", "base_names", ["a", "b", "c"]),
        ("""LORAPLEX_SERVED_MODEL_NAME='["a", "b"]' m""", "base_names", ["a", "b"]),
        ("m --model m", "model", "m"),
        ("m --max_model_len=1.5k", "max_model_len", 1500),
        ("LORAPLEX_MAX_MODEL_LEN=4K m", "max_model_len", 4096),
        ("LORAPLEX_MAX_MODEL_LEN=4K m --max-model-len auto", "max_model_len", None),
        ("m --revision v2 --revision None", "revision", None),
        ("m --enable-log-requests", "log_requests", True),
        ("m --no-enable-log-requests", "log_requests", False),
        ("m --no-disable-log-requests", "log_requests", True),
        ("m --lora-modules '' a=/a --adapter b=/b", "adapter", ["a=/a", "b=/b"]),
        ("m --structured-outputs-config.reasoning_parser qwen3", "reasoning_parser", "qwen3"),
        (
            """m --hf-overrides '{"a": [1]}' --hf_overrides.a+ x,y --hf-overrides.b_c.d=[2]""",
            "hf_overrides",
            {"a": [1, "x", "y"], "b_c": {"d": [2]}},
        ),
    ],
)
def test_vllms_syntax_is_read(line, field, value):
    assert getattr(settings(line), field) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --max-model-length 8", "Did you mean --max-model-len?"),
        ("m --warp-drive", "If it only tunes vLLM, leave it out"),
        ("m -x", "There is no flag -x."),
        ("m --max-num 8", "could be --max-num-seqs or --max-num-batched-tokens"),
        ("m --port", "--port needs a value"),
        ("m --api-key --enable-lora", "--api-key needs a value"),
        ("m --api-key ''", "--api-key: a key is one or more"),
        ("m --enable-lora=true", "takes no value"),
        ("m --enable-lora true", "a word too many after --enable-lora"),
        ("m --model n", "a second MODEL"),
        ("m --port.number 1", "takes no JSON object"),
        ("m --hf-overrides [] --hf-overrides.a 1", "Give a JSON object"),
        ("--lora-modules a=/a m", "MODEL must come before this flag"),
        ("--served-model-name a b m", "name a model"),
    ],
)
def test_a_line_that_cannot_be_read_gets_a_remedy(line, message):
    assert message in refusal(line)


@pytest.mark.parametrize("line", ["--model m", "org/m", "gpt2 --port 1", "--config c.yaml", "."])
def test_the_images_arguments_need_no_subcommand(line):
    assert _implies_serve(line.split())


@pytest.mark.parametrize(
    "line", ["", "--help", "--version", "serve m", "adapter inspect a/b", "docter --clients 2", "x"]
)
def test_commands_and_their_misspellings_are_not_models(line):
    assert not _implies_serve(line.split())


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("serve m --warp-drive", 2, "error: There is no flag --warp-drive."),
        ("--model m --middleware a.B", 1, "error: --middleware: "),
        ("--model m --enable-lora -h", 0, "--served-model-name"),
    ],
)
def test_the_command_ends_with_the_usual_status(monkeypatch, capsys, line, status, text):
    monkeypatch.setattr("app.cli.serve.configure_logs", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["loraplex", *line.split()])
    with pytest.raises(SystemExit) as exit:
        main()
    shown = "".join(capsys.readouterr())
    assert exit.value.code == status
    assert text in shown and "--enable-lora" not in shown
