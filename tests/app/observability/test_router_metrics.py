"""/metrics/router, as an inference router without a key reads it."""

import json
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.observability.router_series import RouterSeries
from engines.protocol import EngineInfo, Load
from tests.app.support import API_KEY, complete, engine_paused, is_idle
from tests.support.server import Server, eventually

PATH = "/metrics/router"
NAMES = {
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "vllm:cache_config_info",
    "vllm:lora_requests_info",
}


@pytest.fixture(scope="module")
def routed(tiny_model, tiny_adapters, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("routed") / "tenants.toml"
    tenants.write_text('[tenants.acme]\nkeys = ["a-key"]\n')
    flags = ["--adapters", tiny_adapters, "--tenants", tenants, "--public-router-metrics"]
    flags += ["--log-level", "debug", "--log-format", "json"]
    with Server(tiny_model, *flags, api_key=API_KEY) as running:
        yield running


def parsed(text):
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


def scrape(server):
    return parsed(httpx.get(server.url + PATH).raise_for_status().text)


def test_it_has_the_vllm_series_of_metrics_and_no_others(routed):
    complete(routed, "red").raise_for_status()
    eventually(lambda: is_idle(routed))
    series, everything = scrape(routed), parsed(routed.http.get("/metrics").text)
    assert series.keys() == NAMES
    assert series == {name: s for name, s in everything.items() if name.startswith("vllm:")}


def test_it_follows_the_adapters_with_no_scrape_of_metrics(routed, pool):
    def adapters(state):
        return scrape(routed)["vllm:lora_requests_info"].labels[f"{state}_lora_adapters"].split(",")

    with engine_paused(routed):
        request = pool.submit(complete, routed, "green")
        eventually(lambda: adapters("waiting") == ["green"])
        assert "green" not in adapters("running")
    request.result().raise_for_status()
    assert "green" in adapters("running")
    assert adapters("waiting") == [""]


def test_the_pages_that_it_reports_make_up_the_kv_cache(routed):
    labels = scrape(routed)["vllm:cache_config_info"].labels
    page, pages = int(labels["block_size"]), int(labels["num_gpu_blocks"])
    assert page in (16, 64)
    assert page * pages == int(labels["kv_cache_size_tokens"])


def test_an_engine_that_does_not_know_its_cache_still_has_every_series():
    sizes = {"vocab_size": 1, "max_model_len": 1, "max_num_seqs": 1, "max_num_batched_tokens": 1}
    info = EngineInfo(name="other", device="cpu", dtype="float32", **sizes)
    engine, name = SimpleNamespace(info=info, load=Load(), residents={}), 'quote"\\\nname'
    found = parsed(RouterSeries(name).render(engine, [name]).decode())
    assert found["vllm:num_requests_running"].labels == {"model_name": name}
    assert found.keys() == NAMES
    assert found["vllm:lora_requests_info"].labels["waiting_lora_adapters"] == name


def test_its_flag_opens_it_and_nothing_else(routed, guarded):
    assert httpx.get(guarded.url + PATH).status_code == 401
    assert guarded.http.get(PATH).status_code == 200
    for path in "/metrics", "/dashboard/data", "/v1/models":
        assert httpx.get(routed.url + path).status_code == 401


def test_with_tenants_the_start_says_that_it_shows_names(routed):
    entries = [json.loads(line) for line in routed.log.splitlines()]
    (warning,) = [e for e in entries if e["level"] == "warning" and PATH in e["message"]]
    assert "names of all tenants' adapters" in warning["message"]
    (summary,) = [entry for entry in entries if entry["message"].startswith("Ready")]
    assert f"{PATH} needs none, and shows adapters' names" in summary["keys"]


def test_a_scrape_is_neither_counted_nor_logged_even_at_the_debug_level(routed):
    responses = routed.metric("loraplex_http_responses_total")
    scrape_id = httpx.get(routed.url + PATH).headers["X-Request-Id"]
    health_id = routed.http.get("/health").headers["X-Request-Id"]
    eventually(lambda: health_id in routed.log)
    assert scrape_id not in routed.log
    assert routed.metric("loraplex_http_responses_total") == responses
