"""A tenant is the owner of a request: what it may see, and what it may use."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True, kw_only=True)
class Tenant:
    name: str
    adapters: tuple[str, ...] = ()
    """These patterns match the names of the adapters that exist for this tenant."""
    upload: bool = False
    """If this is true, it may upload and delete adapters whose names begin with `NAME/`."""
    upload_quota: int | None = None
    """Its uploads may take this many bytes together."""
    weight: float = 1.0
    max_requests: int | None = None

    def sees(self, adapter: str) -> bool:
        return any(fnmatchcase(adapter, pattern) for pattern in self.adapters)


OPERATOR = Tenant(name="", adapters=("*",))
"""This owns every request without --tenants, and those that bear --api-key's or --admin-key's."""
