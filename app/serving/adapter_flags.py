"""This module checks the flags that name adapters, as far as it can without the model."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from adapters.errors import AdapterError
from adapters.sources.disk import Disk
from adapters.sources.faults import raise_if_passing
from adapters.sources.folders import AdapterFolders
from adapters.sources.hub import fetch_adapter
from adapters.sources.precheck import check_files
from app.serving.names import name_problem
from app.serving.upload_flag import prepare_upload_dir
from app.settings import Settings
from engines.readers import Readers

NO_SUCH_PIN = "No --adapter or folder under --adapters has this name."


def open_disk(settings: Settings) -> Disk:
    return Disk(Readers("adapter-folders").start, settings.adapter_read_timeout)


async def check_adapter_flags(settings: Settings) -> None:
    """Raise an `AdapterError` that names the flag at fault. Nothing is downloaded."""
    disk = open_disk(settings)
    with closing(
        AdapterFolders(settings.adapters, disk, upload_dir=settings.upload_dir)
    ) as folders:
        await folders.check_roots()
        if settings.upload_dir:
            await disk.look(settings.upload_dir, partial(prepare_upload_dir, settings))
        named = set()
        for flag in settings.adapter:
            name, _, source = flag.partition("=")
            named.add(name)
            with blaming(f"--adapter {flag}"):
                if problem := name_problem(name, settings.base_names):
                    raise AdapterError(problem)
                await disk.look(source, partial(_check_if_local, source))
        for name in settings.pin:
            if name not in named:
                seen = await folders.state(name)
                if not seen.ref:
                    raise AdapterError(f"--pin {name}: {seen.conflict or NO_SUCH_PIN}")


def fetch_named_adapters(settings: Settings) -> None:
    """Download the Hub ids of --adapter. This call blocks.

    A mistyped relative path looks like a Hub id, so only the Hub can tell that it is wrong.
    """
    for flag in settings.adapter:
        with blaming(f"--adapter {flag}"):
            fetch_adapter(flag.partition("=")[2])


def fetch_for_client(source: str) -> Path:
    """Return the folder or Hub id that the load route names, as --adapter would. This blocks."""
    if not source.isprintable():
        raise AdapterError(f"{source!r} is neither a folder nor a Hub id such as owner/repo.")
    try:
        return fetch_adapter(source)
    except OSError as error:
        raise_if_passing(error)
        raise AdapterError(f"Cannot open {source}: {error.strerror}. Check the path.") from None


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    """Prefix an `AdapterError` from the block with the flag that caused it."""
    try:
        yield
    except AdapterError as error:
        raise AdapterError(f"{flag}: {error}") from None


def _check_if_local(source: str) -> None:
    could_be_hub_id = "/" in source and not source.startswith(("/", ".", "~"))
    if os.path.exists(source) or not could_be_hub_id:  # noqa: PTH110
        check_files(fetch_adapter(source))
