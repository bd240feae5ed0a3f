"""A tenant is the owner of a request: what it may see, and what it may use."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, kw_only=True)
class Tenant:
    name: str
    adapters: tuple[str, ...] = ()
    """These patterns match the names of the adapters that exist for this tenant.

    `*` stands for any text, slashes included. Every other character stands for itself.
    """
    upload: bool = False
    """If this is true, it may upload and delete adapters whose names begin with `NAME/`."""
    upload_quota: int | None = None
    """Its uploads may take this many bytes together."""
    weight: float = 1.0
    max_requests: int | None = None

    def sees(self, adapter: str) -> bool:
        if adapter in self._whole_names:
            return True
        return any(pattern.match(adapter) for pattern in self._wildcards)

    @cached_property
    def _whole_names(self) -> frozenset[str]:
        """A listing asks about every adapter, so it must not go through these one by one."""
        return frozenset(pattern for pattern in self.adapters if "*" not in pattern)

    @cached_property
    def _wildcards(self) -> list[re.Pattern[str]]:
        # Brackets take the special meaning from fnmatch's other characters.
        escaped = [re.sub(r"([?[])", r"[\1]", text) for text in self.adapters if "*" in text]
        return [re.compile(fnmatch.translate(pattern)) for pattern in escaped]


OPERATOR = Tenant(name="", adapters=("*",))
"""This owns every request without --tenants, and those that bear --api-key's or --admin-key's."""
