"""Versions and local copies, on obstore's store in memory. test_s3.py has a real one."""

import asyncio
import errno
import sys
import tempfile
import traceback
from contextlib import aclosing
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from obstore.store import MemoryStore

from adapters.errors import (
    AdapterChangedError,
    AdapterError,
    AdapterUnavailableError,
    LoraplexError,
)
from adapters.sources.files import ref_of
from adapters.sources.stores import catalog, client, copies, download
from adapters.sources.stores.scratch import Scratch
from app.serving.adapter_flags import make_sources, open_disk
from app.settings import Settings
from tests.adapters.stores.s3 import lead_clients_to

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Users(copies.Unused):
    def __init__(self):
        self.busy, self.in_memory = set(), set()

    def paths_in_use(self):
        return self.busy

    def paths_in_memory(self):
        return self.in_memory


@pytest.fixture
def store(monkeypatch, tmp_path):
    store = MemoryStore()
    monkeypatch.setattr(client, "_open", lambda url: store)
    monkeypatch.setattr(catalog, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(copies, "GRACE_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return store


@pytest.fixture
def users():
    return Users()


@pytest.fixture
async def sources(store, users):
    """There is room for the copies of two adapters."""
    settings = Settings(
        model="base", adapters=["s3://bucket"], adapter_disk_cache=250, adapter_read_timeout=2
    )
    async with aclosing(make_sources(settings, open_disk(settings), users)) as opened:
        await opened.open()
        yield opened


def put(store, *names, fill=b"0"):
    for name in names:
        store.put(f"{name}/{CONFIG}", fill * 10)
        store.put(f"{name}/{WEIGHTS}", fill * 90)


async def settled(sources, name):
    await sources.state(name, ask_stores=True)
    return await sources.settled_state(name)


async def fetch(sources, name):
    seen = await settled(sources, name)
    async with sources.holding(seen.stored):
        return Path(seen.ref.path)


def test_folders_stay_paths_and_urls_stay_text(monkeypatch):
    given = [Path("a"), "b", "s3://bucket/some/prefix/", "gs://bucket", "az://container/x"]
    urls = ["s3://bucket/some/prefix", "gs://bucket", "az://container/x"]
    assert Settings(model="base", adapters=given).adapters == [Path("a"), Path("b"), *urls]
    monkeypatch.setenv("LORAPLEX_ADAPTERS", "/a,s3://bucket/b")
    assert Settings(model="base").adapters == [Path("/a"), "s3://bucket/b"]


@pytest.mark.parametrize(
    "url",
    ["s3://key:SECRET@b/p", "s3://key:SE/SECRET@b", "az://c?sig=SECRET", "https://SECRET@host",
     "s3://", "s3://b//SECRET", "s3://b/../SECRET"],
)  # fmt: skip
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(LoraplexError, match=r"^--adapters: ") as caught:
        Settings.from_flags(model="base", adapters=[url])
    assert "SECRET" not in str(caught.value)


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(AdapterError, match=r"pip install '\.\[stores\]'"):
        client.StoreClient("s3://bucket")


async def test_an_error_has_nothing_of_an_answer_that_quotes_the_credentials(monkeypatch):
    async def refuse(request):
        """Amazon S3 quotes the request's headers when it refuses a signature."""
        assert "SECRET" in str(request.headers)
        text = f"<Error><Code>SignatureDoesNotMatch</Code><Headers>{request.headers}</Headers>"
        return web.Response(status=403, text=f"{text}</Error>")

    async with RawTestServer(refuse, host="127.0.0.1") as server:
        lead_clients_to(monkeypatch, f"http://127.0.0.1:{server.port}")
        bucket = client.StoreClient("s3://bucket")
        for call in anext(bucket.list_all()), bucket.list_folder("a"), anext(bucket.read("a/b")):
            with pytest.raises(
                AdapterUnavailableError, match="403 SignatureDoesNotMatch"
            ) as caught:
                await call
            assert "SECRET" not in "".join(traceback.format_exception(caught.value))


async def test_names_follow_the_rules_for_folders(store, sources):
    names = {"flat", "run", "run/checkpoint-1", "a/b/c"}
    put(store, *names, "a/b/c/d", ".hidden", "run/.tmp")
    store.put("run/logs/tokenizer.json", b"no adapter")
    assert await sources.list_names(None) == names


async def test_a_copy_has_the_needed_files_and_the_version_that_was_listed(store, sources):
    put(store, "a")
    template = "additional_chat_templates/tool_use.jinja"
    for file in "adapter_model.bin", "optimizer.pt", template:
        store.put(f"a/{file}", b"x")
    await sources.list_names(None)
    listed = (await sources.state("a")).ref
    assert ref_of("a", listed.path) != listed
    folder = await fetch(sources, "a")
    assert ref_of("a", folder) == listed
    files = {str(file.relative_to(folder)) for file in folder.rglob("*.*")}
    assert files == {CONFIG, WEIGHTS, template}


async def test_a_new_config_waits_for_its_weights_but_not_for_ever(store, sources, monkeypatch):
    put(store, "a")
    first = await settled(sources, "a")
    store.put(f"a/{CONFIG}", b"new")
    assert (await settled(sources, "a")).copying
    store.put("a/tokenizer.json", b"new")
    assert (await settled(sources, "a")).copying
    store.put(f"a/{WEIGHTS}", b"new")
    second = await settled(sources, "a")
    assert not second.copying and second.ref != first.ref
    monkeypatch.setattr(catalog, "WEIGHTS_SECONDS", 0.1)
    store.put(f"a/{CONFIG}", b"edited")
    await sources.state("a", ask_stores=True)
    await asyncio.sleep(0.1)
    assert not (await settled(sources, "a")).copying


@pytest.mark.parametrize("weights", [b"1" * 90, b"1" * 9000, None], ids=["same", "larger", "gone"])
async def test_objects_that_change_under_a_download_leave_no_copy(
    store, sources, tmp_path, weights
):
    put(store, "a")
    seen = await settled(sources, "a")
    if weights:
        store.put(f"a/{WEIGHTS}", weights)
    else:
        store.delete(f"a/{WEIGHTS}")
    with pytest.raises(AdapterChangedError):
        async with sources.holding(seen.stored):
            pass
    assert not list(tmp_path.glob("*/*"))


async def test_a_full_disk_is_a_passing_fault(store, sources, monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(store, "a")
    with monkeypatch.context() as patch:
        patch.setattr(download, "_append", full)
        with pytest.raises(AdapterUnavailableError, match=r"No space.*TMPDIR"):
            await fetch(sources, "a")
    assert not list(tmp_path.glob("*/*"))
    assert (await fetch(sources, "a")).exists()


async def test_idle_copies_make_room_and_those_in_use_do_not(store, sources, users):
    put(store, *"abcd")
    a, b = await fetch(sources, "a"), await fetch(sources, "b")
    users.in_memory.add(str(a))
    c = await fetch(sources, "c")
    assert [folder.exists() for folder in (a, b, c)] == [True, False, True]
    users.busy |= {str(a), str(c)}
    with pytest.raises(AdapterUnavailableError, match="--adapter-disk-cache"):
        await fetch(sources, "d")
    waiting = asyncio.create_task(fetch(sources, "d"))
    await asyncio.sleep(0.1)
    users.busy.remove(str(a))
    assert (await waiting).exists() and c.exists() and not a.exists()


def test_a_killed_servers_copies_are_deleted_and_a_running_ones_are_not(store, tmp_path):
    running, abandoned = Scratch(), tmp_path / "loraplex-copies-killed"
    running.create()
    for folder in running.path, abandoned:
        (folder / "copy").mkdir(parents=True)
    new = Scratch()
    new.create()
    assert set(tmp_path.iterdir()) == {running.path, new.path}
    for scratch in running, new:
        scratch.remove()
    assert not list(tmp_path.iterdir())
