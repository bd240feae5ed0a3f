"""The folder of --upload-dir, without a server."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.sources import staging as staging_module
from adapters.sources.files import PEFT_CONFIG, SAFETENSORS, TOOL_TEMPLATE
from adapters.sources.upload_files import is_upload_file
from adapters.sources.uploads import NameTakenError, UploadFolder, path_problem
from tests.support.server import ROOT


@pytest.fixture
def folder(tmp_path):
    uploads = UploadFolder(tmp_path / "uploads")
    uploads.root.mkdir()
    return uploads


@pytest.fixture(params=["exchange", "two renames"])
def either_way(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(staging_module, "exchange", lambda *_: False)


def staged(folder, data, files=(PEFT_CONFIG, SAFETENSORS)):
    staging = folder.stage(0)
    for file in files:
        staging.begin_file(file)
        staging.write(data)
    staging.finish()
    return staging


def store(folder, name, data=b"old", **options):
    staging = staged(folder, data, **options)
    folder.check_place(name)
    staging.move_in(name)
    staging.discard()


def contents(folder):
    """Every file and every empty folder, hidden ones too."""
    paths = [path for path in folder.root.rglob("*") if path.name != ".lock"]
    leaves = [path for path in paths if path.is_file() or not any(path.iterdir())]
    return {str(p.relative_to(folder.root)): p.is_file() and p.read_bytes() for p in leaves}


def adapter(name, data):
    return {f"{name}/{PEFT_CONFIG}": data, f"{name}/{SAFETENSORS}": data}


@pytest.mark.parametrize("name", ["a", "a/b", "a/b/c", "é ü/日本"])
def test_a_new_version_replaces_the_whole_folder(folder, either_way, name):
    store(folder, name, files=[PEFT_CONFIG, SAFETENSORS, TOOL_TEMPLATE])
    store(folder, name, b"new")
    assert contents(folder) == adapter(name, b"new")
    assert folder.delete(name)
    assert contents(folder) == {}


def test_a_deletion_leaves_the_neighbours_and_takes_no_group(folder):
    store(folder, "a/b/c")
    store(folder, "a/d")
    assert not any(map(folder.delete, ["a", "a/b", "a/e", "a/d/e"]))
    assert folder.delete("a/b/c")
    assert contents(folder) == adapter("a/d", b"old")


@pytest.mark.parametrize(
    ("first", "second"), [("a", "a/b"), ("a/b", "a"), ("a", "a/b/c"), ("a/b/c", "a")]
)
def test_no_upload_lies_inside_another(folder, first, second):
    store(folder, first)
    with pytest.raises(NameTakenError, match="below"):
        folder.check_place(second)
    folder.delete(first)
    store(folder, second)
    assert contents(folder) == adapter(second, b"old")


@pytest.mark.parametrize("name", ["link", "link/inner", "link/new", "notes", "file", "file/x"])
def test_what_no_upload_made_is_neither_replaced_nor_deleted(folder, tmp_path, name):
    (tmp_path / "outside/inner").mkdir(parents=True)
    (tmp_path / "outside/inner" / PEFT_CONFIG).touch()
    (folder.root / "link").symlink_to(tmp_path / "outside")
    (folder.root / "notes/old").mkdir(parents=True)
    (folder.root / "file").touch()
    with pytest.raises(NameTakenError, match="no upload made"):
        folder.check_place(name)
    assert not folder.delete(name)


PIECES = ["a", "/", ".", "..", "\\", "\0", "é" * 128, PEFT_CONFIG, "additional_chat_templates/"]


@given(st.lists(st.sampled_from([*PIECES, ".jinja"]), max_size=6).map("".join))
def test_an_accepted_name_or_file_name_stays_in_its_folder(text):
    if is_upload_file(text) or (text.isprintable() and not path_problem(text)):
        path = Path("/root-folder", text)
        assert str(path) == f"/root-folder/{text}"
        assert all(part[0] != "." and len(part.encode()) < 256 for part in path.parts)
        assert len(path.parts) <= 5


KILLED = """
import os, sys
from pathlib import Path
from adapters.sources import staging

root, renames_left = Path(sys.argv[1]), int(sys.argv[2])
upload = staging.Staging.create(root)
for file in sys.argv[3:]:
    upload.begin_file(file)
    upload.write(b"new")
upload.finish()
staging.exchange = lambda *_: False
rename = os.rename

def rename_or_die(*paths):
    global renames_left
    if renames_left:
        rename(*paths)
        renames_left -= 1
    if not renames_left:
        os._exit(9)

os.rename = rename_or_die
upload.move_in("a/b")
"""


@pytest.mark.parametrize(("renames", "expected"), [(0, b"old"), (1, b"old"), (2, b"new")])
def test_the_next_start_puts_right_what_a_killed_server_left(folder, renames, expected):
    store(folder, "a/b")
    words = [folder.root, str(renames), PEFT_CONFIG, SAFETENSORS]
    assert subprocess.run([sys.executable, "-c", KILLED, *words], cwd=ROOT).returncode == 9
    assert any(name.startswith(".upload-") for name in contents(folder))
    folder.prepare()
    assert contents(folder) == adapter("a/b", expected)


def test_a_server_that_starts_leaves_the_uploads_of_another_alone(folder):
    staging = staged(folder, b"new")
    UploadFolder(folder.root).prepare()
    staging.move_in("a")
    staging.discard()
    assert contents(folder) == adapter("a", b"new")


def test_sizes_are_those_of_one_groups_uploads(folder):
    store(folder, "a/b", files=[PEFT_CONFIG, SAFETENSORS, TOOL_TEMPLATE])
    store(folder, "a/c/d", b"longer")
    store(folder, "ab/c")
    assert folder.sizes("a") == {"a/b": 9, "a/c/d": 12}
    assert folder.sizes("none") == {}
