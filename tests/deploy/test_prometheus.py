"""The dashboard and the alerts, against a real Prometheus that scrapes an overloaded server."""

import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from app.observability.remedies import REMEDIES
from tests.deploy.programs import DEPLOY, answers, edited, find, running
from tests.support.server import Server, eventually, free_port

pytestmark = pytest.mark.external

INSTALL = "apt-get install prometheus"
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def throttled(tiny_model, tiny_adapters, tmp_path_factory):
    """One sequence at a time, a short queue, no room for two adapters, and a broken one."""
    folder = shutil.copytree(tiny_adapters, tmp_path_factory.mktemp("throttled") / "adapters")
    shutil.copytree(folder / "red", folder / "broken")
    flags = ["--adapters", folder, "--max-num-seqs", 1, "--max-queue", 4, "--max-loras", 1]
    with (folder / "broken" / "adapter_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\xff" * 4)  # NaN
    with Server(tiny_model, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(throttled, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    changes = {"127.0.0.1:8000": f"127.0.0.1:{throttled.port}", "15s": "1s"}
    (folder / "prometheus.yml").write_text(edited("prometheus.yml", changes))
    # The same rules, over seconds instead of minutes.
    rules = re.sub(r"\[\d+m\]", "[10s]", edited("alerts.yml", {}))
    (folder / "alerts.yml").write_text(re.sub(r"for: \d+m", "for: 1s", rules))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with (
        running(find("prometheus", INSTALL), *flags, f"--web.listen-address=127.0.0.1:{port}"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60) as api,
    ):
        eventually(lambda: answers(f"http://127.0.0.1:{port}/-/ready"), timeout=60)
        eventually(lambda: query(api, "loraplex_ready"), timeout=60)
        assert firing(api) == set()
        yield api


@pytest.fixture(scope="module")
def overloaded(throttled, prometheus):
    done = threading.Event()

    def keep_asking(model):
        body = {"model": model, "prompt": "the fox", "max_tokens": 60, "ignore_eos": True}
        while not done.wait(0.05):
            throttled.http.post("/v1/completions", json=body)

    with ThreadPoolExecutor(8) as pool:
        try:
            throttled.http.post("/v1/completions", json={"model": "broken", "prompt": "a"})
            for model in ("base", "red", "green", "blue") * 2:
                pool.submit(keep_asking, model)
            yield prometheus
        finally:
            done.set()


def query(api, expression):
    """The values that are numbers."""
    result = api.get("/query", params={"query": expression}).raise_for_status().json()["data"]
    return [float(s["value"][1]) for s in result["result"] if s["value"][1] != "NaN"]


def firing(api):
    alerts = api.get("/alerts").json()["data"]["alerts"]
    assert not re.search("<no value>|error expanding", json.dumps(alerts, ensure_ascii=False))
    return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}


def test_the_shipped_configuration_passes_promtool():
    command = [find("promtool", INSTALL), "check", "config", DEPLOY / "prometheus.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_overloaded_server_raises_the_alerts_that_say_why(overloaded):
    expected = {"NotBatching", "AdmissionBlocked", "QueueFull", "AdapterRefused"}
    seen = set()

    def all_seen():
        seen.update(name.removeprefix("Loraplex") for name in firing(overloaded))
        return seen >= expected

    eventually(all_seen, timeout=60)
    assert seen.isdisjoint({"Down", "Errors", "Unavailable"})


@pytest.mark.parametrize("reason", ["sequences", "queue"])
def test_an_alert_gives_the_remedy_for_its_own_limit_alone(overloaded, reason):
    def descriptions():
        alerts = overloaded.get("/alerts").json()["data"]["alerts"]
        ours = [alert for alert in alerts if alert["labels"].get("reason") == reason]
        return [alert["annotations"]["description"] for alert in ours]

    (description,) = eventually(descriptions, timeout=60)
    assert description.startswith(str(REMEDIES[reason]))
    assert description.count("The limit is") == 1


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_fires_once_its_threshold_is_passed(overloaded, rule):
    """So that no rule is silent because of a misspelt name or labels that do not match."""
    assert eventually(lambda: query(overloaded, re.sub(r"(<|>|==) [\d.]+", ">= 0", rule["expr"])))


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_dashboard_panel_has_data(overloaded, panel):
    for target in panel["targets"]:
        expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
        assert eventually(lambda expression=expression: query(overloaded, expression))


def test_prometheus_and_promtool_read_the_routers_series(overloaded, throttled):
    for name in "vllm:num_requests_waiting", 'vllm:cache_config_info{block_size!=""}':
        assert eventually(lambda name=name: query(overloaded, name))
    text = throttled.http.get("/metrics/router").text
    command = [find("promtool", INSTALL), "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    complaints = (done.stdout + done.stderr).splitlines()
    assert len(complaints) == text.count("# TYPE") == 5
    assert all(line.endswith("should not contain ':'") for line in complaints)


def test_promtool_objects_only_to_the_names_that_routers_expect(overloaded, throttled):
    eventually(lambda: throttled.metric("loraplex_requests_total", outcome="ok"))
    done = subprocess.run(
        [find("promtool", INSTALL), "check", "metrics"],
        input=throttled.http.get("/metrics").text,
        capture_output=True,
        text=True,
    )
    complaints = (done.stdout + done.stderr).splitlines()
    assert complaints
    assert [line for line in complaints if not line.startswith("vllm:")] == []
