"""This module reads and checks the file that `--tenants` names.

Its errors are logged, and a slip can put a key anywhere in the file. So no error quotes the file,
apart from the name of a tenant, and the messages of tomllib and pydantic are never passed on.
"""

import re
import stat
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from adapters.errors import AdapterUnavailableError, LoraplexError
from adapters.sources.files import read_text
from app.serving.tenant import Tenant
from app.settings import Size

MAX_BYTES = 8 * 2**20

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
"""A tenant's name is also a folder of uploads, a label in the metrics and a word in the log."""
_HASH_PREFIX = "sha256:"
_LAYOUT = 'Give each tenant a table [tenants.NAME] with keys = ["..."].'


class TenantsFileError(LoraplexError):
    """The file cannot be read, or is not valid."""


@dataclass(frozen=True)
class Tenants:
    """This is one good version of the file."""

    names: list[str]
    by_digest: dict[bytes, Tenant]
    """This gives the owner of each key's `key_digest`."""


class _Table(BaseModel):
    """This is one [tenants.NAME]. Each description completes the words "must be"."""

    model_config = ConfigDict(strict=True, extra="forbid")

    keys: list[str] = Field(description='a list of keys, such as ["a-key", "sha256:9f86..."]')
    adapters: list[str] = Field([], description='a list of names, such as ["acme/*", "sql"]')
    upload: bool = Field(False, description="true or false, without quotes")
    upload_quota: Size | None = Field(None, ge=0, description='a size, such as "20GiB"')
    weight: float = Field(1, ge=0.001, le=1000, description="a number from 0.001 to 1000")
    max_requests: int | None = Field(None, ge=1, description="a whole number, 1 or more")


def key_digest(key: str) -> bytes:
    return sha256(key.encode()).digest()


def read_tenants_text(file: Path) -> str:
    """Return the file's text. This call blocks."""
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise TenantsFileError("This is a folder or a pipe. Name a TOML file.")
        if status.st_size > MAX_BYTES:
            raise TenantsFileError(f"The file is over the limit of {MAX_BYTES >> 20} MiB.")
        return read_text(file)
    except OSError as error:
        raise TenantsFileError(f"The file cannot be read: {error.strerror}.") from None
    except AdapterUnavailableError:
        raise TenantsFileError("The file cannot be read just now.") from None
    except UnicodeError:
        raise TenantsFileError("The file is not UTF-8 text. Save it as UTF-8.") from None


def parse_tenants(text: str, operator_keys: Collection[str] = ()) -> Tenants:
    """Check the whole file. No tenant may have another's key, or one of `operator_keys`."""
    tables, reserved = _tables(text), set(map(key_digest, operator_keys))
    by_digest: dict[bytes, Tenant] = {}
    for number, (name, fields) in enumerate(tables.items(), 1):
        table = _checked_table(number, name, fields)
        tenant = _tenant(name, table)
        for index, key in enumerate(table.keys, 1):
            which = f"Key {index} of [tenants.{name}]"
            digest = _checked_digest(key.strip(), which)
            if digest in reserved:
                raise TenantsFileError(
                    f"{which} is also --api-key's or --admin-key's. Give the tenant its own key."
                )
            if (owner := by_digest.setdefault(digest, tenant)) is not tenant:
                raise TenantsFileError(
                    f"{which} is also a key of [tenants.{owner.name}]. Give each its own key."
                )
    return Tenants(list(tables), by_digest)


def _tables(text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r" \(at (line \d+, column \d+|end of document)\)$", str(error))
        raise TenantsFileError(
            f"The file is not valid TOML{place[0] if place else ''}. Look for a missing quote, "
            "comma or bracket, or for a name that is given twice."
        ) from None
    if not document:
        # A file is empty while it is being overwritten, and that must not revoke every key.
        raise TenantsFileError(f"The file is empty. {_LAYOUT} For none, write just [tenants].")
    tables = document.pop("tenants", None)
    if document or not isinstance(tables, dict):
        raise TenantsFileError(f"The file has something other than tenants' tables. {_LAYOUT}")
    return tables


def _checked_table(number: int, name: str, fields: object) -> _Table:
    # Until the entry is known to have keys of its own, its name might be one.
    if not isinstance(fields, dict) or "keys" not in fields:
        raise TenantsFileError(
            f"Tenant number {number} has no `keys`. {_LAYOUT} A NAME with a dot needs quotes."
        )
    if not _NAME.fullmatch(name):
        raise TenantsFileError(
            f"Tenant number {number} needs another name: up to 64 ASCII letters, digits, dots, "
            "hyphens and underscores, beginning with a letter or a digit."
        )
    try:
        return _Table.model_validate(fields)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        raise TenantsFileError(f"In [tenants.{name}], {_fault_of(field)}") from None


def _fault_of(field: str) -> str:
    settings = _Table.model_fields
    if field in settings:
        return f"`{field}` must be {settings[field].description}."
    if alike := get_close_matches(field, settings, n=1):
        return f"a setting is unknown. Did you mean `{alike[0]}`?"
    return f"a setting is unknown. The settings are {', '.join(settings)}."


def _tenant(name: str, table: _Table) -> Tenant:
    # Whoever may replace an adapter must be able to call it.
    uploads = [f"{name}/*"] if table.upload else []
    return Tenant(
        name=name,
        adapters=tuple(dict.fromkeys(table.adapters + uploads)),
        upload=table.upload,
        upload_quota=table.upload_quota,
        weight=float(table.weight),
        max_requests=table.max_requests,
    )


def _checked_digest(key: str, which: str) -> bytes:
    if not key.lower().startswith(_HASH_PREFIX):
        if not (key and key.isascii() and key.isprintable()):
            raise TenantsFileError(f"{which} must be one or more printable ASCII characters.")
        return key_digest(key)
    digits = key[len(_HASH_PREFIX) :]
    if not re.fullmatch(r"[0-9A-Fa-f]{64}", digits):
        raise TenantsFileError(
            f"{which} must have 64 hex digits after {_HASH_PREFIX}, as `printf %s KEY | sha256sum` "
            "prints them."
        )
    if bytes.fromhex(digits) == key_digest(""):
        raise TenantsFileError(f"{which} is the hash of an empty key. Hash the key again.")
    return bytes.fromhex(digits)
