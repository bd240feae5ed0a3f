"""What lies above the engine works on each of them, through a real server."""

from pathlib import Path

import pytest

from tests.adapters.stores.s3 import BUCKET, S3
from tests.app.serving.uploading import delete, upload
from tests.app.tenants.support import ACME, GLOBEX, SHARED, TENANTS
from tests.engines.contract.harness import PROMPT, tolerance_of
from tests.engines.trtllm import standin
from tests.support.oracle import Oracle
from tests.support.server import Server

HELLO = [{"role": "user", "content": "hello"}]
THINKING = "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>"
YES_OR_NO = {"type": "string", "enum": ["yes", "no"]}


def serve(kind, model, *flags):
    if kind == "native":
        return Server(model, *flags, fresh=True)
    variables = {} if kind == "installed" else standin.environment(kind)
    return Server(model, "--engine", "trtllm", "--device", "auto", *flags, env=variables)


@pytest.fixture(scope="module")
def served(kind, model, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract-server")
    (folder / "tenants.toml").write_text(TENANTS)
    flags = ["--tenants", folder / "tenants.toml", "--upload-dir", folder / "uploads"]
    flags += ["--adapter", f"{SHARED}={adapter('plain').path}", "--reasoning-parser", "auto"]
    with serve(kind, model, *flags, "--max-num-seqs", 3, "--kv-cache-memory", "32MiB") as running:
        yield running


def post(server, path, headers=ACME, **body):
    response = server.http.post(path, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def check_greedy(server, kind, oracle, **names):
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    (choice,) = post(server, "/v1/completions", return_token_ids=True, **body, **names)["choices"]
    expected = oracle.logprobs(PROMPT, choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=tolerance_of(kind))


def test_an_upload_is_served_and_mixed_for_its_tenant_alone(served, kind, model, adapter, oracle):
    plain, odd = adapter("plain"), adapter("odd-rank")
    upload(served, "acme/new", Path(odd.path), headers=ACME).raise_for_status()
    check_greedy(served, kind, oracle(odd), model="acme/new")

    lora = [{"name": SHARED, "scale": 0.6}, {"name": "acme/new", "scale": -0.5}]
    mixed = Oracle.of_mix(model, {Path(plain.path): 0.6, Path(odd.path): -0.5})
    check_greedy(served, kind, mixed, lora=lora)

    def status(headers, **names):
        body = {"prompt": "a", "max_tokens": 1, **names}
        return served.http.post("/v1/completions", json=body, headers=headers).status_code

    assert status(GLOBEX, model="acme/new") == status(GLOBEX, lora=lora) == 404
    delete(served, "acme/new", headers=ACME).raise_for_status()
    assert status(ACME, model="acme/new") == status(ACME, lora=lora) == 404


def test_tenants_share_no_prefix(served):
    def cached(headers):
        body = {"model": SHARED, "prompt": list(range(100, 240)), "max_tokens": 1}
        usage = post(served, "/v1/completions", headers, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(who) for who in (ACME, GLOBEX, ACME, GLOBEX)] == [False, False, True, True]


def test_a_tenant_is_not_kept_waiting_by_another_that_fills_the_engine(served):
    flood = {"model": SHARED, "prompt": "a", "n": 128, "max_tokens": 900}
    flood |= {"ignore_eos": True, "stream": True}
    with served.http.stream("POST", "/v1/completions", json=flood, headers=ACME) as stream:
        lines = stream.iter_lines()
        next(lines)
        answer = post(served, "/v1/completions", GLOBEX, prompt="b", max_tokens=4, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 4
        cards = served.http.get("/v1/adapters", headers=ACME).json()["data"]
        assert {card["name"]: card["in_flight"] for card in cards}[SHARED] == 1


def test_a_thought_is_kept_apart_in_chat_and_in_responses(served, adapter):
    files = {"chat_template.jinja": THINKING.encode()}
    upload(served, "acme/thinker", Path(adapter("plain").path), files, ACME).raise_for_status()
    common = {"model": "acme/thinker", "temperature": 0, "thinking_token_budget": 3}
    json_schema = {"name": "answer", "schema": YES_OR_NO}

    chat = post(
        served,
        "/v1/chat/completions",
        messages=HELLO,
        response_format={"type": "json_schema", "json_schema": json_schema},
        **common,
    )
    message = chat["choices"][0]["message"]
    assert message["content"] in ('"yes"', '"no"') and message["reasoning"]
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3

    text = {"format": {"type": "json_schema", **json_schema}}
    thought, answer = post(served, "/v1/responses", input="hello", text=text, **common)["output"]
    assert thought["content"][0]["text"] == message["reasoning"]
    assert answer["content"][0]["text"] == message["content"]


@pytest.mark.external
def test_an_adapter_comes_from_an_object_store(kind, model, adapter, oracle, tmp_path, monkeypatch):
    with S3(tmp_path / "log", monkeypatch) as s3:
        s3.put_folder(Path(adapter("plain").path), "run/checkpoint-1")
        with serve(kind, model, "--adapters", f"s3://{BUCKET}") as server:
            check_greedy(server, kind, oracle(adapter("plain")), model="run/checkpoint-1")
