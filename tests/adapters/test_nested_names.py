"""Names with slashes, from folders alone. No file is read, so empty ones stand for adapters."""

import os
import shutil
from contextlib import closing

import pytest

from adapters.errors import AdapterError
from adapters.sources import tree
from adapters.sources.disk import Disk
from adapters.sources.folders import AdapterFolders, FolderState
from engines.readers import Readers

CONFIG = "adapter_config.json"


def make(root, *names):
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / CONFIG).touch()
    return root


def opened(*roots, upload_dir=None):
    return closing(AdapterFolders(roots, Disk(Readers().start, 30), 0.01, upload_dir))


async def check_names(folders, served, absent=()):
    """The listing and a request must agree."""
    assert await folders.list_names(None) == set(served)
    for name in served:
        assert (await folders.state(name)).ref, name
    for name in absent:
        assert await folders.state(name) == FolderState(), name


async def test_folders_are_named_by_their_paths_up_to_three_deep(tmp_path):
    served = ["flat", "run", "run/checkpoint-500", "acme/support", "acme/run/checkpoint-1"]
    hidden = ["a/b/c/d", "run/.tmp", ".staging/x", "acme/.old/x", "run/__MACOSX"]
    root = make(tmp_path / "root", *served, *hidden, "../secret")
    (root / "run/logs").mkdir()
    odd = ["run/logs", "acme/run", "run/", "/run", "acme//support", "run/../flat", "run/\0"]
    with opened(root) as folders:
        # `a` has no adapter within reach, so it is listed to be told what it lacks.
        await check_names(folders, [*served, "a"], [*hidden, *odd, "run/../../secret"])
        assert folders.groups == {"acme"}


async def test_the_listing_follows_changes_at_every_depth(tmp_path):
    with opened(make(tmp_path, "run", "acme/a")) as folders:
        await check_names(folders, ["run", "acme/a"])
        make(tmp_path, "run/checkpoint-1", "acme/b/c", "acme")
        await check_names(folders, ["run", "run/checkpoint-1", "acme", "acme/a", "acme/b/c"])
        shutil.rmtree(tmp_path / "acme")
        (tmp_path / "run" / CONFIG).unlink()
        await check_names(folders, ["run/checkpoint-1"], ["acme/b/c"])


async def test_only_a_link_in_the_root_itself_may_lead_out_and_loops_add_nothing(tmp_path):
    root = make(tmp_path / "root", "run", "run/checkpoint-1", "../secret", "../far/checkpoint-2")
    links = {
        "far": "../far", "run/best": "checkpoint-1", "far/best": "checkpoint-2",
        "run/out": "../../secret", "run/self": ".", "run/up": "..", "run/knot": "knot",
        "run/checkpoint-1/back": "..", "self": ".", "up": "..",
    }  # fmt: skip
    for name, target in links.items():
        (root / name).symlink_to(target)
    served = ["run", "run/checkpoint-1", "run/best", "far/checkpoint-2", "far/best", "self", "up"]
    absent = ["run/out", "run/self", "run/up/run", "run/knot", "self/run", "up/secret"]
    with opened(root) as folders:
        await check_names(folders, served, [*absent, "run/checkpoint-1/back"])


async def test_roots_share_a_parent_but_not_an_adapter(tmp_path):
    root = make(tmp_path / "root", "acme", "acme/a", "acme/twin")
    uploads = make(tmp_path / "uploads", "acme/b", "acme/twin", ".staging/c")
    with opened(root, upload_dir=uploads) as folders:
        assert await folders.list_names(None) == {"acme", "acme/a", "acme/b", "acme/twin"}
        assert (await folders.state("acme")).ref.path == str(root / "acme")
        assert "More than one" in (await folders.state("acme/twin")).conflict
        assert await folders.confine("acme/b") == uploads / "acme/b"
        with pytest.raises(AdapterError, match="not under"):
            await folders.confine(str(uploads / ".staging/c"))


@pytest.mark.parametrize("uploads", ["all/root", "all/root/new", "all", "link/new"])
async def test_uploads_and_a_read_only_folder_may_not_overlap(tmp_path, uploads):
    root = make(tmp_path / "all/root", "a")
    (tmp_path / "link").symlink_to(root)
    with opened(root, upload_dir=tmp_path / uploads) as folders:
        with pytest.raises(AdapterError, match="overlap"):
            await folders.check_roots()
        assert not (root / "new").exists()


async def test_the_folder_for_uploads_is_created(tmp_path):
    with opened(upload_dir=tmp_path / "new/uploads") as folders:
        await folders.check_roots()
    assert (tmp_path / "new/uploads").is_dir()


async def test_an_update_reads_few_folders_and_still_finds_everything(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "TURN", 5)
    monkeypatch.setattr(tree, "_TURN_SECONDS", 60)
    make(tmp_path, "run/checkpoint-1", *(f"flat-{index}" for index in range(100)))
    with opened(tmp_path) as folders:
        assert len(await folders.list_names(None)) == 101
        make(tmp_path, "run/checkpoint-2", *(f"flat-{index}/inner" for index in (3, 60)))
        read, scandir = [], os.scandir
        monkeypatch.setattr(os, "scandir", lambda path: read.append(path) or scandir(path))
        assert "run/checkpoint-2" in await folders.list_names(None)
        assert len(read) < 15
        # A request does not wait for the folder's turn, and the listing learns from it.
        assert (await folders.state("flat-3/inner")).ref
        assert "flat-3/inner" in await folders.list_names(None)
        for _ in range(20):
            names = await folders.list_names(None)
        assert "flat-60/inner" in names
