"""This module shares the executor's places between tenants, then adapters, then requests.

Upstream's queue is first come, first served, so a choice is submitted only when the executor has a
place and KV cache for it. Each running choice gets one token in a step, so equal numbers of places
are equal shares of the tokens. Tenants get places in proportion to their weights, and a tenant's
own places go to its most urgent requests first.
"""

import asyncio
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import cast

from engines.protocol import Limit
from engines.trtllm.parties import Party, Tenant
from engines.trtllm.pausing import NEVER, REVIEW_SECONDS, Pausable

PATIENCE = 1.0
"""A queue that has stood still for this many seconds is waiting for long streams."""
TURN = 2.0
"""A choice keeps its place for this many seconds, unless its owner has more than its share."""


@dataclass(eq=False)
class Claim:
    """This is one choice's claim to a place, until it is paused or ends."""

    work: Pausable
    kv_tokens: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = 0.0
    """This is when the claim was granted."""
    leaf: Party | None = None
    """This is the claim's node in the tree, until the claim is released."""


class Places:
    def __init__(self, places: int, kv_tokens: int | None) -> None:
        self._places = places
        self._kv_tokens = kv_tokens
        self._kv_reserved = 0
        self._root = Party()
        self._limit: Limit | None = None
        self._limits_met: set[Limit] = set()
        self._timer: asyncio.TimerHandle | None = None

    def claim(
        self,
        owner: tuple[Hashable, ...],
        work: Pausable,
        kv_tokens: int,
        *,
        new: bool = True,
        priority: int = 0,
        weight: float = 1.0,
    ) -> Claim:
        """Ask for a place for `owner`: a tenant, an adapter and a request.

        The caller awaits `granted`, and must call `release` whether or not it was granted. `new` is
        False if the request has had tokens already. `weight` is the tenant's from now on.
        """
        claim, party = Claim(work, kv_tokens), self._root
        tenant, *inside_tenant = owner
        self._root.member(tenant).weight = weight
        for name in (tenant, priority, *inside_tenant, claim):
            party = party.member(name)
        claim.leaf = party
        party.count(waiting=1, new=new)
        self._serve()
        return claim

    def release(self, claim: Claim) -> None:
        """Give up a place, or the wait for one. This may be called repeatedly."""
        self._remove(claim)
        self._serve()

    def credit(self, claim: Claim, kv_tokens: int) -> None:
        """Note that this many of a running claim's tokens were in the KV cache already."""
        if claim.leaf is not None and kv_tokens:
            claim.kv_tokens -= kv_tokens
            self._kv_reserved -= kv_tokens
            self._serve()

    def extend(self, claim: Claim, kv_tokens: int) -> bool:
        """Reserve this many more tokens, if the claim still has its place and they are free."""
        if claim.leaf is None or not self._has_kv_for(kv_tokens):
            return False
        claim.kv_tokens += kv_tokens
        self._kv_reserved += kv_tokens
        return True

    def take_limits(self) -> set[Limit]:
        """Return the limits that have kept a choice waiting since the last call."""
        limits, self._limits_met = self._limits_met, {self._limit} if self._limit else set()
        return limits

    def _remove(self, claim: Claim) -> None:
        leaf, claim.leaf = claim.leaf, None
        if leaf is not None:
            self._kv_reserved -= leaf.places * claim.kv_tokens
            leaf.count(places=-leaf.places, waiting=-leaf.waiting)

    def _serve(self) -> None:
        """Give out the free places."""
        self._limit = None
        while self._root.waiting:
            leaf = _next_leaf(self._root)
            if limit := self._lacking(leaf):
                self._limit = limit
                self._limits_met.add(limit)
                break
            for party in leaf.lineage():
                if party.parent is not None and not party.places:
                    party.parent.last_served = time.monotonic()
            self._grant(leaf)
        if self._root.waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REVIEW_SECONDS, self._review)

    def _lacking(self, leaf: Party) -> Limit | None:
        if self._root.places >= self._places:
            return "sequences"
        if self._root.places and not self._has_kv_for(_claim(leaf).kv_tokens):
            return "kv_cache"
        return None

    def _has_kv_for(self, tokens: int) -> bool:
        return self._kv_tokens is None or self._kv_reserved + tokens <= self._kv_tokens

    def _grant(self, leaf: Party) -> None:
        claim = _claim(leaf)
        leaf.count(places=1, waiting=-1)
        self._kv_reserved += claim.kv_tokens
        claim.since = time.monotonic()
        claim.granted.set()

    def _review(self) -> None:
        """Pause choices for those who are owed a place.

        The place changes hands at once. The victim leaves the executor at its next token, and until
        then its successor waits in upstream's queue.
        """
        self._timer = None
        while swap := _find_swap(self._root, time.monotonic()):
            leaf, victim, urgent = swap
            victim.work.pause(urgent=urgent)
            self._remove(victim)
            if not self._lacking(leaf):
                self._grant(leaf)
        self._serve()


def _find_swap(party: Party, now: float) -> tuple[Party, Claim, bool] | None:
    """Return a waiting leaf under `party`, the claim to pause for it, and whether it is urgent."""
    if not party.waiting:
        return None
    swap = _swap_by_priority(party) if isinstance(party, Tenant) else _swap_by_share(party, now)
    inner_swaps = (_find_swap(member, now) for member in party.holders)
    return swap or next(filter(None, inner_swaps), None)


def _swap_by_priority(tenant: Tenant) -> tuple[Party, Claim, bool] | None:
    first = tenant.next_member()
    for member in tenant.least_urgent_holders(than=first):
        if victim := _cheapest(list(_held(member)), urgent=False):
            return _next_leaf(first), victim, False
    return None


def _swap_by_share(party: Party, now: float) -> tuple[Party, Claim, bool] | None:
    poor = next(iter(party.newcomers), None) or party.next_member()
    if isinstance(poor.name, Claim):  # A request's choices do not take turns with each other.
        return None
    urgent = poor in party.newcomers
    # A member that would then have less than the one that waits would only change roles with it.
    afterwards = (poor.places + 1) / poor.weight
    richer = [rich for rich in party.holders if (rich.places - 1) / rich.weight >= afterwards]
    claims = [claim for rich in richer for claim in _held(rich)]
    victim = _cheapest(claims, urgent=urgent)
    if victim is None and not poor.places and now - max(poor.since, party.last_served) >= PATIENCE:
        victim = _cheapest([c for c in _held(party) if now - c.since >= TURN], urgent=urgent)
    return None if victim is None else (_next_leaf(poor), victim, urgent)


def _cheapest(claims: list[Claim], *, urgent: bool) -> Claim | None:
    """Choose among the claims of those with the most places the one that a pause costs least."""

    def preference(claim: Claim) -> tuple[float, ...]:
        assert claim.leaf is not None
        shares = [-_excess(party) for party in claim.leaf.lineage()]
        return *reversed(shares), costs[claim], claim.since

    costs = {claim: claim.work.pause_cost(urgent=urgent) for claim in claims}
    return min((claim for claim in claims if costs[claim] < NEVER), key=preference, default=None)


def _excess(party: Party) -> float:
    """Among its siblings, the party with the highest value gives up a place first."""
    if isinstance(party.parent, Tenant):
        return cast(int, party.name)
    return party.places / party.weight


def _held(party: Party) -> Iterator[Claim]:
    if isinstance(party.name, Claim):
        yield party.name
    for member in party.holders:
        yield from _held(member)


def _next_leaf(party: Party) -> Party:
    while party.members:
        party = party.next_member()
    return party


def _claim(leaf: Party) -> Claim:
    return cast(Claim, leaf.name)
