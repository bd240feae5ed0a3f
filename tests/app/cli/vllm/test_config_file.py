import pytest

from tests.app.cli.vllm.lines import no_effect, refusal, settings, translated

SAVED = """\
# Modèle de démonstration
model: org/base
served-model-name: [modèle, 1.10]
revision: 0123
port: 8080
max_model_len: 32K
api-key:
  - first
  - second
enable-lora: true
trust-remote-code: yes
no-log-requests: true
deterministic: false
quantization:
lora-modules:
  - sql=/lora/sql
  - {name: chat, path: /lora/chat}
hf-overrides:
  rope_scaling: {factor: 4.0}
allowed-origins: ["*"]
allowed-headers: ["*"]
chat-template: |
  {{ messages }}
  end
"""
TYPED = (
    "org/base --served-model-name modèle 1.10 --revision 0123 --port 8080 --max-model-len 32768 "
    "--api-key first second --trust-remote-code --no-log-requests --no-deterministic "
    "--adapter sql=/lora/sql --adapter chat=/lora/chat --allowed-origins '*' "
    """--hf-overrides '{"rope_scaling": {"factor": 4.0}}' --chat-template '{{ messages }}\nend\n'"""
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_is_read_as_its_flags_however_it_was_saved(file, encoding, newline):
    file.write_text(SAVED, encoding, newline=newline)
    translation = translated(f"--config {file}")
    assert translation.settings.model_dump() == settings(TYPED).model_dump()
    assert no_effect(translation) == ["--enable-lora", "--quantization", "--allowed-headers"]


def test_the_command_line_wins_over_the_file_and_that_over_variables(file):
    file.write_text(SAVED)
    line = f"other --port 1 --api-key third --config={file} --log-requests --revision None"
    given = settings(f"LORAPLEX_MAX_MODEL_LEN=9 {line}")
    assert (given.model, given.port, given.api_keys) == ("other", 1, ["third"])
    assert (given.log_requests, given.revision, given.max_model_len) == (True, None, 32768)
    assert settings(f"--config {file} --api-key a b").api_keys == ["a", "b"]


def test_an_empty_file_changes_nothing(file):
    file.write_text("# Nothing yet.\n")
    assert settings(f"m --config {file}") == settings("m")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\napi-key: secret: 2\n", "line 2 is not valid YAML"),
        (b"port: 1\n---\nport: 2\n", "line 2 is not valid YAML"),
        (b"--port 1\n", "write each flag as `name: value`"),
        (b"prot: 1\n", "Did you mean --port?"),
        (b"enable-lora: maybe\n", "Give it true or false"),
        (b"config: other.yaml\n", "cannot name another"),
        (b"model: mod\xe8le\n", "Save it as UTF-8"),
        (b"port: 1\x00\n", "not YAML"),
        (b"hf-overrides: {a: !!python/name:os.sep ''}\n", "line 1 is not valid YAML"),
        (b"no-enable-prefix-caching: true\n", "cache_salt"),
        (b"enable-prefix-caching: false\n", "cache_salt"),
        (b"api-key:\n", "a key is one or more"),
        (b"api-key: []\n", "at least one key"),
        (b"admin-key:\n", "a key is one or more"),
    ],
)
def test_a_faulty_file_is_refused_with_a_remedy(file, content, message):
    file.write_bytes(content)
    refused = refusal(f"m --config {file}")
    assert message in refused and "secret" not in refused


def test_a_missing_file_is_named(file):
    assert refusal(f"m --config {file}").startswith(f"--config {file}: No such file")
