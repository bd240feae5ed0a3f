"""What can be checked of the dashboard without a browser."""

import os
import re
import shutil

import httpx
import pytest

from app.server import Server as App
from app.settings import Settings
from tests.app.observability.support import add_broken, burst, data, rows
from tests.app.support import complete, engine_paused, engine_process, is_idle, stream
from tests.support.server import Server, eventually


@pytest.fixture(scope="module")
def small(tiny_model, tiny_adapters, root):
    """A queue of three, and a folder that the tests add to."""
    shutil.copytree(tiny_adapters, root, dirs_exist_ok=True)
    with Server(tiny_model, "--adapters", root, "--max-queue", 3) as server:
        yield server


@pytest.mark.parametrize("path", ["/dashboard", "/docs"])
def test_a_page_is_self_contained_and_needs_no_key(guarded, path):
    page = httpx.get(guarded.url + path)
    assert page.status_code == 200
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert not re.search(r"https?://|\bsrc=|/\* \w+\.(js|css|html) \*/", page.text)


@pytest.mark.parametrize("path", ["/", "/dashboard/"])
def test_other_addresses_lead_to_the_page_and_keep_a_proxys_prefix(guarded, path):
    location = httpx.get(guarded.url + path).headers["Location"]
    assert httpx.URL(f"http://proxy/llm{path}").join(location) == "http://proxy/llm/dashboard"


async def test_during_start_up_the_page_is_served_and_a_503_is_kept_with_its_message():
    app = App(Settings(model="base"), make_engine=None)
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        assert "<title>" in (await client.get("/", follow_redirects=True)).text
        assert (await client.get("/dashboard/data")).json()["error"]["code"] == "server_starting"
        answer = await client.post("/v1/completions")
    recent = app._metrics.refusals[503]
    assert (recent.count, recent.message) == (1, answer.json()["error"]["message"])


def test_its_data_has_each_pass_once(server):
    eventually(lambda: is_idle(server))
    seen = data(server)["step_count"]
    complete(server, "blue", 5)
    fresh = data(server, after=seen)
    assert [step["adapters"] for _, step in fresh["steps"]] == [{"blue": 1}] * 5
    assert "blue" in [adapter["name"] for adapter in fresh["tiers"]["device"]["adapters"]]
    assert data(server, after=fresh["step_count"])["steps"] == []
    assert data(server, after="junk", page="-1", sort="junk", show="junk")["steps"]
    assert data(server, after=10**9)["steps"], "a page that outlived a restart starts again"


def test_a_fresh_server_names_every_adapter_and_is_idle(small):
    eventually(lambda: data(small)["models"]["listed"])
    state = data(small)
    assert [row["name"] for row in state["models"]["rows"]] == ["base", "blue", "green", "red"]
    assert (state["activity"]["title"], state["limits"]) == ("Idle", [])


def test_tokens_count_while_a_request_still_runs(small):
    with stream(small, "green", 900, n=16, prompt=[5, 6, 7]) as answer:
        lines = answer.iter_lines()
        next(lines)
        with engine_paused(small):
            row = rows(small)["green"]
    assert (row["in_flight"], row["queued"], row["share"]) == (1, 0, 1)
    assert (row["usage"]["prompt_tokens"], row["usage"]["waits"]) == (3, 1)
    assert row["usage"]["completion_tokens"] > 0
    eventually(lambda: rows(small)["green"]["in_flight"] == 0 and is_idle(small))


def test_each_queue_limit_is_named_with_whom_it_refused(small, pool):
    burst(small, pool, "base", 8, refused=5)
    burst(small, pool, "red", 3, refused=1)
    texts = {limit["title"]: limit["text"] for limit in data(small)["limits"]}
    assert re.match("5 requests got a 429.*--max-queue,", texts["The queue, now 3"])
    assert re.match("1 request got.*--max-queue-per-adapter", texts["One adapter's queue, now 2"])
    assert not {"Nothing", "Requests refused"} & set(texts)
    refusals = [(n, r["usage"]["refusals"]) for n, r in rows(small, sort="refusals").items()]
    assert refusals[:2] == [("base", {"queue": 5}), ("red", {"adapter_queue": 1})]
    assert small.metric("loraplex_requests_refused_total", model="base", reason="queue") == 5
    assert small.metric("loraplex_requests_refused_total", reason="adapter_queue") == 1


def test_a_broken_folder_shows_its_reason_and_its_refusals(small, root):
    add_broken(root / "red", root / "broken")
    row = eventually(lambda: rows(small, show="unusable").get("broken"))
    assert "adapter_config.json" in row["error"]
    for names in {"model": "broken"}, {"model": "base:broken"}, {"lora": "broken"}:
        assert complete(small, **names).status_code == 400
    assert rows(small)["broken"]["usage"]["refusals"] == {"invalid": 3}

    shutil.copy(root / "red/adapter_config.json", root / "broken")
    eventually(lambda: rows(small)["broken"]["status"] == "unread")


def test_folders_that_cannot_be_names_are_listed_as_unusable(small, root):
    for name in "base", os.fsdecode(b"caf\xe9"):
        shutil.copytree(root / "red", root / name)
    eventually(lambda: {"base", r"caf\udce9"} <= set(rows(small, show="unusable")))
    assert rows(small, show="unusable")["base"]["share"] == 0
    sent = rb'{"model": "caf\udce9", "prompt": "a"}'
    assert small.http.post("/v1/completions", content=sent).status_code == 400
    assert small.http.get("/metrics").status_code == 200


def test_a_silent_engine_is_not_idle_and_a_dead_one_gives_its_cause(tiny_model, pool):
    with Server(tiny_model) as server:
        complete(server)
        assert [limit["title"] for limit in data(server)["limits"]] == ["Nothing"]
        with engine_paused(server):
            request = pool.submit(complete, server)
            eventually(lambda: "No pass has finished" in data(server)["activity"]["title"])
            assert data(server)["limits"] == []
            assert rows(server)["base"]["oldest_wait"] >= 3
            engine_process(server).kill()
        assert request.result().status_code == 503
        state = data(server)
    assert "The engine's process ended" in state["activity"]["text"]
    assert "1 request got a 503" in state["limits"][0]["text"]
    assert state["models"]["rows"][0]["usage"]["errors"] == 1
