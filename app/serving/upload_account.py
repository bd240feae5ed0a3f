"""This module counts a tenant's uploads against its quota while they arrive."""

from collections import Counter
from collections.abc import Mapping

from app.errors import ApiError
from app.serving.tenant import Tenant


class UploadAccount:
    """An account holds one tenant's bytes by adapter name, for as long as it has uploads running.

    Bytes that arrive for a name take the place of those that are stored under it. So a tenant at
    its quota can still replace an adapter, and the disk never holds more than twice the quota.
    """

    def __init__(self) -> None:
        self.running = 0
        self.arriving: Counter[str] = Counter()
        self._stored: dict[str, int] = {}
        self._stored_total = 0

    def record_stored(self, sizes: Mapping[str, int]) -> None:
        """Take over the sizes of all the tenant's uploads, as they were just read from the disk."""
        self._stored, self._stored_total = dict(sizes), sum(sizes.values())

    def record(self, name: str, size: int) -> None:
        """Note the size that a name has on the disk from now on."""
        self._stored_total += size - self._stored.get(name, 0)
        self._stored[name] = size

    def check_room(self, tenant: Tenant, name: str, *, own: int, more: int) -> None:
        """Refuse an upload that has `own` bytes so far, unless `more` will fit as well."""
        taken = self._stored_total - self._stored.get(name, 0) + self.arriving[name] - own
        for other, size in self.arriving.items():
            if other != name:
                taken += max(0, size - self._stored.get(other, 0))
        check_quota(tenant, taken, own + more)


def check_quota(tenant: Tenant, taken: int, size: int) -> None:
    if tenant.upload_quota is not None and taken + size > tenant.upload_quota:
        raise ApiError(
            f"The upload does not fit your quota of {tenant.upload_quota:,} bytes, of which your "
            f"other uploads take {taken:,}. Delete one, or ask for a larger upload_quota.",
            status=413,
            code="upload_quota_exceeded",
        )
