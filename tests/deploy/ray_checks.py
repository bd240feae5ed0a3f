"""The documented command, on a local Ray cluster. test_ray.py runs this.

One application has two replicas. A second, under /llm, has one replica, tenants and a short queue.
"""

import json
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import yaml

from adapters.errors import LoraplexError
from app.api import limits
from tests.app.conftest import browser  # noqa: F401
from tests.deploy.programs import DEPLOY, answers, find, running
from tests.deploy.ray_cluster import KEY, local_cluster
from tests.support.oracle import Oracle
from tests.support.server import ROOT, Server, eventually, free_port

pytestmark = pytest.mark.external

REPLICA = "x-loraplex-replica"
ENGINE = "engines.native.process.worker"
ADMIN = {"Authorization": "Bearer admin-key"}
ACME = {"Authorization": "Bearer acme-key"}
GLOBEX = {"Authorization": "Bearer globex-key"}
TENANTS = """
[tenants.acme]
keys = ["acme-key"]
adapters = ["red"]
max_requests = 1

[tenants.globex]
keys = ["globex-key"]
adapters = ["green"]
"""
SPILL_AT = 20
COPIES = [f"copy-{number}" for number in range(20)]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster() as started:
        yield started


@pytest.fixture(scope="module")
def adapters(tiny_adapters, tmp_path_factory):
    folder = shutil.copytree(tiny_adapters, tmp_path_factory.mktemp("ray") / "adapters")
    for name in COPIES:
        shutil.copytree(folder / "red", folder / name)
    return folder


@pytest.fixture(scope="module")
def url(cluster, tiny_model, adapters):
    arguments = [f"adapters={adapters}", "replicas=2", "cpus=1", "admin-key=admin-key"]
    return cluster.deploy(tiny_model, *arguments, f"max-ongoing-requests={SPILL_AT}")


@pytest.fixture(scope="module")
def http(url):
    with client_of(url) as client:
        yield client


@pytest.fixture(scope="module")
def small_flags(tiny_adapters, tmp_path_factory):
    tenants = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    tenants.write_text(TENANTS)
    return {"adapters": tiny_adapters, "tenants": tenants, "admin-key": "admin-key", "max-queue": 4}


@pytest.fixture(scope="module")
def small(cluster, tiny_model, small_flags):
    arguments = [f"{name}={value}" for name, value in small_flags.items()]
    with client_of(cluster.deploy(tiny_model, *arguments, "cpus=0", prefix="/llm")) as client:
        yield client


def client_of(url):
    headers, unlimited = {"Authorization": f"Bearer {KEY}"}, httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, headers=headers, timeout=120, limits=unlimited)


def complete(http, model, headers=None, root="", **fields):
    body = {"model": model, "prompt": "the fox", "max_tokens": 4, **fields}
    return http.post(f"{root}/v1/completions", json=body, headers=headers)


def replica_names(http):
    return [target["labels"]["instance"] for target in http.get("/replicas").json()]


def total(http, sample):
    """Of the lines of /metrics that hold this text, over all replicas."""
    pages = [http.get(f"/replicas/{name}/metrics").text for name in replica_names(http)]
    lines = [line for page in pages for line in page.splitlines() if line[0] != "#"]
    return sum(float(line.split()[-1]) for line in lines if sample in line)


@contextmanager
def paused(http, roots=("",)):
    """Yield a function that sends a request, and returns once a replica's queue holds it."""

    def queued():
        return sum(http.get(f"{root}/dashboard/data").json()["queued"] for root in roots)

    def hold(model, headers=None, count=1):
        before = queued()
        held.extend(pool.submit(complete, http, model, headers) for _ in range(count))
        eventually(lambda: queued() == before + count, timeout=60)
        return held[-count:]

    held = []
    with ThreadPoolExecutor(200) as pool:
        try:
            for root in roots:
                http.post(f"{root}/pause", headers=ADMIN).raise_for_status()
            yield hold
        finally:
            for root in roots:
                http.post(f"{root}/resume", headers=ADMIN)
    assert {answer.result().status_code for answer in held} == {200}


def test_a_first_burst_puts_each_adapter_on_one_replica_and_both_replicas_get_some(http):
    homes = set()
    for name in COPIES:
        with ThreadPoolExecutor(8) as pool:
            burst = [pool.submit(complete, http, model) for model in (name, f"base:{name}") * 3]
            burst += [pool.submit(complete, http, "base", lora=name) for _ in range(2)]
        [home] = {answer.result().raise_for_status().headers[REPLICA] for answer in burst}
        homes.add(home)
    assert homes == set(replica_names(http))


def test_a_busy_adapter_spills_and_ray_holds_no_request_back(http):
    roots = [f"/replicas/{name}" for name in replica_names(http)]
    with paused(http, roots) as hold:
        at_home = hold("blue", count=SPILL_AT // 2)
        flood = hold("blue", count=4 * SPILL_AT)
        assert http.get("/health").status_code == 200
    assert len({answer.result().headers[REPLICA] for answer in at_home}) == 1
    assert len({answer.result().headers[REPLICA] for answer in flood}) == 2


def test_each_replica_has_an_address_of_its_own(http):
    names = replica_names(http)
    assert len(names) == 2
    for name in names * 3:
        answer = complete(http, "red", root=f"/replicas/{name}")
        assert answer.raise_for_status().headers[REPLICA] == name
    assert http.get("/replicas/gone/metrics").json()["error"]["code"] == "replica_not_found"
    for path in ("/replicas", f"/replicas/{names[0]}/metrics"):
        assert http.get(path, headers={"Authorization": ""}).status_code == 401
    assert len({http.get("/dashboard/data").headers[REPLICA] for _ in range(12)}) == 1


def test_the_sdk_gets_pefts_answer_plain_and_streamed(url, tiny_model, tiny_adapters):
    prompt = [40, 50, 60]
    expected = Oracle(tiny_model, tiny_adapters / "green").greedy(prompt, 12)
    assert expected != Oracle(tiny_model).greedy(prompt, 12)
    options = {"model": "green", "prompt": prompt, "max_tokens": 12, "temperature": 0}
    options["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        [choice] = client.completions.create(**options).choices
        assert choice.token_ids == expected
        chunks = client.completions.create(**options, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
        names = {model.id for model in client.models.list()}
        assert names == {"base", "red", "green", "blue", *COPIES}


def test_errors_and_request_ids_pass_through(url, http):
    assert complete(http, "purple").json()["error"]["code"] == "model_not_found"
    assert http.post("/v1/completions", content="[" * 100_000).status_code == 400
    assert http.post("/v1/completions", content=" " * (limits.BODY_BYTES + 1)).status_code == 413
    assert httpx.get(f"{url}/v1/models").status_code == 401
    assert http.get("/v1/models", headers={"X-Request-Id": "a1"}).headers["x-request-id"] == "a1"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_request(http, stream):
    before = total(http, 'outcome="cancelled"')
    body = {"model": "red", "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 64}
    if stream:
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            assert next(response.iter_lines()).startswith("data: ")
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=body, timeout=1)
    eventually(lambda: total(http, 'outcome="cancelled"') == before + 1)
    eventually(lambda: total(http, "loraplex_requests_running") == 0)


def test_the_answer_to_a_client_that_stops_reading_is_finished_and_frees_its_place(url, http):
    """Ray takes every part at once, so the replica cannot see the client stall. The docs say so."""
    before = total(http, 'outcome="ok"')
    body = {"model": "red", "prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 16}
    body |= {"stream": True, "logprobs": 20}
    transport = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)])
    with (
        httpx.Client(base_url=url, headers=http.headers, transport=transport, timeout=120) as slow,
        slow.stream("POST", "/v1/completions", json=body) as response,
    ):
        eventually(lambda: total(http, 'outcome="ok"') == before + 1, timeout=180)
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.fixture
def prometheus(url, tmp_path):
    """Yield a function that queries a Prometheus with the scrape job of docs/ray.md."""
    [job] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "ray.md").read_text(), re.DOTALL)
    (tmp_path / "key").write_text(KEY)
    job = job.replace("http://127.0.0.1:8000", url)
    job = job.replace("/etc/prometheus/loraplex-api-key", str(tmp_path / "key"))
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 5s}\n" + job)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def query(expression):
        """Return the values that are numbers, by their instance."""
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        series = answer.raise_for_status().json()["data"]["result"]
        values = [(one["metric"].get("instance"), one["value"][1]) for one in series]
        return {instance: float(value) for instance, value in values if value != "NaN"}

    program = find("prometheus", "apt-get install prometheus")
    with running(program, *flags, f"--web.listen-address={address}"):
        eventually(lambda: answers(f"http://{address}/-/ready"), timeout=60)
        yield query


def test_the_shipped_alerts_and_panels_work_on_each_replicas_series(http, prometheus):
    names = set(replica_names(http))
    eventually(lambda: prometheus("loraplex_ready") == dict.fromkeys(names, 1), timeout=60)
    # A short reply can reach the front end in one piece, and then has no time between tokens.
    long = {"max_tokens": 200, "ignore_eos": True}
    for number, name in enumerate(names):
        complete(http, "red", root=f"/replicas/{name}", n=2 + number, **long).raise_for_status()
    for name in names:
        page = http.get(f"/replicas/{name}/metrics").text
        steps = float(re.search(r"^loraplex_step_requests_count (.*)", page, re.MULTILINE)[1])
        eventually(lambda n=name, s=steps: prometheus("loraplex_step_requests_count")[n] == s)

    for rule in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]:
        without_threshold = re.sub(r"(<|>|==) [\d.]+", ">= 0", rule["expr"])
        assert set(prometheus(without_threshold)) == names, rule["alert"]
    for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$__rate_interval", "5m")
            for name in names:
                assert prometheus(expression.replace("$instance", name)), panel["title"]


def test_a_dead_engine_fails_its_health_check_at_once_and_is_replaced(cluster, http):
    before = set(replica_names(http))
    # This runs before the second application is deployed, so every engine is one of these two.
    cluster.processes(ENGINE)[0].kill()

    def failing():
        answers = {name: complete(http, "red", root=f"/replicas/{name}") for name in before}
        return [name for name, answer in answers.items() if answer.status_code != 200]

    [dead] = eventually(failing)
    health = http.get(f"/replicas/{dead}/health")
    assert health.status_code == 404 or health.json() == {"status": "failed"}

    def replaced():
        time.sleep(1)  # leave the CPU to the replica that is starting
        return set(replica_names(http)) - before

    eventually(replaced, timeout=300)
    for name in COPIES:
        assert complete(http, name).status_code == 200


def refusals_of_a_full_queue(http):
    """Fill a tenant's share, an adapter's and the whole queue, and return each refusal."""
    with paused(http) as hold:
        hold("red", ACME)
        refused = [complete(http, "red", ACME)]
        hold("blue", count=2)
        refused += [complete(http, "blue")]
        hold("base")
        refused += [complete(http, "base", stream=True), complete(http, "green", GLOBEX)]
        for path in ("/health", "/health/live", "/metrics", "/v1/models"):
            assert http.get(path).status_code == 200
    return [(answer.status_code, answer.headers["retry-after"], answer.text) for answer in refused]


def test_a_full_queue_gives_the_same_429_as_without_ray(small, tiny_model, small_flags):
    flags = [word for name, value in small_flags.items() for word in (f"--{name}", value)]
    with Server(tiny_model, *flags, api_key=KEY) as plain:
        expected = refusals_of_a_full_queue(plain.http)
    assert [status for status, _, _ in expected] == [429] * 4
    assert refusals_of_a_full_queue(small) == expected
    assert total(small, 'loraplex_http_responses_total{status="429"}') == 4


def test_a_tenants_key_sees_only_its_own(small):
    models = small.get("/v1/models", headers=ACME).json()["data"]
    assert {model["id"] for model in models} == {"base", "red"}
    billed = 'loraplex_tenant_tokens_total{kind="completion",tenant="acme"}'
    before = total(small, billed)
    answer = complete(small, "red", ACME, ignore_eos=True).raise_for_status()
    assert REPLICA not in answer.headers
    assert total(small, billed) == before + 4
    assert complete(small, "green", ACME).json()["error"]["code"] == "model_not_found"
    assert complete(small, "green", GLOBEX).status_code == 200
    assert complete(small, "red", {"Authorization": "Bearer wrong"}).status_code == 401
    [name] = replica_names(small)
    for path in ("/metrics", "/dashboard/data", "/replicas", f"/replicas/{name}/metrics"):
        assert small.get(path, headers=ACME).json()["error"]["code"] == "operator_key_required"


def test_keys_open_paths_and_redirects_work_under_a_prefix(cluster, small):
    [target] = small.get("/replicas").json()
    replica = f"/llm/replicas/{target['labels']['instance']}"
    assert target["labels"]["__metrics_path__"] == f"{replica}/metrics"
    for root in (f"{cluster.url}/llm", cluster.url + replica):
        for path in ("/health", "/health/live", "/v2/health/ready", "/dashboard", "/docs"):
            assert httpx.get(root + path).status_code == 200
        for path in ("/v1/models", "/metrics", "/openapi.json", "/llm/health"):
            assert httpx.get(root + path).status_code == 401
        for path, end in {"": "/dashboard", "/": "/dashboard", "/docs/": "/docs"}.items():
            assert httpx.get(root + path, follow_redirects=True).url == root + end
        assert small.get(f"{root}/metrics/", follow_redirects=True).url == f"{root}/metrics"
        schema = root.removeprefix(cluster.url) + "/openapi.json"
        assert f"'{schema}'" in small.get(f"{root}/docs/swagger").text


def test_the_pages_fetch_their_data_under_a_prefix(cluster, small, browser):  # noqa: F811
    page = browser.new_page()
    page.goto(f"{cluster.url}/llm")
    page.fill("#key", KEY)
    with page.expect_response(lambda answer: "/dashboard/data" in answer.url and answer.ok) as data:
        page.press("#key", "Enter")
    assert data.value.url.startswith(f"{cluster.url}/llm/dashboard/data")
    page.wait_for_selector("#model:has-text('base')")
    with page.expect_response(f"{cluster.url}/llm/openapi.json"):
        page.goto(f"{cluster.url}/llm/docs")
    page.get_by_text("/v1/chat/completions").first.wait_for()
    page.close()


def test_with_no_replica_running_requests_are_refused_and_not_held(cluster, small):
    max(cluster.processes(ENGINE), key=lambda engine: engine.create_time()).kill()
    eventually(lambda: small.get("/health", timeout=10).json() == {"status": "starting"})
    refused = complete(small, "red", ACME)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json()["error"]["code"] == "server_starting"
    assert small.get("/health/live").status_code == 200
    eventually(lambda: time.sleep(1) or complete(small, "red", ACME).is_success, timeout=300)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"replicas": "0"}, "replicas"),
        ({"port": "1"}, "serve start"),
        ({"upload-dir": "uploads"}, "loraplex serve --upload-dir"),
        ({"max_lora": "1"}, "max-lora"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, reason):
    from app.ray_serve import build

    with pytest.raises(LoraplexError, match=reason):
        build({"model": "any", **arguments})
