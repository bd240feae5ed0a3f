import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from adapters.errors import LoraplexError
from app.cli.remote import auth_headers, server_root
from app.server import engine_config
from app.settings import Settings, flag_name
from engines.protocol import EngineConfig
from tests.app.support import loraplex
from tests.support.server import ROOT


def settings(**flags):
    return Settings.from_flags(model="some/model", **flags)


@pytest.fixture
def parse(monkeypatch):
    """Run the real command line as far as the settings that it would serve with."""
    from app.cli.main import main

    def run(*words):
        served = []
        monkeypatch.setattr("app.cli.serve.configure_logs", lambda *_: None)
        monkeypatch.setattr(
            "app.runtime.process.run", lambda server: served.append(server.settings) or 0
        )
        monkeypatch.setattr("sys.argv", ["loraplex", "serve", *words])
        with pytest.raises(SystemExit) as exit:
            main()
        assert exit.value.code == 0
        return served[0]

    return run


def test_a_flag_wins_over_its_variable(parse, monkeypatch):
    monkeypatch.setenv("LORAPLEX_MAX_NUM_SEQS", "7")
    monkeypatch.setenv("LORAPLEX_PIN", "red")
    monkeypatch.setenv("LORAPLEX_DETERMINISTIC", "true")
    from_variables = parse("m")
    assert from_variables.max_num_seqs == 7
    assert from_variables.pin == ["red"]
    assert from_variables.deterministic
    from_flags = parse("m", "--max-num-seqs", "9", "--pin", "a,b", "--no-deterministic")
    assert (from_flags.max_num_seqs, from_flags.pin, from_flags.deterministic) == (
        9,
        ["a,b"],
        False,
    )


@pytest.mark.parametrize(
    ("flags", "text", "state"),
    [([], "", None), (["--deterministic"], "true", True), (["--no-deterministic"], "false", False)],
)
def test_deterministic_has_three_states(parse, monkeypatch, flags, text, state):
    assert parse("m", *flags).deterministic is state
    # Ray's arguments arrive as text from its command line, and as values from its config files.
    assert settings(**{"deterministic": text} if text else {}).deterministic is state
    assert settings(deterministic=state).deterministic is state
    monkeypatch.setenv("LORAPLEX_DETERMINISTIC", text)
    assert parse("m").deterministic is state
    tokenizer = SimpleNamespace(eos_token_ids=(), unknown_token_ids=())
    assert engine_config(settings(), Path("/model"), tokenizer).deterministic is state


def test_a_repeated_flag_takes_its_last_value_unless_it_is_a_list(parse):
    parsed = parse("m", "--dtype", "float32", "--dtype", "float16", "--pin", "a", "--pin", "b")
    assert (parsed.dtype, parsed.pin) == ("float16", ["a", "b"])


def test_the_model_can_come_from_a_variable(parse, monkeypatch):
    monkeypatch.setenv("LORAPLEX_MODEL", "some/model")
    assert parse().model == "some/model"


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8Gi", 8 << 30), ("8 gb", 8 * 10**9), ("512M", 512 * 10**6), ("64", 64)],
)
def test_sizes_are_binary_only_with_an_i(text, size):
    assert settings(adapter_memory=text).adapter_memory == size


@pytest.mark.parametrize("text", ["/a, /b", '["/a", "/b"]'])
def test_a_variable_holds_a_list_with_commas_or_as_json(text, monkeypatch):
    monkeypatch.setenv("LORAPLEX_ADAPTERS", text)
    assert settings().adapters == [Path("/a"), Path("/b")]


def test_the_port_that_kubernetes_sets_is_ignored_with_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("LORAPLEX_PORT", "tcp://10.0.0.7:80")
    assert settings().port == 8000
    assert "Ignoring LORAPLEX_PORT" in caplog.text


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("adapter_memory", "lots"),
        ("kv_cache_memory", "0"),
        ("adapter", ["no-path"]),
        ("engine_option", ["=1"]),
        ("gpu_memory_utilization", "90"),
        ("drain_timeout", "nan"),
        ("engine", "vllm"),
        ("api_key", ""),
        ("api_key", "[]"),
        ("api_key", ["a", " "]),
        ("served_model_name", ""),
        ("served_model_name", ["a", ""]),
        ("allowed_origins", ["example.com"]),
        ("allowed_origins", ["https://example.com/app"]),
        ("allowed_origins", ["https://*.example.com"]),
        ("allowed_origins", ["[*]"]),
    ],
)
def test_a_bad_value_is_refused_by_its_flags_name(field, value):
    with pytest.raises(LoraplexError, match=f"^{flag_name(field)}: "):
        settings(**{field: value})


def test_a_bad_variable_is_refused_by_its_own_name_and_a_key_is_not_repeated(monkeypatch):
    monkeypatch.setenv("LORAPLEX_API_KEY", "secret\u00e9")
    with pytest.raises(LoraplexError, match=r"^LORAPLEX_API_KEY: ") as error:
        settings()
    assert "secret" not in str(error.value)


def test_vllms_variable_is_the_key_unless_ours_is_given(parse, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parse("m").api_key == Settings(model="m").api_key == settings().api_key == "theirs"
    assert Settings(model="m", api_key=None).api_keys == ["theirs"]
    assert parse("m", "--api-key", "flag").api_keys == ["flag"]
    monkeypatch.setenv("LORAPLEX_API_KEY", "")
    assert settings().api_keys == ["theirs"]
    monkeypatch.setenv("LORAPLEX_API_KEY", "ours")
    assert settings().api_keys == ["ours"]


def test_a_bad_key_in_vllms_variable_is_refused_by_that_name(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\u00e9")
    with pytest.raises(LoraplexError, match=r"^VLLM_API_KEY: ") as error:
        settings()
    assert "secret" not in str(error.value)


def test_there_can_be_several_keys(parse, monkeypatch):
    assert parse("m", "--api-key", "a", "--api-key", "b").api_keys == ["a", "b"]
    monkeypatch.setenv("LORAPLEX_API_KEY", '["a", "b,c"]')
    assert settings().api_keys == ["a", "b,c"]
    assert auth_headers('["a", "b,c"]') == {"Authorization": "Bearer a"}


@pytest.mark.parametrize("key", ["a,b", "a b", "[a", "[1]", "123"])
def test_a_key_stays_whole_whatever_it_holds(parse, monkeypatch, key):
    assert parse("m", "--api-key", key).api_key == Settings(model="m", api_key=key).api_key == key
    assert auth_headers(key) == {"Authorization": f"Bearer {key}"}
    for variable in "VLLM_API_KEY", "LORAPLEX_API_KEY":
        monkeypatch.setenv(variable, key)
        assert settings().api_keys == [key]


def test_origins_come_one_by_one_or_as_an_array_and_are_written_as_browsers_do(parse, monkeypatch):
    origins = ["https://a.example", "http://localhost:3000"]
    flag = "--allowed-origins"
    assert parse("m", flag, "HTTPS://a.example:443/", flag, origins[1]).allowed_origins == origins
    assert parse("m", flag, json.dumps(origins)).allowed_origins == origins
    monkeypatch.setenv("LORAPLEX_ALLOWED_ORIGINS", ",".join(origins))
    assert settings().allowed_origins == origins


def test_a_key_loses_the_newline_that_its_file_ended_with():
    assert settings(api_key="secret\n").api_key == "secret"


def test_overrides_come_as_a_flag_a_variable_or_an_object(parse, monkeypatch):
    overrides = {"text_config": {"sliding_window": 8}}
    text = '{"text_config": {"sliding_window": 8}}'
    assert parse("m", "--hf-overrides", text).hf_overrides == overrides
    assert settings(hf_overrides=overrides).hf_overrides == overrides
    monkeypatch.setenv("LORAPLEX_HF_OVERRIDES", text)
    monkeypatch.setenv("LORAPLEX_MODEL_IMPL", "transformers")
    tokenizer = SimpleNamespace(eos_token_ids=(), unknown_token_ids=())
    config = engine_config(parse("m", "--tokenizer", "a/b"), Path("/m"), tokenizer, Path("/t"))
    assert (config.hf_overrides, config.model_impl) == (overrides, "transformers")
    assert config.tokenizer == "/t"


@pytest.mark.parametrize("text", ["[1]", "null", "a=1", ""])
def test_overrides_that_are_no_object_are_refused(text):
    with pytest.raises(LoraplexError, match=r"--hf-overrides: .*a JSON object"):
        settings(hf_overrides=text)


def test_every_field_of_the_engines_config_is_fed():
    tokenizer = SimpleNamespace(eos_token_ids=(2,), unknown_token_ids=(9,))
    given = settings(kv_cache_memory="1KiB", engine_option=["a.b=1", "c=text", 'd={"e": "f=g"}'])
    config = engine_config(given, Path("/model"), tokenizer)
    assert (config.model, config.kv_cache_memory) == ("/model", 1024)
    assert config.options == {"a.b": 1, "c": "text", "d": {"e": "f=g"}}
    unfed = set(EngineConfig.__struct_fields__) - set(Settings.model_fields)
    assert unfed == {"eos_token_ids", "unknown_token_ids", "options", "expects_adapters"}


def test_every_flag_is_in_the_help_and_in_the_manual():
    shown = loraplex("serve", "--help", env={"COLUMNS": "80"}).stdout.split()
    manual = (ROOT / "docs/configuration.md").read_text()
    for flag in map(flag_name, Settings.model_fields.keys() - {"model"}):
        assert flag in shown
        assert f"`{flag}`" in manual or f"`{flag} " in manual


@pytest.mark.parametrize("url", ["http://h:1", "http://h:1/", "http://h:1/v1/", "h:1/v1"])
def test_a_url_is_accepted_with_or_without_v1(url):
    assert server_root(url) == "http://h:1"


@pytest.mark.parametrize("url", ["", "ftp://h", "http://h:port", "http://[::1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(LoraplexError, match="not a server's URL"):
        server_root(url)
