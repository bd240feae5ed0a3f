"""The dashboard's table and findings, in a server that runs in this process."""

import asyncio
import time
from functools import partial
from types import SimpleNamespace

import pytest

from app.cli.serve import make_engine
from app.server import Server
from app.serving.diagnosis import describe_activity, find_limits
from app.serving.entry import RegistryEntry
from app.serving.model_table import PAGE_ROWS, VIEWS_KEPT, ModelTable, View
from app.settings import Settings
from engines.protocol import StepStats
from tests.app.observability.support import add_many

ADAPTERS = 2000


@pytest.fixture(scope="module")
async def service(tiny_model, tiny_adapters, root):
    add_many(tiny_adapters / "red", root, ADAPTERS)
    settings = Settings(
        model=str(tiny_model), served_model_name="base", adapters=[root], device="cpu"
    )
    server = Server(settings, partial(make_engine, "native"))
    try:
        yield await server.start()
    finally:
        await server.close()


def admit(service, model, waited=0):
    ticket = service.admission.admit(model, arrived=time.perf_counter() - waited, adapter=True)
    ticket.admitted -= waited
    return ticket


async def listed(table):
    while not (await table.page(View(), 0)).listed:
        pass
    return table


async def names(table, number=0, **view):
    return [row.name for row in (await table.page(View(**view), number)).rows]


async def test_pages_hold_every_model_once(service):
    table = await listed(ModelTable(service))
    pages = (await table.page(View(), 0)).pages
    paged = [name for number in range(pages) for name in await names(table, number)]
    assert paged == ["base", *service.registry.names()]
    assert len(paged) == ADAPTERS + 1
    assert await names(table, 10**9) == await names(table, pages - 1)
    assert await names(table, search=" R-01999") == ["customer-01999"]


async def test_a_poll_visits_only_its_own_rows(service, monkeypatch):
    table, visits = await listed(ModelTable(service)), []
    stopped = SimpleNamespace(monotonic=lambda: 0, perf_counter=time.perf_counter)
    monkeypatch.setattr("app.serving.model_table.time", stopped)

    def visit(entry, name):
        visits.append(id(entry))
        return object.__getattribute__(entry, name)

    with monkeypatch.context() as counting:
        counting.setattr(RegistryEntry, "__getattribute__", visit)
        await names(table, 5)
    assert len(set(visits)) == PAGE_ROWS

    for index in range(50):
        await names(table, search=str(index))
    assert len(table._orders._results) == VIEWS_KEPT


async def test_a_hung_disk_does_not_hang_the_table(service, monkeypatch):
    disk = asyncio.Event()
    refresh_all = service.registry.refresh_all

    async def hung():
        await disk.wait()
        return await refresh_all()

    monkeypatch.setattr(service.registry, "refresh_all", hung)
    table = ModelTable(service)
    assert await names(table) == ["base"]
    disk.set()
    assert len(await names(await listed(table))) == PAGE_ROWS


async def test_the_model_that_takes_or_suffers_most_comes_first(service):
    service.metrics.usage.add_tokens("customer-00900", completion=100)
    service.metrics.count_refusal("customer-00800", "queue")
    service.metrics.time_wait("customer-00700", 5)
    starving = admit(service, "customer-00600", waited=30)
    table = await listed(ModelTable(service))
    orders = {
        sort: await names(table, sort=sort) for sort in ("tokens", "refusals", "wait", "name")
    }
    starving.finish("cancelled")
    assert orders["tokens"][0] == "customer-00900"
    assert orders["refusals"][0] == "customer-00800"
    assert orders["wait"][:2] == ["customer-00600", "customer-00700"]
    assert orders["name"][:2] == ["base", "customer-00000"]


async def test_a_slow_reader_makes_the_server_neither_idle_nor_stuck(service):
    unread = admit(service, "customer-00001")
    unread.on_tokens(1)
    service.admission.active_at -= 60
    with service.lifecycle.serving():
        assert "being read by a client" in (await describe_activity(service)).text
        newcomer = admit(service, "customer-00002")
        assert (await describe_activity(service)).title == "Serving"
    for ticket in unread, newcomer:
        ticket.finish("ok")


async def test_nothing_limits_only_while_nobody_waits_long_or_is_turned_away(service):
    def titles():
        return [finding.title for finding in find_limits(service, adapters_on_device=0)]

    service.metrics.on_event(StepStats(requests=2, sequences=2, tokens=2, seconds=0.01))
    assert titles() == ["Nothing"]
    waiting = admit(service, "customer-00001", waited=30)
    assert titles() == ["Not known"]
    waiting.finish("cancelled")
    service.metrics.count_response(503, "Too many bodies are in flight.")
    assert titles() == ["Requests refused"]
    service.metrics.refusals[503].last_at -= 61
    assert titles() == ["Nothing"]
