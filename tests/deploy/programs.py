"""Running the real programs that the files under deploy/ are written for."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.server import ROOT

DEPLOY = ROOT / "deploy"


def find(program, remedy):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(program, path=path) or pytest.fail(f"{program} is missing: {remedy}")


def edited(name, replacements):
    """A file under deploy/ with the lines changed that a user would change."""
    text = (DEPLOY / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


@contextmanager
def running(*command, **options):
    """On leaving, the process and all that it started are gone."""
    process = subprocess.Popen([str(word) for word in command], **options)
    try:
        yield process
    finally:
        family = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        for member in (*family, process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def answers(url):
    try:
        return httpx.get(url).status_code == 200
    except httpx.TransportError:
        return False
