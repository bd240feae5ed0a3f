"""This module keeps the tree of who holds places in the executor, and who waits for one.

The root stands for the engine. Its members are tenants, theirs are priorities, then come adapters
and then requests. A request's members are its claims, one for each choice.
"""

import time
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import cast


class Party:
    def __init__(self, parent: "Party | None" = None, name: Hashable = None) -> None:
        self.parent = parent
        self.name = name
        self.members: dict[Hashable, Party] = {}
        self.weight = 1.0
        """Its siblings and it share places in proportion to this. Only a tenant's is not 1."""
        self.places = 0
        self.waiting = 0
        self.since = 0.0
        """This is when the party joined its parent's queue."""
        self.last_served = 0.0
        """This is when a member in one of the queues last got a place without a pause."""
        # Each member is in exactly one of the next three. Those in the queues hold no place.
        self.holders: dict[Party, None] = {}
        self.newcomers: OrderedDict[Party, None] = OrderedDict()
        self.returners: OrderedDict[Party, None] = OrderedDict()

    def member(self, name: Hashable) -> "Party":
        if name not in self.members:
            kind = Tenant if self.parent is None else Party
            self.members[name] = kind(self, name)
        return self.members[name]

    def lineage(self) -> Iterator["Party"]:
        """Yield this party and those above it."""
        party: Party | None = self
        while party is not None:
            yield party
            party = party.parent

    def count(self, *, places: int = 0, waiting: int = 0, new: bool = False) -> None:
        """Add to the counts of this party and those above it, and file each where it belongs."""
        for party in self.lineage():
            party.places += places
            party.waiting += waiting
            if party.parent is not None:
                party.parent._file(party, new=new)

    def next_member(self) -> "Party":
        """Return the waiting member with the fewest places for its weight, or longest with none."""
        if heads := [next(iter(queue)) for queue in (self.newcomers, self.returners) if queue]:
            return min(heads, key=lambda member: member.since)
        waiting = (member for member in self.holders if member.waiting)
        return min(waiting, key=lambda member: (member.places + 1) / member.weight)

    def _file(self, member: "Party", *, new: bool) -> None:
        queued = member in self.newcomers or member in self.returners
        if member.places or not member.waiting:
            self.newcomers.pop(member, None)
            self.returners.pop(member, None)
        elif not queued:
            member.since = time.monotonic()
            (self.newcomers if new else self.returners)[member] = None
        if member.places:
            self.holders[member] = None
        else:
            self.holders.pop(member, None)
            if not member.waiting:
                del self.members[member.name]


class Tenant(Party):
    """A tenant's members are its priorities. They do not share equally: the lowest goes first."""

    def __init__(self, parent: Party | None = None, name: Hashable = None) -> None:
        super().__init__(parent, name)
        self._priorities: list[int] = []

    def member(self, name: Hashable) -> Party:
        if name not in self.members:
            insort(self._priorities, cast(int, name))
        return super().member(name)

    def next_member(self) -> Party:
        in_order = (self.members[priority] for priority in self._priorities)
        return next(member for member in in_order if member.waiting)

    def least_urgent_holders(self, than: Party) -> list[Party]:
        """Return the members that hold places and are less urgent, the least urgent first."""
        later = [member for member in self.holders if _priority(member) > _priority(than)]
        return sorted(later, key=_priority, reverse=True)

    def _file(self, member: Party, *, new: bool) -> None:
        super()._file(member, new=new)
        if member.name not in self.members:
            del self._priorities[bisect_left(self._priorities, _priority(member))]


def _priority(member: Party) -> int:
    return cast(int, member.name)
