"""deploy/haproxy.cfg in front of two real replicas."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.deploy.balancer import haproxy, ready
from tests.support.models import make_adapter
from tests.support.server import Server, eventually

pytestmark = pytest.mark.external

NAMES = [f"customer-{i}" for i in range(12)]
ROOM = 8


@pytest.fixture(scope="module")
def start_replica(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers")
    for seed, name in enumerate(NAMES):
        make_adapter(tiny_model, folder / name, seed=seed)
    flags = ("--adapters", folder, "--max-loras", ROOM, "--drain-delay", 2)
    yield lambda port=None: Server(tiny_model, *flags, port=port)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def replicas(start_replica):
    with ready(start_replica(), start_replica()) as servers:
        yield servers


@pytest.fixture
def balancer(replicas):
    @contextmanager
    def start(changes=None):
        with haproxy(replicas, changes) as running:
            yield running.http

    return start


def request(model, tokens, **fields):
    return {"prompt": "the fox", "max_tokens": tokens, "ignore_eos": True, **fields, "model": model}


def total(replicas, metric, **labels):
    return sum(replica.metric(metric, **labels) for replica in replicas)


def test_a_stream_arrives_while_it_is_generated_and_ends_when_its_client_leaves(balancer, replicas):
    cancelled = total(replicas, "loraplex_requests_total", outcome="cancelled")
    body = request(NAMES[0], 1000, stream=True)
    with balancer() as client:
        with client.stream("POST", "/v1/completions", json=body) as response:
            reads = response.iter_raw()
            # A proxy that buffers would hand over few reads, each of many events.
            events = [next(reads).count(b"data: ") for _ in range(20)]
            assert min(events) <= 2
            assert total(replicas, "loraplex_requests_running") == 1
        eventually(
            lambda: total(replicas, "loraplex_requests_total", outcome="cancelled") == cancelled + 1
        )


def test_an_adapter_stays_on_one_replica_even_when_its_name_follows_a_long_prompt(
    balancer, replicas
):
    def served():
        return [r.metric("loraplex_requests_total", model=NAMES[1], outcome="ok") for r in replicas]

    before = served()
    with balancer() as client:
        for padding in (0, 10, 100_000, 200_000):
            body = "{" + " " * padding + json.dumps(request(NAMES[1], 1))[1:]
            client.post("/v1/completions", content=body).raise_for_status()
    assert sorted(now - then for now, then in zip(served(), before, strict=True)) == [0, 4]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("body", "used"),
    [
        (json.dumps({"model": "客户"}, ensure_ascii=False), 1),
        (json.dumps({"model": "客户"}), 2),
        (json.dumps({"metadata": nested(19), "model": "unknown"}), 1),
        (json.dumps({"metadata": nested(20), "model": "unknown"}), 2),
        (json.dumps({"model": "unknown", "metadata": nested(20)}), 1),
        ("{" + " " * 300_000 + '"model": "unknown"}', 2),
    ],
    ids=["UTF-8", "escapes", "20 deep", "21 deep", "21 deep after the name", "past the buffer"],
)
def test_requests_are_spread_where_haproxy_cannot_read_the_name(balancer, replicas, body, used):
    def answered():
        return [replica.metric("loraplex_http_responses_total") for replica in replicas]

    before = answered()
    with balancer() as client:
        for _ in range(20):
            assert client.post("/v1/completions", content=body).json()["error"]["code"]
    assert sum(now > then for now, then in zip(answered(), before, strict=True)) == used


@pytest.mark.parametrize("path", ["/metrics/router", "/metrics/%72outer", "/metrics%2Frouter?a"])
def test_the_routers_metrics_are_not_passed_on(balancer, replicas, path):
    assert "vllm:lora_requests_info" in replicas[0].http.get(path).text
    with balancer() as client:
        assert client.get(path).status_code == 404


def test_a_flood_on_one_adapter_spills_to_the_other_replica(balancer, replicas):
    before = [replica.metric("loraplex_requests_total") for replica in replicas]
    with balancer() as client, ThreadPoolExecutor(12) as pool:
        for response in pool.map(
            lambda _: client.post("/v1/completions", json=request(NAMES[2], 100)), range(12)
        ):
            response.raise_for_status()
    for replica, count in zip(replicas, before, strict=True):
        assert replica.metric("loraplex_requests_total") > count


def test_hashing_hits_the_adapter_cache_more_often_than_round_robin(balancer):
    def hit_rate(changes=None):
        def source(name):
            response = client.post("/v1/completions", json=request(name, 2)).raise_for_status()
            return response.json()["batching"]["adapter_source"]

        with balancer(changes) as client, ThreadPoolExecutor(4) as pool:
            sources = list(pool.map(source, random.Random(0).choices(NAMES, k=400)))[100:]
        return sources.count("device") / len(sources)

    hashed, in_turn = hit_rate(), hit_rate({"balance hash var(txn.model)": "balance roundrobin"})
    print(f"device hit rate: {hashed:.0%} hashed, {in_turn:.0%} round robin")
    assert hashed > in_turn + 0.1


def test_a_rolling_restart_under_load_fails_no_request(balancer, replicas, start_replica):
    done = threading.Event()

    def keep_asking(number):
        rng, count = random.Random(number), 0
        while not done.is_set():
            stream = {"stream": True, "stream_options": {"include_usage": True}}
            body = request(rng.choice(NAMES), 40, **(stream if number % 2 else {}))
            text = client.post("/v1/completions", json=body).raise_for_status().text
            last = text.split("data: ")[-2] if number % 2 else text
            assert json.loads(last)["usage"]["completion_tokens"] == 40
            count += 1
        return count

    with balancer() as client, ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(4)]
        try:
            for index, old in enumerate(replicas):
                eventually(lambda old=old: old.metric("loraplex_requests_running"))
                old.stop()
                assert old.process.returncode == 0
                replicas[index] = new = start_replica(old.port).wait_ready()
                eventually(lambda new=new: new.metric("loraplex_requests_total", outcome="ok"))
        finally:
            done.set()
        counts = [future.result() for future in clients]
    print(f"{sum(counts)} requests, none failed")
    assert min(counts) > 0
