"""The keyring knows whose each key is, and follows the changes to the file of tenants."""

import asyncio
import hmac
import logging
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from adapters.errors import LoraplexError
from app.observability.metrics import Metrics
from app.serving.tenant import OPERATOR, Tenant
from app.serving.tenants_file import TenantsFileError, key_digest, parse_tenants, read_tenants_text
from app.settings import Settings

POLL_SECONDS = 0.4
"""A change takes effect when two reads in a row agree, so a half-written file does not."""

log = logging.getLogger("loraplex")


class Keyring:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.tenant_names: list[str] = []
        self.loaded = settings.tenants is None
        """This is false until the file has been read, when no tenant's key is known yet."""
        self._settings = settings
        self._metrics = metrics
        self._secret = secrets.token_bytes(32)
        self._operator_keys = [*settings.api_keys, *filter(None, [settings.admin_key])]
        self._owners = self._index({})
        self._watcher: asyncio.Task[None] | None = None

    def owner(self, key: str) -> Tenant | None:
        """Return the key's tenant, which is `OPERATOR` for a key that a flag gave."""
        return self._owners.get(self._blinded(key_digest(key)))

    async def start(self) -> None:
        """Read the file and begin to watch it, or raise a `LoraplexError`."""
        if self._settings.tenants is None:
            return
        if self._settings.allow_runtime_lora_updating:
            raise LoraplexError(
                "--tenants cannot go with --allow-runtime-lora-updating, which would let any "
                "tenant load and unload the others' adapters. Use --admin-key or --upload-dir."
            )
        file = self._settings.tenants.expanduser()
        try:
            text = await asyncio.to_thread(read_tenants_text, file)
            await self._adopt(text)
        except TenantsFileError as error:
            raise LoraplexError(f"--tenants {file}: {error}") from None
        if self._settings.public_metrics:
            log.warning(
                "With --public-metrics, anyone who can reach /metrics sees the names and usage of "
                "all tenants and adapters, and /metrics/router shows adapters' names too. Keep "
                "tenants from both paths at your proxy."
            )
        elif self._settings.public_router_metrics:
            log.warning(
                "With --public-router-metrics, anyone who can reach /metrics/router sees the names "
                "of all tenants' adapters that are in use. Keep tenants from that path at your "
                "proxy."
            )
        self._watcher = asyncio.create_task(self._watch(file, text))

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _watch(self, file: Path, text: str) -> None:
        """Poll the text itself, since a relinked or remote file may not look changed otherwise."""
        latest = handled = _Read(text)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            previous, latest = latest, await asyncio.to_thread(_read, file)
            if latest != previous or latest == handled:
                continue
            handled = latest
            try:
                if latest.fault:
                    raise TenantsFileError(latest.fault)
                await self._adopt(latest.text)
            except TenantsFileError as error:
                log.error("--tenants %s: %s The last good version stays in use.", file, error)
            else:
                log.info("Read --tenants %s again: %d in all", file, len(self.tenant_names))

    async def _adopt(self, text: str) -> None:
        tenants = await asyncio.to_thread(parse_tenants, text, self._operator_keys)
        await asyncio.to_thread(self._metrics.declare_tenants, tenants.names)
        self._owners = await asyncio.to_thread(self._index, tenants.by_digest)
        self.tenant_names, self.loaded = tenants.names, True

    def _index(self, by_digest: dict[bytes, Tenant]) -> dict[bytes, Tenant]:
        owners = by_digest | dict.fromkeys(map(key_digest, self._operator_keys), OPERATOR)
        return {self._blinded(digest): tenant for digest, tenant in owners.items()}

    def _blinded(self, digest: bytes) -> bytes:
        """Return the value that is compared in a key's place.

        No client can work it out, so the time of a lookup says nothing of how near a guess was.
        `hmac.compare_digest` would do the same, but would have to visit every key.
        """
        return hmac.digest(self._secret, digest, "sha256")


@dataclass(frozen=True)
class _Read:
    """This is the file's text, or else why it could not be read."""

    text: str = field(default="", repr=False)
    fault: str = ""


def _read(file: Path) -> _Read:
    try:
        return _Read(read_tenants_text(file))
    except TenantsFileError as error:
        return _Read(fault=str(error))
