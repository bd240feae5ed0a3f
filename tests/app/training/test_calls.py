"""What TRL, SkyRL and prime-rl send, and what they read from the answers."""

import re
import shutil

import pytest
from msgspec import structs

from app.api.routes.training import _vllm_config
from app.server import version
from tests.app.support import ADMIN_KEY, API_KEY
from tests.app.training.swaps import PROMPT, rollout

AS_USER = {"Authorization": f"Bearer {API_KEY}"}


async def test_the_server_describes_itself_without_a_secret(http, tiny_model, output_dir):
    answer = await http.get("/server_info?config_format=json", headers=AS_USER)
    config = answer.json()["vllm_config"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert min(config["lora_config"].values()) >= 512
    for secret in API_KEY, ADMIN_KEY, tiny_model.name, output_dir.name:
        assert secret not in answer.text
    assert (await http.get("/version", headers=AS_USER)).json() == {"version": version()}


@pytest.mark.parametrize(
    ("rank", "expected"), [(16, {"max_lora_rank": 16, "max_loras": 3}), (0, None)]
)
def test_an_engines_limits_on_adapters_are_reported(service, monkeypatch, rank, expected):
    limited = structs.replace(service.engine.info, max_lora_rank=rank, max_loras=3)
    monkeypatch.setattr(service.engine, "info", limited)
    assert _vllm_config(service)["lora_config"] == expected


@pytest.mark.parametrize("path", ["/pause", "/resume", "/load_lora_adapter"])
async def test_what_changes_the_server_needs_the_admin_key(http, service, path):
    answer = await http.post(path, headers=AS_USER)
    assert (answer.status_code, answer.json()["error"]["code"]) == (403, "admin_key_required")
    assert not service.lifecycle.pause.active


@pytest.mark.parametrize("path", ["/server_info", "/version", "/is_paused"])
async def test_what_describes_the_server_needs_a_key(http, path):
    assert (await http.get(path, headers={"Authorization": ""})).status_code == 401


async def test_trl_finds_the_gauges_by_which_it_sizes_its_rollouts(http, service):
    text = (await http.get("/metrics")).text
    for name in "kv_cache_usage_perc", "num_requests_waiting", "num_requests_running":
        assert f'\nvllm:{name}{{model_name="base"}} ' in text
    (size,) = re.findall(r'\nvllm:cache_config_info\{kv_cache_size_tokens="(\d+)"', text)
    assert int(size) == service.engine.info.kv_cache_tokens


async def test_logprobs_may_be_a_boolean(http):
    async def logprobs(value):
        body = {"prompt": PROMPT, "n": 2, "seed": 1, "top_k": -1, "logprobs": value}
        answer = await http.post("/v1/completions", json=body)
        return [choice["logprobs"] for choice in answer.raise_for_status().json()["choices"]]

    assert await logprobs(True) == await logprobs(1) != await logprobs(0)
    assert await logprobs(False) == [None, None]
    refused = await http.post("/v1/completions", json={"prompt": PROMPT, "logprobs": "yes"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "logprobs")


@pytest.mark.parametrize(
    ("fields", "certain"),
    [({"top_k": 1}, True), ({"top_p": 0}, True), ({"top_k": 1, "temperature": 0}, False)],
)
async def test_a_filter_that_keeps_one_token_makes_it_certain(http, fields, certain):
    (choice,) = (await rollout(http, "base", **fields))["choices"]
    assert {value == 0 for value in choice["logprobs"]["token_logprobs"]} == {certain}


async def test_prime_rl_replaces_one_name_at_each_step(http, output_dir, versions, oracles):
    for step, (version_folder, oracle) in enumerate(zip(versions, oracles, strict=True)):
        folder = shutil.copytree(version_folder, output_dir / ".broadcasts" / f"step_{step}")
        body = {"lora_name": "policy", "lora_path": str(folder)}
        (await http.post("/load_lora_adapter", json=body)).raise_for_status()
        (choice,) = (await rollout(http, "policy"))["choices"]
        expected = oracle.logprobs(PROMPT, choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    body["lora_path"] = str(folder.with_name("step_0"))
    for path, fields in ("/v1", {}), ("", {"load_inplace": False}):
        refused = await http.post(f"{path}/load_lora_adapter", json=body | fields)
        assert "load_inplace" in refused.json()["error"]["message"]
    (await http.post("/v1/unload_lora_adapter", json={"lora_name": "policy"})).raise_for_status()
