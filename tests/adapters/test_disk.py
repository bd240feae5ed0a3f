"""Looks at a disk that hangs: how many threads they take, and who waits for them."""

import asyncio
import threading

import pytest

from adapters.errors import AdapterUnavailableError
from adapters.sources import disk as disk_module
from adapters.sources.disk import Disk
from engines.readers import Readers


@pytest.fixture
def recovered():
    event = threading.Event()
    yield event
    event.set()


async def test_a_place_that_hangs_takes_few_threads_and_is_tried_again_later(recovered):
    disk, calls = Disk(Readers().start, timeout=0.3), []

    def hang():
        calls.append(threading.current_thread())
        recovered.wait(30)

    looks = asyncio.gather(*(disk.look("a", hang) for _ in range(200)), return_exceptions=True)
    assert await disk.look("b", lambda: 7) == 7
    assert {type(error) for error in await looks} == {AdapterUnavailableError}
    assert len(calls) <= 2 and calls[0].daemon
    await asyncio.sleep(0.7)
    assert await disk.look("a", lambda: "repaired") == "repaired"
    disk.close()


async def test_surveys_pass_over_the_places_that_hang_until_they_answer(recovered, monkeypatch):
    monkeypatch.setattr(disk_module, "SLOW_SECONDS", 0.2)
    disk, calls = Disk(Readers().start, timeout=30), []

    def work(place):
        if place in (2, 3, 5):
            calls.append(place)
            recovered.wait(30)
        return place

    for _ in range(4):
        found = await disk.survey(range(8), work)
    assert list(found) == [0, 1, 4, 6, 7] and calls == [2, 3, 5]
    recovered.set()
    async with asyncio.timeout(30):
        while len(await disk.survey(range(8), work)) < 8:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
