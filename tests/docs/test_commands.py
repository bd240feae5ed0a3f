"""The manual's commands work as they are written.

A block talks to the server that it starts, or else to that of `make serve`. `MODEL` is a tiny
model, and the `terminal` fixture has the files that the commands name.
"""

import json
import shutil
import subprocess
import tomllib
from contextlib import ExitStack, closing

import pytest

from tests.adapters.folders import to_npy, train
from tests.adapters.stores.s3 import S3
from tests.app.runtime.certificates import make_certificate
from tests.docs.exemptions import commands_to_run
from tests.docs.pages import BLOCKS, Block
from tests.docs.terminal import Terminal
from tests.support.classifiers import make_classifier
from tests.support.models import REAL_MODEL
from tests.support.server import ROOT


def is_quick(block):
    """A request takes a moment. A server, or any program that imports torch, takes many."""
    commands = block.commands
    return all(command.startswith(("curl ", "KEY=", "from openai ")) for command in commands)


def runnable_blocks():
    for block in BLOCKS:
        try:
            if not commands_to_run(block):
                continue
        except ValueError:
            # The block's own test raises this again, and does not stop the others.
            yield pytest.param(block, id=str(block))
        else:
            marks = [] if is_quick(block) else [pytest.mark.external]
            yield pytest.param(block, id=str(block), marks=marks)


@pytest.fixture(scope="module")
def make_serve(tmp_path_factory):
    """A terminal beside the server that `make serve` starts once it has installed the package."""
    # A `make test` that runs this would pass on its own FLAGS.
    make = ["make", "--dry-run", "--no-print-directory", "serve", "FLAGS=", "BIN=bin"]
    recipe = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    with closing(Terminal(tmp_path_factory.mktemp("make-serve"), REAL_MODEL)) as terminal:
        terminal.run(recipe.splitlines()[-1].removeprefix("bin/"))
        yield terminal


@pytest.fixture
def terminal(tmp_path, tiny_model, tiny_adapters):
    for folder in "adapters/sql", "adapters/sql/checkpoint-500", "output", "output/checkpoint-500":
        shutil.copytree(tiny_adapters / "red", tmp_path / folder)
    make_classifier(tiny_model, tmp_path / "adapters/reward", labels=1)
    to_npy(train(tiny_model, tmp_path / "old-npy"), with_scale=False)
    make_certificate(tmp_path)
    tenants = next(block for block in BLOCKS if block.text.startswith("[tenants."))
    (tmp_path / "tenants.toml").write_text(tenants.text)
    with closing(Terminal(tmp_path, tiny_model)) as terminal:
        yield terminal


@pytest.mark.parametrize("block", list(runnable_blocks()))
def test_each_command_succeeds(block, request, tmp_path, monkeypatch):
    commands = commands_to_run(block)
    calls_a_server = "localhost:8000" in block.text
    uses_make_serve = is_quick(block) or (calls_a_server and "loraplex serve" not in block.text)
    with ExitStack() as stack:
        if "s3://" in block.text:
            stack.enter_context(S3(tmp_path / "s3.log", monkeypatch))
        terminal = request.getfixturevalue("make_serve" if uses_make_serve else "terminal")
        for command in commands:
            terminal.run(command, block.language)


def test_the_readme_shows_the_answers_that_its_requests_get(make_serve):
    curl, python = [b for b in BLOCKS if b.page == "README.md" and is_quick(b)]
    answer = json.loads(make_serve.run(*curl.commands))
    assert f'"text": "{answer["choices"][0]["text"]}"' in curl.text
    assert f'"mean_requests": {answer["batching"]["mean_requests"]}' in curl.text
    shown = python.text.rpartition("# ")[2].removesuffix(", ...\n")
    assert shown in make_serve.run(python.text, "python")


def test_a_request_that_is_refused_fails_its_block(make_serve):
    with pytest.raises(AssertionError, match="model_not_found"):
        make_serve.run("""curl localhost:8000/v1/completions -d '{"model": "x", "prompt": "a"}'""")


@pytest.mark.parametrize(
    ("language", "text"),
    [("sh", "wget localhost:8000"), ("sh", "curl localhost:8080"), ("bash", "ls"), ("", "ls")],
)
def test_a_block_that_is_neither_run_nor_exempt_is_an_error(language, text):
    with pytest.raises(ValueError, match=r"page\.md:1"):
        commands_to_run(Block("page.md", 1, language, text + "\n"))


@pytest.mark.parametrize("block", [b for b in BLOCKS if b.language in ("json", "toml")], ids=str)
def test_data_is_well_formed(block):
    if block.language == "toml":
        assert tomllib.loads(block.text)
    else:
        # A block may show one field of an object.
        assert json.loads(f"{{{block.text}}}" if block.text.startswith('"') else block.text)
