"""A pause holds new requests, and nothing else."""

import asyncio
import shutil

import httpx
import psutil
import pytest

from app.serving.pause import Pause
from tests.app.support import complete
from tests.app.training.swaps import PROMPT, rollout, until
from tests.support.server import Server, eventually


@pytest.fixture
def pause(service):
    return service.lifecycle.pause


@pytest.fixture
def stopped_engine(service):
    """Its requests keep running, without a race, until the test calls `resume` on it."""
    engine = psutil.Process(service.engine._worker._process.pid)
    engine.suspend()
    yield engine
    engine.resume()


async def hold(http, pause, model="base"):
    """Pause, and return a request once it is being held."""
    before = pause.held
    assert (await http.post("/pause")).json() == {"status": "paused"}
    request = asyncio.create_task(rollout(http, model))
    await until(lambda: pause.held > before)
    return request


async def test_a_paused_server_is_healthy_and_says_that_it_is_paused(http, pause, service):
    request = await hold(http, pause)
    assert (await http.get("/health")).status_code == 200
    assert (await http.get("/is_paused")).json() == {"is_paused": True}
    assert (await http.post("/tokenize", json={"prompt": "the"})).status_code == 200
    activity = (await http.get("/dashboard/data")).json()["activity"]
    assert activity["title"] == "Paused by a trainer" and "1 of them held" in activity["text"]
    assert not request.done()
    for _ in range(2):
        assert (await http.post("/resume")).json() == {"status": "resumed"}
    assert (await request)["choices"]
    assert (await http.get("/is_paused")).json() == {"is_paused": False}


@pytest.mark.parametrize("change", ["replaced", "unloaded"])
async def test_a_held_request_gets_the_newest_version_of_its_name(
    http, pause, output_dir, versions, oracles, change
):
    old, new = (shutil.copytree(versions[i], output_dir / f".{change}" / str(i)) for i in (0, 1))
    await http.post("/load_lora_adapter", json={"lora_name": change, "lora_path": str(old)})
    request = await hold(http, pause, change)
    if change == "replaced":
        await http.post("/load_lora_adapter", json={"lora_name": change, "lora_path": str(new)})
    else:
        await http.post("/v1/unload_lora_adapter", json={"lora_name": change})
    await http.post("/resume")
    (choice,) = (await request)["choices"]
    expected = oracles[1 if change == "replaced" else 0].logprobs(PROMPT, choice["token_ids"])
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    await http.post("/v1/unload_lora_adapter", json={"lora_name": change})


async def test_held_requests_count_against_the_queue_until_their_clients_leave(
    http, pause, service
):
    leaving, *staying = [await hold(http, pause) for _ in range(service.settings.max_queue)]
    assert (await http.post("/v1/completions", json={"prompt": "the"})).status_code == 429
    leaving.cancel()
    await until(lambda: service.admission.in_flight == pause.held == len(staying))
    staying.append(await hold(http, pause))
    await http.post("/resume")
    assert all(answer["choices"] for answer in await asyncio.gather(*staying))


@pytest.mark.parametrize("query", ["mode=wait", "wait_for_inflight_requests=true"])
async def test_a_pause_can_wait_for_the_running_requests(
    http, pause, service, stopped_engine, query
):
    running = asyncio.create_task(rollout(http, "base"))
    await until(lambda: service.admission.in_flight)
    held = await hold(http, pause)
    pausing = asyncio.create_task(http.post(f"/pause?{query}"))
    await asyncio.sleep(0.1)
    assert not pausing.done()
    stopped_engine.resume()
    assert (await pausing).status_code == 200
    assert (await running)["choices"]
    assert not held.done()
    await http.post("/resume")
    await held


async def test_a_wait_that_is_overtaken_by_a_resume_says_so(http, pause, service, stopped_engine):
    running = asyncio.create_task(rollout(http, "base"))
    await until(lambda: service.admission.in_flight)
    pausing = asyncio.create_task(http.post("/pause?mode=wait"))
    await until(lambda: pause.active)
    await http.post("/resume")
    assert (await pausing).json()["error"]["code"] == "pause_ended"
    assert not pause.active
    stopped_engine.resume()
    await running


@pytest.mark.parametrize("mode", ["abort", "sleep"])
async def test_another_mode_is_refused_with_those_that_exist(http, pause, mode):
    answer = await http.post(f"/pause?mode={mode}")
    assert answer.status_code == 400 and "keep" in answer.json()["error"]["message"]
    assert not pause.active


async def test_a_drain_serves_the_held_requests_and_takes_no_new_pause(http, pause, service):
    request = await hold(http, pause)
    service.lifecycle.enter("draining")
    assert (await request)["choices"]
    assert (await http.post("/pause")).status_code == 503


async def test_a_pause_lapses_unless_it_is_renewed(caplog):
    pause = Pause()
    pause.begin(0.01)
    pause.begin(60)
    await asyncio.sleep(0.05)
    assert pause.active
    pause.begin(0.01)
    assert await pause.wait()
    assert not pause.active and "no POST /resume came" in caplog.text


@pytest.mark.external
def test_a_real_server_outlives_a_dead_trainer_and_drains_during_a_pause(tiny_model, pool):
    def held():
        return server.http.get("/dashboard/data").json()["queued"]

    with Server(tiny_model, "--allow-runtime-lora-updating", "--stall-timeout", 4) as server:
        server.http.post("/pause?mode=wait").raise_for_status()
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": "the"}, timeout=0.5)
        eventually(lambda: not held())
        assert complete(server).status_code == 200
        assert server.log.count("no POST /resume came") == 1

        server.http.post("/pause").raise_for_status()
        request = pool.submit(complete, server)
        eventually(held)
        server.process.terminate()
        assert request.result().status_code == 200
        assert server.process.wait(30) == 0
        assert server.log.count("no POST /resume came") == 1
