import asyncio
import re

import aiohttp
import pytest
from aiohttp import web

from app.cli.doctor.probe import Probe, Round
from app.cli.doctor.verdict import judge
from app.observability.remedies import REMEDIES
from tests.app.support import API_KEY, is_idle, loraplex
from tests.support.server import Server, eventually, free_port


def ratio(report):
    return float(re.search(r"Coalescing ratio ([\d.]+), speed-up [\d.]+x", report.stdout)[1])


def flags_named(report):
    """Other tests may have filled a shared server's queue, so its past 429s are left out."""
    return set(re.findall(r"--[a-z-]+", re.sub("Since start-up.*", "", report.stdout)))


def test_a_healthy_server_passes(server):
    eventually(lambda: is_idle(server))
    report = loraplex("doctor", f"{server.url}/v1")
    assert report.returncode == 0, report.stdout + report.stderr
    assert "Requests are coalesced" in report.stdout
    assert ratio(report) > 3
    assert flags_named(report) == set()


@pytest.mark.parametrize(
    "throttle",
    [["--max-num-seqs", 1], ["--kv-cache-memory", "128KiB", "--max-model-len", 256]],
    ids=["sequences", "kv_cache"],
)
def test_a_throttled_server_fails_and_the_flag_is_named(tiny_model, throttle):
    with Server(tiny_model, *throttle) as throttled:
        report = loraplex("doctor", throttled.url)
    assert report.returncode == 1, report.stdout + report.stderr
    assert flags_named(report) == {throttle[0]}


def test_room_for_one_adapter_fails_and_names_max_loras(guarded):
    report = loraplex("doctor", guarded.url, "--api-key", API_KEY)
    assert report.returncode == 1, report.stdout + report.stderr
    assert flags_named(report) == {"--max-loras"}


def test_the_queues_429s_are_named_whether_the_probe_meets_them_or_others_did(tiny_model):
    with Server(tiny_model, "--max-queue", 2) as server:
        refused = loraplex("doctor", server.url, "--clients", 8)
        served = loraplex("doctor", server.url, "--clients", 2)
    assert refused.returncode == 2
    assert str(REMEDIES["queue"]) in refused.stderr
    assert re.search(r"answered 429 to \d+ ", served.stdout), served.stdout + served.stderr
    assert str(REMEDIES["queue"]) in served.stdout


async def test_a_proxy_that_serialises_requests_is_blamed(server):
    turn, port = asyncio.Lock(), free_port()

    async def forward(request):
        content = await request.read()
        async with turn, session.request(request.method, request.path, data=content) as answer:
            # A released server lacks this series, and the doctor must do without it.
            text = re.sub(r".*loraplex_requests_refused.*\n", "", await answer.text())
            return web.Response(text=text, status=answer.status)

    proxy = web.ServerRunner(web.Server(forward))
    await proxy.setup()
    await web.TCPSite(proxy, "127.0.0.1", port).start()
    async with aiohttp.ClientSession(server.url) as session:
        report = await asyncio.to_thread(loraplex, "doctor", f"127.0.0.1:{port}")
    await proxy.cleanup()
    assert (report.returncode, ratio(report)) == (1, 1)
    assert "proxy" in report.stdout


def test_it_cannot_tell_without_the_key_or_at_a_wrong_address(guarded, server):
    stopped = f"http://127.0.0.1:{free_port()}"
    for url, reason in [
        (guarded.url, "--api-key"),
        (f"{server.url}/elsewhere", "404"),
        (stopped, "not answering"),
    ]:
        report = loraplex("doctor", url)
        assert report.returncode == 2
        (line,) = report.stderr.splitlines()
        assert reason in line


def test_a_limit_is_inferred_where_the_engine_does_not_say_why_requests_wait():
    engine = {"max_num_seqs": "1", "max_num_batched_tokens": "8192", "kv_cache_tokens": ""}
    serial = Round(seconds=1, steps=64, ratio=1, blocked={})
    verdict = judge(Probe(engine, "base", ["base"] * 4, 128, 16, serial, serial))
    assert not verdict.coalesces
    (finding,) = verdict.findings
    assert "--max-num-seqs" in finding
