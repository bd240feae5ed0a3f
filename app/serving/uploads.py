"""This module takes an upload from its first byte to a served version, and deletes uploads.

The files arrive in a staging folder, and the engine reads them there. Only then do they take the
place of the old version, so an upload that fails at any point changes nothing.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from adapters.errors import AdapterUnavailableError
from adapters.identity import AdapterInfo
from adapters.sources.files import ref_of
from adapters.sources.folders import absolute
from adapters.sources.staging import Staging
from adapters.sources.upload_files import check_complete, check_file_name, max_file_bytes
from adapters.sources.uploads import NameTakenError, UploadFolder, is_full, path_problem
from app.errors import ApiError
from app.generation.tokenizer import Tokenizer
from app.sandbox.client import Sandbox
from app.serving.adapter_flags import open_disk
from app.serving.entry import RegistryEntry
from app.serving.names import name_problem, not_found, without_base
from app.serving.registry import Registry
from app.serving.template_check import check_templates
from app.serving.tenant import Tenant
from app.serving.upload_account import UploadAccount, check_quota
from app.settings import Settings

T = TypeVar("T")
Pieces = AsyncIterator[tuple[str, bytes]]
"""These are the pieces of each file in turn, each with the file's name."""

MAX_RUNNING = 32
"""A tenant has at most this many uploads at once. Each holds three file descriptors."""

log = logging.getLogger("loraplex")


class Uploads:
    """The caller decides who may change which name."""

    def __init__(
        self, settings: Settings, registry: Registry, tokenizer: Tokenizer, sandbox: Sandbox
    ) -> None:
        assert settings.upload_dir
        self._settings = settings
        self._registry = registry
        self._tokenizer = tokenizer
        self._sandbox = sandbox
        self._folder = UploadFolder(absolute(settings.upload_dir))
        self._disk = open_disk(settings)
        self._accounts: dict[str, UploadAccount] = {}

    def close(self) -> None:
        self._disk.close()

    async def put(
        self, tenant: Tenant, name: str, pieces: Pieces, least_bytes: int
    ) -> RegistryEntry:
        """Store an upload, and serve it under `name`. It will have at least `least_bytes`.

        All that can be refused without the files is refused before the first piece is asked for.
        """
        if problem := self._name_problem(name):
            raise ApiError(problem, param="name", code="invalid_name")
        self._check_size(least_bytes)
        with self._account(tenant) as account:
            await self._check_name_is_free(name)
            if tenant.upload_quota is not None:
                account.record_stored(await self._look(partial(self._folder.sizes, tenant.name)))
                account.check_room(tenant, name, own=0, more=least_bytes)
            sizes: Counter[str] = Counter()
            async with self._staging(least_bytes) as staging:
                try:
                    await self._receive(tenant, name, pieces, staging, sizes)
                    info = await self._check(name, staging)
                    move = partial(self._move_in, tenant, name, staging, sizes.total())
                    entry = await self._registry.swap(name, move, checked=info)
                    account.record(name, sizes.total())
                finally:
                    # This comes before any wait, so that of two uploads that do not fit together
                    # only one is refused.
                    account.arriving -= Counter({name: sizes.total()})
        log.info("Adapter %r was uploaded: %s bytes", name, f"{sizes.total():,}")
        return entry

    async def delete(self, tenant: Tenant, name: str) -> None:
        """Delete an upload. Its running requests finish."""

        async def move_out() -> None:
            if await self._look(partial(self._folder.delete, name)):
                return
            if await self._registry.is_served_from_elsewhere(name, self._folder.root / name):
                raise _not_uploaded(name)
            raise not_found(name, "name")

        if name_problem(name, ()) or path_problem(name):
            # Only --adapter and the load route can give such a name.
            if name in self._registry.names():
                raise _not_uploaded(name)
            raise not_found(name, "name")
        await self._registry.swap(name, move_out, checked=None)
        if account := self._accounts.get(tenant.name):
            account.record(name, 0)
        log.info("The uploaded adapter %r was deleted", name)

    def _name_problem(self, name: str) -> str | None:
        base_names = self._settings.base_names
        if without_base(name, base_names) != name:
            return "A name that begins with the base model's and a colon means another. Rename it."
        return name_problem(name, base_names) or path_problem(name)

    async def _check_name_is_free(self, name: str) -> None:
        await self._look(partial(self._folder.check_place, name))
        if await self._registry.is_served_from_elsewhere(name, self._folder.root / name):
            raise NameTakenError(
                f"{name!r} names an adapter that was not uploaded, and an upload never replaces "
                "one. Choose another name."
            )

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_upload_size):
            raise _too_large(
                f"The upload is over the limit of {limit:,} bytes. Save the adapter in bfloat16 "
                "and without the base model's weights, or raise --max-upload-size."
            )

    @contextmanager
    def _account(self, tenant: Tenant) -> Iterator[UploadAccount]:
        account = self._accounts.setdefault(tenant.name, UploadAccount())
        if account.running == MAX_RUNNING:
            raise ApiError(
                f"You are at the limit of {MAX_RUNNING} uploads at once. Retry when one has ended.",
                status=429,
                code="too_many_uploads",
                headers={"Retry-After": "1"},
            )
        account.running += 1
        try:
            yield account
        finally:
            account.running -= 1
            if not account.running:
                del self._accounts[tenant.name]

    @asynccontextmanager
    async def _staging(self, expected_bytes: int) -> AsyncIterator[Staging]:
        staging = await self._look(partial(self._folder.stage, expected_bytes))
        try:
            yield staging
        finally:
            try:
                await self._disk.look(staging, staging.discard)
            except (OSError, AdapterUnavailableError) as error:
                log.warning("An upload's leftovers stay until the next start: %s", error)

    async def _receive(
        self, tenant: Tenant, name: str, pieces: Pieces, staging: Staging, sizes: Counter[str]
    ) -> None:
        """Write the pieces, and count them in `sizes` and in the tenant's account."""
        account = self._accounts[tenant.name]
        async for file, data in pieces:
            if file not in sizes:
                check_file_name(file)
                await self._look(partial(staging.begin_file, file), staging)
            limit = max_file_bytes(file)
            if limit is not None and sizes[file] + len(data) > limit:
                raise _too_large(f"{file} is over its limit of {limit >> 20} MiB. Shorten it.")
            self._check_size(sizes.total() + len(data))
            account.check_room(tenant, name, own=sizes.total(), more=len(data))
            sizes[file] += len(data)
            account.arriving[name] += len(data)
            await self._look(partial(staging.write, data), staging)
        check_complete(sizes)
        await self._look(staging.finish, staging)

    async def _check(self, name: str, staging: Staging) -> AdapterInfo:
        ref = await self._look(partial(ref_of, name, staging.new), staging)
        info = await self._registry.try_out(ref)
        await check_templates(ref, self._tokenizer, self._sandbox)
        return info

    async def _move_in(self, tenant: Tenant, name: str, staging: Staging, size: int) -> None:
        """Put the files in place. Other uploads, even to other servers, may have ended by now."""

        def move() -> None:
            with self._folder.locked():
                self._folder.check_place(name)
                if tenant.upload_quota is not None:
                    stored = self._folder.sizes(tenant.name)
                    check_quota(tenant, sum(stored.values()) - stored.get(name, 0), size)
                staging.move_in(name)

        await self._check_name_is_free(name)
        await self._look(move, staging)

    async def _look(self, work: Callable[[], T], staging: Staging | None = None) -> T:
        """Run work on the disk in a thread. All work on one staging folder takes turns."""
        try:
            return await self._disk.look(staging or object(), work)
        except OSError as error:
            raise _disk_fault(self._folder.root, error) from None


def _disk_fault(root: Path, error: OSError) -> ApiError:
    log.warning("Writing to --upload-dir %s failed: %s", root, error)
    if is_full(error):
        return ApiError(
            "The server's disk has no room for the upload, so nothing has changed. "
            "Delete an adapter, or give --upload-dir more space.",
            status=507,
            code="insufficient_storage",
        )
    return ApiError(
        f"The server cannot write to its --upload-dir ({error.strerror}). Try again.",
        status=503,
        code="upload_failed",
        headers={"Retry-After": "1"},
    )


def _too_large(message: str) -> ApiError:
    return ApiError(message, status=413, param="files", code="request_too_large")


def _not_uploaded(name: str) -> ApiError:
    return ApiError(
        f"Adapter {name!r} was not uploaded, and only uploads can be deleted. "
        "Remove its folder, or stop serving it with /v1/unload_lora_adapter.",
        status=409,
        param="name",
        code="not_an_upload",
    )
