"""One real server, started as vLLM's image would be: over HTTPS, with no subcommand."""

import json
import os
import shutil
import ssl
from contextlib import suppress
from types import SimpleNamespace

import httpx
import openai
import pytest

from tests.app.api.client import CHAT, HELLO, chat, choice, complete
from tests.app.runtime.certificates import make_certificate
from tests.app.support import is_idle, loraplex, stream
from tests.support.forked import Forked
from tests.support.server import ROOT, Server, eventually, free_port

ALIAS = "publishers/ns/models/base"
ORIGIN = "https://app.example"
KEYS = ["first-secret", "second-secret"]


@pytest.fixture(scope="module")
def moved(tiny_model, tiny_adapters, tmp_path_factory):
    """It has the attributes of `Server` that the tests' clients use."""
    folder, port = tmp_path_factory.mktemp("moved"), free_port()
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    (folder / "vllm.yaml").write_text("max_model_len: 0.2k\nreturn-tokens-as-token-ids: true\n")
    cert, key = make_certificate(folder)
    red = str(tiny_adapters / "red")
    words = [
        *("--model", model, "--port", port, "--served-model-name", "base", ALIAS, "--enable-lora"),
        *("--lora-modules", f"red={red}", json.dumps({"name": "ns/models/red", "path": red})),
        *("--max-lora-rank", 16, "--dtype", "float", "--device", "cpu", "--api-key", *KEYS),
        *("--ssl-certfile", cert, "--ssl-keyfile", key, "--allowed-origins", json.dumps([ORIGIN])),
        *("--generation-config", "auto", "--config", folder / "vllm.yaml", "--public-metrics"),
    ]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "LORAPLEX_DRAIN_DELAY": "0"}
    variables |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_API_KEY": "overruled"}
    process = Forked(list(map(str, words)), ROOT, variables, folder / "log")
    trust, url = ssl.create_default_context(cafile=cert), f"https://127.0.0.1:{port}"
    http = httpx.Client(base_url=url, verify=trust, headers=bearer(KEYS[0]), timeout=120)
    server = SimpleNamespace(http=http, url=url, cert=cert, trust=trust)
    server.read_log = (folder / "log").read_text
    server.metric = lambda name, **labels: Server.metric(server, name, **labels)

    def is_ready():
        assert process.poll() is None, server.read_log()
        with suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    try:
        eventually(is_ready, 300)
        yield server
    finally:
        process.terminate()
        status = process.wait(60)
        http.close()
    assert status == 0
    assert " ERROR " not in server.read_log()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_the_log_says_what_became_of_the_line(moved):
    log = eventually(lambda: "dashboard" in moved.read_log() and moved.read_log())
    for expected in [
        f"--served-model-name base {ALIAS} --adapter red=",
        "--dtype float32 --device cpu --api-key '***' '***'",
        "These have no effect here: --enable-lora, --max-lora-rank\n",
        "anyone with an API key can load any folder",
        "200 tokens of context",
        "top_k 1, max_new_tokens 5",
        "2 API keys set",
        "on loopback only; --host 0.0.0.0",
        f"{moved.url}/v1",
    ]:
        assert expected in log
    assert "secret" not in log


def test_each_key_works_and_only_metrics_need_none(moved):
    def status(path, key):
        return moved.http.get(path, headers=bearer(key)).status_code

    assert [status("/v1/models", key) for key in [*KEYS, "overruled"]] == [200, 200, 401]
    assert [status(path, "none") for path in ("/metrics", "/dashboard/data")] == [200, 401]
    assert status("/metrics/router", "none") == 200


def test_every_name_answers_and_replies_and_metrics_use_the_first(moved):
    cards = moved.http.get("/v1/models").json()["data"]
    parents = {"base": None, ALIAS: None, "ns/models/red": "base", "red": "base"}
    assert [(card["id"], card["parent"]) for card in cards] == list(parents.items())
    assert moved.http.get(f"/v1/models/{ALIAS}").json()["id"] == ALIAS
    assert complete(moved, model=ALIAS)["model"] == "base"
    assert complete(moved, model=f"{ALIAS}:red")["model"] == "red"
    assert choice(moved, model="ns/models/red", seed=1) == choice(moved, model="red", seed=1)
    assert ALIAS not in moved.http.get("/metrics").text


def test_the_servers_defaults_fill_only_what_a_request_leaves_unset(moved):
    greedy = choice(moved, temperature=0, ignore_eos=True)["token_ids"]
    assert choice(moved, seed=1, ignore_eos=True)["token_ids"] == greedy
    assert choice(moved, seed=1, ignore_eos=True, top_k=0)["token_ids"] != greedy
    for fields, as_ids in ({}, True), ({"return_tokens_as_token_ids": False}, False):
        tokens = choice(moved, logprobs=0, **fields)["logprobs"]["tokens"]
        assert tokens[0].startswith("token_id:") == as_ids


def test_the_default_length_yields_to_the_request_and_to_the_context(moved):
    def usage(content="x", **fields):
        messages = [{"role": "user", "content": content}]
        return chat(moved, messages, ignore_eos=True, **fields)["usage"]

    assert usage()["completion_tokens"] == 5
    assert usage(max_tokens=9)["completion_tokens"] == usage(min_tokens=9)["completion_tokens"] == 9
    around = usage("~")["prompt_tokens"] - 1
    crowded = usage("~" * (198 - around))
    assert (crowded["prompt_tokens"], crowded["completion_tokens"]) == (198, 2)


def test_the_sdk_streams_over_https_with_the_headers_for_a_page(moved):
    http = openai.DefaultHttpxClient(verify=moved.trust, headers={"Origin": ORIGIN})
    with openai.OpenAI(base_url=f"{moved.url}/v1", api_key=KEYS[1], http_client=http) as sdk:
        reply = sdk.chat.completions.create(model="red", messages=HELLO, stream=True)
        assert reply.response.headers["Access-Control-Allow-Origin"] == ORIGIN
        assert list(reply)[-1].choices[0].finish_reason
    missing = moved.http.post(CHAT, json={}, headers={"Origin": ORIGIN})
    assert (missing.status_code, missing.headers["Access-Control-Allow-Origin"]) == (400, ORIGIN)


def test_a_client_that_leaves_a_stream_over_https_frees_its_place(moved):
    with stream(moved, max_tokens=190, n=8) as response:
        assert next(response.iter_lines()).startswith("data: ")
    eventually(lambda: is_idle(moved))


def test_an_api_key_loads_and_unloads_any_folder_with_vllms_bodies(moved, tiny_adapters):
    load = {
        "lora_name": "v1",
        "lora_path": str(tiny_adapters / "green"),
        "is_3d_lora_weight": False,
    }
    keyless = moved.http.post("/v1/load_lora_adapter", json=load, headers=bearer("none"))
    assert keyless.status_code == 401
    assert moved.http.post("/v1/load_lora_adapter", json=load).json()["status"] == "ready"
    assert complete(moved, model="v1")["model"] == "v1"
    unload = {"lora_name": "v1", "lora_int_id": 3}
    assert moved.http.post("/v1/unload_lora_adapter", json=unload).json()["status"] == "unloaded"


def test_the_doctor_takes_vllms_key_and_a_private_certificate(moved):
    variables = {"VLLM_API_KEY": KEYS[1], "SSL_CERT_FILE": str(moved.cert)}
    report = loraplex("doctor", moved.url, env=variables)
    assert report.stdout.startswith("Server  base on cpu"), report.stderr
