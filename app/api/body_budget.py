"""This module limits the bytes of all request bodies that are in memory together."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from app.api import limits
from app.errors import ApiError

_HUGE_BODY_BYTES = 2**20
_HUGE_BODIES_SHARE = 0.75
"""Huge bodies stop at this share of the budget, which leaves room for ordinary long prompts."""


@dataclass(eq=False)
class Charge:
    """A charge is the bytes that one body holds of the budget."""

    size: int = 0
    is_huge: bool = False


class BodyBudget:
    """When the budget is full, the unfinished upload that has been silent longest gives way."""

    def __init__(self) -> None:
        self.used = 0
        self._uploads: OrderedDict[Charge, asyncio.Timeout] = OrderedDict()
        """These are the unfinished uploads, longest silent first, each with a way to end it."""

    @contextmanager
    def charge(self) -> Iterator[Charge]:
        """Yield an empty charge, and give its bytes back at the end."""
        charge = Charge()
        try:
            yield charge
        finally:
            self._release(charge)

    @asynccontextmanager
    async def uploading(self, charge: Charge) -> AsyncIterator[None]:
        """Raise a 503 out of this block if the upload has to give way to another."""
        try:
            async with asyncio.timeout(None) as self._uploads[charge]:
                yield
        except TimeoutError:
            raise _over_budget() from None
        finally:
            self._uploads.pop(charge, None)

    def grow(self, charge: Charge, body_bytes: int) -> None:
        """Raise an upload's charge to cover `body_bytes`, or raise a 503."""
        if charge not in self._uploads:
            raise _over_budget()
        self._uploads.move_to_end(charge)
        extra = body_bytes - limits.SMALL_BODY_BYTES - charge.size
        charge.is_huge = body_bytes > _HUGE_BODY_BYTES
        share = _HUGE_BODIES_SHARE if charge.is_huge else 1
        while self.used + extra > share * limits.BODIES_BYTES:
            silent = self._next_to_give_way(charge)
            timeout = self._uploads.pop(silent)
            if silent is charge:
                raise _over_budget()
            self._release(silent)
            timeout.reschedule(0)
        charge.size += extra
        self.used += extra

    def _next_to_give_way(self, growing: Charge) -> Charge:
        """Return the longest silent upload. A huge one spares ordinary ones within their share."""
        if growing.is_huge:
            ordinary_bytes = sum(upload.size for upload in self._uploads if not upload.is_huge)
            if ordinary_bytes <= (1 - _HUGE_BODIES_SHARE) * limits.BODIES_BYTES:
                return next(upload for upload in self._uploads if upload.is_huge)
        return next(iter(self._uploads))

    def _release(self, charge: Charge) -> None:
        self.used -= charge.size
        charge.size = 0


def _over_budget() -> ApiError:
    return ApiError(
        f"The bodies of requests in flight are at their limit of {limits.BODIES_BYTES >> 20} MiB. "
        "Retry shortly.",
        status=503,
        code="server_overloaded",
        headers={"Retry-After": "1"},
    )
