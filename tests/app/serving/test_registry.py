"""Names, folders and start-up, with the real engine and no HTTP."""

import asyncio
import errno
import os
import shutil
import threading
from contextlib import asynccontextmanager

import pytest

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.sources import folders
from app.errors import ApiError
from app.serving import registry as registry_module
from app.serving.registry import Registry
from app.serving.watcher import SURVEY
from app.settings import Settings
from engines.native.client import NativeEngine
from engines.protocol import EngineConfig
from tests.adapters.folders import CONFIG, WEIGHTS
from tests.adapters.hub import fake_hub
from tests.adapters.serving import put


@pytest.fixture(scope="module")
async def engine(tiny_model):
    engine = NativeEngine(EngineConfig(model=str(tiny_model), device="cpu"), lambda event: None)
    await engine.start()
    yield engine
    await engine.close()


@pytest.fixture
def started(engine, tokenizer):
    @asynccontextmanager
    async def start(**flags):
        registry = Registry(Settings(model="base", **flags), engine, tokenizer, settle=0.02)
        try:
            await registry.start()
            yield registry
        finally:
            await registry.close()

    return start


@pytest.fixture
def shelf(tmp_path, versions):
    """An --adapters folder, with another adapter beside it that must stay out of reach."""
    put(versions[0], tmp_path / "shelf/a")
    put(versions[1], tmp_path / "shelf/b")
    put(versions[2], tmp_path / "secret")
    return tmp_path / "shelf"


async def refused(registry, model, lora=None):
    with pytest.raises(ApiError) as caught:
        await registry.resolve(model, lora)
    return caught.value


async def test_an_adapter_is_chosen_in_three_ways(started, shelf):
    async with started(adapters=[shelf]) as registry:
        ref = await registry.resolve("a", None)
        assert ref.path == str(shelf / "a")
        for model, lora in [("base:a", None), ("base", "a"), (None, "a"), ("a", "a")]:
            assert await registry.resolve(model, lora) == ref
        assert await registry.resolve("base", None) is None
        assert (await refused(registry, "a", "b")).status == 400
        for model, lora in [("c", None), ("base:c", None), ("base", "c"), ("base", ""), ("c", "a")]:
            assert (await refused(registry, model, lora)).status == 404


async def test_the_base_model_answers_to_each_of_its_names(started, shelf):
    async with started(adapters=[shelf], served_model_name=["llama", "llama:8b", "b"]) as registry:
        assert registry.base_name == "llama"
        ref = await registry.resolve("a", None)
        for name in "llama", "llama:8b", "b":
            assert await registry.resolve(name, None) is None
            assert await registry.resolve(name, "a") == ref
            assert await registry.resolve(f"{name}:a", None) == ref
        # The folder `b` has one of the base model's names.
        assert registry.names() == ["a"]
        assert (await refused(registry, "base")).status == 404


async def test_runtime_updating_stays_within_the_folders_if_there_are_any(started, shelf):
    outside = shelf.parent / "secret"
    async with started(adapters=[shelf], allow_runtime_lora_updating=True) as registry:
        with pytest.raises(AdapterError, match="not under an --adapters folder"):
            await registry.load("c", str(outside), inplace=False, pinned=None)
    async with started(allow_runtime_lora_updating=True) as registry:
        await registry.load("c", str(outside), inplace=False, pinned=None)
        assert (await registry.resolve("c", None)).path == str(outside)
        for path in str(shelf / "gone"), str(shelf), "~\0", "/" + "x" * 300:
            with pytest.raises(AdapterError):
                await registry.load("d", path, inplace=False, pinned=None)
        await registry.unload("c")
        assert registry.names() == []


async def test_names_never_reach_outside_the_folders(started, shelf, versions):
    put(versions[2], shelf / ".hidden")
    outside = ["../secret", str(shelf.parent / "secret"), "a/../../secret", "a/..", "a/", "./a"]
    odd = ["..", ".", "", ".hidden", "a\0", "\ud800", "x" * 10_000, "é" * 200, "owner/repo"]
    async with started(adapters=[shelf]) as registry:
        for name in outside + odd:
            assert (await refused(registry, name)).status == 404
        assert registry.names() == ["a", "b"]


async def test_the_load_route_takes_only_paths_under_the_folders(started, shelf):
    (shelf / "a/link").symlink_to(shelf.parent / "secret")
    shutil.copytree(shelf / "b", shelf.parent / "shelf-2/b")
    paths = ["../secret", f"{shelf}/../secret", f"{shelf}-2/b", "a/link", str(shelf), "b\0", "/"]
    async with started(adapters=[shelf]) as registry:
        for path in paths:
            with pytest.raises(AdapterError, match="not under an --adapters folder"):
                await registry.load("new", path, inplace=False, pinned=None)
        with pytest.raises(AdapterError, match="downloads nothing"):
            await registry.load("new", "owner/repo", inplace=False, pinned=None)


async def test_an_operators_link_is_followed_and_so_is_its_swap(started, shelf):
    (shelf / "current").symlink_to(shelf / "a")
    (shelf / "loop").symlink_to(shelf / "loop")
    async with started(adapters=[shelf]) as registry:
        before = await registry.resolve("current", None)
        (shelf / "current").unlink()
        (shelf / "current").symlink_to(shelf.parent / "secret")
        assert await registry.resolve("current", None) != before
        assert registry.names() == ["a", "b", "current"]


async def test_two_folders_with_one_name_are_reported_until_one_goes(started, shelf, versions):
    twin = put(versions[2], shelf.parent / "more/a")
    async with started(adapters=[shelf, twin.parent, shelf / "../shelf"]) as registry:
        assert str(twin) in (await registry.refresh_all())["a"].error
        error = await refused(registry, "a")
        assert error.status == 400 and str(twin) in str(error) and str(shelf / "a") in str(error)
        assert await registry.resolve("b", None)
        shutil.rmtree(twin)
        assert await registry.resolve("a", None)


async def test_unloading_a_loaded_name_does_not_uncover_the_folder_of_that_name(started, shelf):
    async with started(adapters=[shelf]) as registry:
        await registry.load("a", "b", inplace=True, pinned=None)
        assert (await registry.resolve("a", None)).path == str(shelf / "b")
        await registry.unload("a")
        assert (await refused(registry, "a")).status == 404
        assert await registry.resolve("b", None)


async def test_a_bad_folder_shows_its_reason_before_anyone_asks_for_it(started, shelf):
    (shelf / "a" / CONFIG).write_text('{"peft_type": "IA3"}')
    async with started(adapters=[shelf]) as registry:
        entries = await registry.refresh_all()
        assert "IA3" in entries["a"].error
        assert entries["b"].error is None


async def test_flags_name_and_pin_adapters_before_the_server_is_ready(started, engine, shelf):
    flags = {"adapters": [shelf], "adapter": [f"s={shelf.parent}/secret", f"b={shelf}/b"]}
    async with started(**flags, pin=["a", "s"]) as registry:
        assert registry.names() == ["a", "b", "s"]
        for name, pinned in {"a": True, "b": False, "s": True}.items():
            assert engine.residents[(await registry.resolve(name, None)).version].pinned == pinned


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"adapters": ["absent"]}, "--adapters .*absent: No such file"),
        ({"adapters": ["shelf/a"]}, "itself an adapter"),
        ({"adapter": ["x=./absent"]}, "--adapter x=./absent: .* neither a folder nor a Hub id"),
        ({"adapter": [f"x=secret/{WEIGHTS}"]}, "is a file"),
        ({"adapter": ["x=shelf"]}, "one level down"),
        ({"adapter": ["x,y=secret"]}, "comma"),
        ({"adapter": ["x=secret", "x=shelf/a"]}, "Another folder has this name"),
        ({"adapters": ["shelf"], "adapter": ["a=secret"]}, "Another folder has this name"),
        ({"adapters": ["shelf"], "pin": ["c"]}, "--pin c: No --adapter or folder"),
        ({"adapters": ["shelf"], "pin": ["b"]}, "--pin b: .* cut short"),
    ],
)
async def test_a_bad_flag_stops_the_start(started, shelf, monkeypatch, flags, words):
    monkeypatch.chdir(shelf.parent)
    (shelf / "b" / WEIGHTS).write_bytes(b"short")
    with pytest.raises(AdapterError, match=words):
        async with started(**flags):
            pass


async def test_the_load_route_downloads_only_if_it_is_open(
    started, versions, tmp_path, monkeypatch
):
    repo = put(versions[0], tmp_path / "repo")
    with fake_hub("owner/repo", repo, tmp_path / "cache", monkeypatch) as fetched:
        async with started(admin_key="admin") as registry:
            with pytest.raises(AdapterError, match="--adapters"):
                await registry.load("x", "owner/repo", inplace=False, pinned=None)
        assert fetched == []
        async with started(allow_runtime_lora_updating=True) as registry:
            await registry.load("x", "owner/repo", inplace=False, pinned=None)
            assert registry.names() == ["x"] and WEIGHTS in fetched


async def test_a_hub_id_is_downloaded_at_start(started, versions, tmp_path, monkeypatch):
    repo = put(versions[0], tmp_path / "repo")
    put(versions[1], repo / "nested")
    for name in ("adapter_model.bin", "optimizer.pt"):
        (repo / name).write_bytes(b"never needed")
    with fake_hub("owner/repo", repo, tmp_path / "cache", monkeypatch):
        async with started(adapter=["x=owner/repo", "y=owner/repo/nested@main"]) as registry:
            entries = await registry.refresh_all()
            assert entries["x"].info.digest != entries["y"].info.digest
        fetched = {file.name for file in tmp_path.glob("cache/*/snapshots/*/*")}
        assert fetched == {CONFIG, WEIGHTS, "nested"}
        for source, words in [("owner/other", "HF_TOKEN"), ("owner/repo/absent", "subfolder")]:
            with pytest.raises(AdapterError, match=words):
                async with started(adapter=[f"x={source}"]):
                    pass


async def test_ten_thousand_folders_cost_a_listing_and_a_bounded_survey(
    started, tmp_path, monkeypatch
):
    for index in range(10_000):
        (tmp_path / f"{index:05}").mkdir()
    looked, stamp = [], folders.stamp
    monkeypatch.setattr(folders, "stamp", lambda *a: looked.append(a[0]) or stamp(*a))
    async with started(adapters=[tmp_path]) as registry:
        assert (len(registry.names()), looked) == (10_000, [])
        (tmp_path / "new").mkdir()
        while "new" not in registry.names():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        assert not looked
        await registry.refresh_all()
        assert len(set(looked)) == SURVEY


async def test_an_adapter_in_memory_outlives_a_hung_disk(started, shelf, monkeypatch):
    recovered, stamp = threading.Event(), folders.stamp
    async with started(adapters=[shelf], pin=["a"]) as registry:
        ref = await registry.resolve("a", None)
        monkeypatch.setattr(registry_module, "PATIENCE_SECONDS", 0.05)
        monkeypatch.setattr(folders, "stamp", lambda *a: recovered.wait(30) and stamp(*a))
        cold = asyncio.create_task(registry.resolve("b", None))
        assert await registry.resolve("a", None) == ref
        assert not cold.done()
        recovered.set()
        assert (await cold).name == "b"


def intercept(monkeypatch, under, fault):
    """Call `fault` before each stat or listing of a path that starts with `under`."""

    def guarded(call):
        def run(path, *arguments, **options):
            if str(path).startswith(str(under)):
                fault()
            return call(path, *arguments, **options)

        return run

    for name in ("stat", "scandir", "listdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOMEM, errno.ENFILE])
@pytest.mark.parametrize("part", ["", "/a", "/a/", "/b", "/b/", "/b/tokenizer"])
async def test_a_passing_fault_removes_no_name_and_changes_no_version(
    started, shelf, monkeypatch, code, part
):
    def fail():
        raise OSError(code, os.strerror(code))

    async with started(adapters=[shelf], pin=["a"]) as registry:
        ref = await registry.resolve("a", None)
        with monkeypatch.context() as patch:
            intercept(patch, f"{shelf}{part}", fail)
            entries = await registry.refresh_all()
            assert registry.names() == ["a", "b"] and not any(e.error for e in entries.values())
            assert await registry.resolve("a", None) == ref
            if not part.startswith("/a"):
                with pytest.raises(AdapterUnavailableError, match=os.strerror(code)):
                    await registry.resolve("b", None)
        assert await registry.resolve("b", None)


@pytest.mark.parametrize("what", ["link", "root"])
async def test_a_mount_that_hangs_leaves_the_other_folders_served_and_watched(
    started, shelf, versions, monkeypatch, what
):
    far, recovered = put(versions[2], shelf.parent / "mount/far"), threading.Event()
    roots, hung = [shelf, far.parent], far.parent
    if what == "link":
        roots, hung = [shelf], shelf / "far"
        hung.symlink_to(far)
    async with started(adapters=roots, adapter_read_timeout=2) as registry:
        assert await registry.resolve("far", None)
        intercept(monkeypatch, hung, lambda: recovered.wait(60))
        try:
            put(versions[2], shelf / "new")
            with pytest.raises(AdapterUnavailableError, match="--adapter-read-timeout"):
                await registry.resolve("far", None)
            await registry.refresh_all()
            assert registry.names() == ["a", "b", "far", "new"]
            assert await registry.resolve("new", None) and await registry.resolve("b", None)
            put(versions[2], shelf / "newer")
            async with asyncio.timeout(20):
                while "newer" not in registry.names():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        finally:
            recovered.set()
