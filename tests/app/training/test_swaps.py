"""However often a policy is swapped, no request fails and the server holds no more than before."""

import asyncio
import gc
import re
import time
from collections import Counter

import httpx
import pytest

from app.observability.metrics import GONE_MODELS_KEPT
from tests.app.serving.sharing.resources import Resources
from tests.app.training.swaps import STALENESS, Trainer, until
from tests.support.server import Server

SERVED = STALENESS + 2
"""These are the recent policies, and the one name that is replaced."""


async def holdings(http):
    """Count what the server shows of its adapters, once the watcher has seen the last deletion."""
    await http.get("/v1/adapters")
    listed = (await http.get("/v1/adapters")).json()["data"]
    tiers = (await http.get("/dashboard/data")).json()["tiers"]
    return {
        "served": sum(card["status"] == "ready" for card in listed),
        "unloaded": sum(card["status"] != "ready" for card in listed),
        "residents": sum(tier["count"] for tier in tiers.values()),
    }


async def policies_with_series(http):
    """A scrape shows a name's last figures before it drops them, so this scrapes twice."""
    await http.get("/metrics")
    return len(set(re.findall(r'model="(policy-v\d+)"', (await http.get("/metrics")).text)))


def live_objects():
    gc.collect()
    counts = Counter(type(item).__name__ for item in gc.get_objects())
    return {name: counts[name] for name in ("RegistryEntry", "Ticket", "Run")}


@pytest.mark.parametrize("swaps", [24, pytest.param(1000, marks=pytest.mark.external)])
async def test_swaps_leave_nothing_in_the_front_end(
    http, service, output_dir, versions, oracles, swaps
):
    trainer = Trainer(http, output_dir / f".vllm_lora-{swaps}", versions, oracles)
    await trainer.train(SERVED + 1)
    await until(lambda: len(service.engine.residents) == SERVED)
    before = await holdings(http), live_objects()
    await trainer.train(swaps)
    await until(lambda: len(service.engine.residents) == SERVED)
    assert (await holdings(http), live_objects()) == before
    assert SERVED <= await policies_with_series(http) <= SERVED + GONE_MODELS_KEPT
    assert trainer.rollouts >= swaps and not service.registry.in_flight
    for name in service.registry.names():
        await http.post("/v1/unload_lora_adapter", json={"lora_name": name})
    await until(lambda: not service.engine.residents)


@pytest.mark.external
@pytest.mark.parametrize("watched", [False, True])
async def test_a_thousand_swaps_leak_nothing_in_any_process(
    tiny_model, tmp_path, versions, oracles, watched
):
    flags = ["--allow-runtime-lora-updating", "--kv-cache-memory", "1MiB"]
    if watched:
        flags += ["--adapters", tmp_path]
    with Server(tiny_model, *flags) as server:
        async with httpx.AsyncClient(base_url=server.url, timeout=120) as http:
            trainer = Trainer(http, tmp_path, versions, oracles)
            figures = []
            for swaps in 200, 1000:
                began = time.monotonic()
                await trainer.train(swaps)
                seconds = time.monotonic() - began
                # Idle threads end, and freed memory goes back to the system, within this time.
                await asyncio.sleep(12)
                figures.append((await holdings(http), Resources.of(server)))
                print(
                    f"{swaps} swaps in {seconds:.0f} s, {trainer.rollouts} rollouts: {figures[-1]}"
                )
            assert await policies_with_series(http) <= SERVED + GONE_MODELS_KEPT
        (held_before, before), (held, after) = figures
        assert held == held_before and held["served"] == held["residents"] == SERVED
        # One leaked adapter a swap would be about 70 MiB.
        assert after.excesses(before, Resources(8, threads=2, processes=0, descriptors=2)) == []
        assert server.metric("loraplex_requests_total", model="other") == 0
        assert "Traceback" not in server.log
