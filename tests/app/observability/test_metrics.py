import re
import time

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from app.observability.metrics import MAX_MODEL_LABELS, Metrics
from engines.protocol import StepStats
from tests.app.support import complete, is_idle, samples
from tests.support.server import ROOT, eventually


def test_the_manual_lists_exactly_the_metrics_that_are_served(server):
    served = re.findall(r"^# TYPE ((?:loraplex_|vllm:)\w+)", server.http.get("/metrics").text, re.M)
    manual = (ROOT / "docs/metrics.md").read_text()
    assert set(re.findall(r"^\| `((?:loraplex_|vllm:)\w+)", manual, re.M)) == set(served)


def test_counters_exist_before_their_first_event():
    value = Metrics("base").registry.get_sample_value
    for source in ("computed", "cached", "shared"):
        assert value("loraplex_prompt_tokens_total", {"source": source}) == 0
    for reason in ("sequences", "tokens", "kv_cache", "adapter_memory", "adapter_loading"):
        assert value("loraplex_admission_blocked_total", {"reason": reason}) == 0
    assert value("loraplex_adapter_cache_evictions_total", {"tier": "host"}) == 0
    assert value("loraplex_requests_total", {"model": "base", "outcome": "error"}) == 0
    assert value("loraplex_requests_refused_total", {"model": "base", "reason": "queue"}) == 0
    assert value("loraplex_preemptions_total") == 0


def test_preempted_sequences_are_counted():
    metrics = Metrics("base")
    for preempted in (2, 0, 3):
        metrics.on_event(
            StepStats(requests=1, sequences=1, tokens=1, seconds=1, preempted=preempted)
        )
    assert metrics.registry.get_sample_value("loraplex_preemptions_total") == 5


def test_one_request_moves_each_figure_by_what_it_did(server):
    expected = [
        ("requests_total", {"model": "green", "outcome": "ok"}, 1),
        ("usage_tokens_total", {"model": "green", "kind": "prompt"}, 3),
        ("usage_tokens_total", {"model": "green", "kind": "completion"}, 2 * 100),
        ("request_seconds_count", {"model": "green"}, 1),
        ("time_to_first_token_seconds_count", {}, 1),
        ("wait_seconds_count", {"model": "green"}, 1),
        ("queue_seconds_count", {}, 1),
        ("http_responses_total", {"status": "200"}, 1),
        ("adapter_cache_hits_total", {"tier": "device"}, 1),
        ("step_seconds_count", {}, 100),
        ("step_adapters_sum", {}, 100),
        ("step_sequences_sum", {}, 1 + 2 * 99),
        ("step_tokens_sum", {}, 3 + 2 * 99),
    ]

    def read():
        return [server.metric(f"loraplex_{name}", **labels) for name, labels, _ in expected]

    complete(server, "green")
    eventually(lambda: is_idle(server))
    before = read()
    assert complete(server, "green", 100, prompt=[5, 6, 7], n=2).status_code == 200
    gains = [new - old for new, old in zip(read(), before, strict=True)]
    assert [(*row[:2], gain) for row, gain in zip(expected, gains, strict=True)] == expected
    assert server.metric("loraplex_adapter_cache_bytes", tier="device") > 0
    assert server.metric("loraplex_adapter_load_seconds_count") > 0


def test_names_that_are_not_served_make_no_series(server):
    def series():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return sum(len(family.samples) for family in families)

    assert complete(server, "no-such-adapter").status_code == 404
    before = series()
    for index in range(20):
        assert complete(server, f"invented-{index}").status_code == 404
        assert server.http.get(f"/invented/{index}").status_code == 404
    assert series() == before


def test_models_past_the_cap_fold_into_other():
    metrics = Metrics("base")
    names = ['quote"\\\nname', *(f"adapter-{index}" for index in range(600))]
    for name in [*names, "base"]:
        metrics.count_request(name, "ok")
        metrics.count_refusal(name, "queue")
        metrics.time_wait(name, 1)
    families = list(text_string_to_metric_families(generate_latest(metrics.registry).decode()))
    labels = {s.labels["model"] for f in families for s in f.samples if "model" in s.labels}
    assert len(labels) == MAX_MODEL_LABELS + 1
    (family,) = [family for family in families if family.name == "loraplex_requests"]
    counts = {s.labels["model"]: s.value for s in family.samples if s.labels["outcome"] == "ok"}
    assert len(counts) == MAX_MODEL_LABELS + 1
    assert counts["base"] == counts[names[0]] == 1
    assert sum(counts.values()) == len(names) + 1


def test_routers_see_one_series_with_the_adapters_on_the_device(guarded):
    complete(guarded, "red")
    samples(guarded, "vllm:lora_requests_info")
    began = time.time()
    complete(guarded, "blue")
    ended = time.time()
    (info,) = samples(guarded, "vllm:lora_requests_info")
    assert info.labels == {
        "max_lora": "1",
        "running_lora_adapters": "blue",
        "waiting_lora_adapters": "",
    }
    assert began <= info.value <= ended
    assert samples(guarded, "vllm:lora_requests_info") == [info]
    assert guarded.metric("loraplex_adapter_cache_evictions_total", tier="device") > 0
