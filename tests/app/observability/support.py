"""Ways to read the dashboard, and to put a server in the states that it must show."""

import shutil
from concurrent.futures import as_completed
from itertools import islice

from tests.app.support import complete, engine_paused


def data(server, **query):
    return server.http.get("/dashboard/data", params=query).raise_for_status().json()


def rows(server, **query):
    return {row["name"]: row for row in data(server, **query)["models"]["rows"]}


def row_of(page, name):
    return page.locator("#rows tr").filter(has=page.get_by_text(name, exact=True))


def burst(server, pool, model, count, refused):
    """Sends `count` requests at once, of which the queue must refuse exactly `refused`."""
    with engine_paused(server):
        sent = [pool.submit(complete, server, model, 50) for _ in range(count)]
        first = [done.result().status_code for done in islice(as_completed(sent, 60), refused)]
    assert first == [429] * refused
    assert [request.result().status_code for request in sent].count(200) == count - refused


def add_broken(adapter, folder):
    shutil.copytree(adapter, folder)
    (folder / "adapter_config.json").write_text("{")


def add_many(adapter, root, count):
    for index in range(count):
        (root / f"customer-{index:05}").symlink_to(adapter)
