"""This module copies one version of an adapter from its store, whole or not at all."""

import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from adapters.errors import AdapterChangedError
from adapters.sources.disk import Disk
from adapters.sources.stores.catalog import Catalog
from adapters.sources.stores.client import StoreDownError, StoreError
from adapters.sources.stores.stored import StoredAdapter

if TYPE_CHECKING:
    from obstore import Bytes


async def download(catalog: Catalog, adapter: StoredAdapter, folder: Path, disk: Disk) -> None:
    """Create `folder`, or raise `AdapterChangedError` if the store has another version by now."""
    staging = folder.with_suffix(".partial")
    try:
        try:
            for file in adapter.files:
                await _download_file(catalog, adapter, file, staging / file, disk)
        except StoreError as error:
            if not isinstance(error, StoreDownError):
                await _require_version(catalog, adapter)
            raise
        # The objects were this version before they were read. If they still are, so is the copy.
        await _require_version(catalog, adapter)
        await disk.look(folder, partial(staging.rename, folder))
    except Exception:
        await disk.look(folder, partial(shutil.rmtree, staging, ignore_errors=True))
        raise


async def _download_file(
    catalog: Catalog, adapter: StoredAdapter, file: str, target: Path, disk: Disk
) -> None:
    await disk.look(target, partial(_create, target))
    left = adapter.files[file].size
    async for chunk in catalog.client.read(f"{adapter.folder}/{file}"):
        left -= len(chunk)
        # There is room for only as many bytes as were listed.
        if left < 0:
            break
        await disk.look(target, partial(_append, target, chunk))
    if left:
        raise StoreError(f"{file} does not have the size that is listed")


async def _require_version(catalog: Catalog, adapter: StoredAdapter) -> None:
    await catalog.look_up(adapter.folder)
    seen = catalog.sightings.get(adapter.folder)
    if not seen or seen.adapter != adapter:
        raise AdapterChangedError(
            "The adapter's objects changed while they were read. Try again once the copy has ended."
        )


def _create(file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"")


def _append(file: Path, chunk: "Bytes") -> None:
    with file.open("ab") as stream:
        stream.write(chunk)
