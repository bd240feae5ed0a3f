"""The wait queue: it shares prefill in tokens between tenants, then adapters, then requests.

This is weighted fair queueing at each of those levels. A *flow* is one tenant, adapter or request.
Imagine that all the flows of a level got tokens at rates in proportion to their weights: the queue
serves the prompt that would then be finished first. So a short prompt overtakes long ones, a flow
that has had more than its share waits, and prompts of one length run in turn, which is quicker than
side by side. Only tenants have a weight other than 1.

Between a tenant and its adapters is one more level, its priorities, which are served in order.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

from engines.native.scheduling.priority import URGENT_LEAD
from engines.native.scheduling.sequence import SequenceGroup

_Ranked = tuple[float, int, "_Flow"]
"""A sort key, the order of arrival to break ties, and the flow."""


@dataclass(eq=False, slots=True)
class _Flow:
    key: Hashable
    arrival: int
    served: int
    """The tokens that it has had, counted from the mean of its level when it joined."""
    weight: float = 1.0
    tokens: int = 0
    """The tokens left in its next prompt. A flow with none is not waiting."""
    seq_group: SequenceGroup | None = None
    """The request that this prompt belongs to."""
    parts: dict[Hashable, "_Flow"] = field(default_factory=dict)
    parts_served: int = 0
    parts_weight: float = 0.0
    waiting: list[_Ranked] = field(default_factory=list)
    """The parts that wait, sorted by their tokens for each unit of weight after the next prompt."""
    ahead: list[_Ranked] = field(default_factory=list)
    """The parts that left with more than their share. They count until the rest catch up."""

    @property
    def mean_served(self) -> float:
        """Return the tokens that the parts have had for each unit of their weight."""
        return self.parts_served / self.parts_weight if self.parts else 0.0

    def first(self) -> "_Flow | None":
        """Return the part that is served next, if any waits."""
        return self.waiting[0][2] if self.waiting else None

    def update(self, part: "_Flow", served: int, tokens: int, group: SequenceGroup | None) -> None:
        """Charge a part for `served` more tokens, and note what it wants next."""
        ranking, rank = self._rank(part)
        del ranking[bisect_left(ranking, rank)]
        part.served += served
        self.parts_served += served
        part.tokens, part.seq_group = tokens, group
        insort(*self._rank(part))
        while self.ahead and (not self.waiting or self.ahead[0][0] <= self.mean_served):
            _, _, idle = self.ahead.pop(0)
            self.parts_served -= idle.served
            self.parts_weight -= idle.weight
            del self.parts[idle.key]

    def join(self, key: Hashable, arrival: int, kind: "type[_Flow]", weight: float = 1) -> "_Flow":
        part = kind(key, arrival, int(self.mean_served * weight), weight)
        self.parts[key] = part
        self.parts_served += part.served
        self.parts_weight += weight
        insort(*self._rank(part))
        return part

    def reweigh(self, part: "_Flow", weight: float) -> None:
        """Change a part's weight from now on. It stays as far ahead or behind as it was."""
        ranking, rank = self._rank(part)
        del ranking[bisect_left(ranking, rank)]
        served = int(part.served / part.weight * weight)
        self.parts_served += served - part.served
        self.parts_weight += weight - part.weight
        part.served, part.weight = served, weight
        insort(*self._rank(part))

    def _rank(self, part: "_Flow") -> tuple[list[_Ranked], _Ranked]:
        ranking = self.waiting if part.tokens else self.ahead
        return ranking, ((part.served + part.tokens) / part.weight, part.arrival, part)


@dataclass(eq=False, slots=True)
class _Tenant(_Flow):
    """Its parts are the priorities that wait. They are in the order of their turns."""

    parts: OrderedDict[Hashable, _Flow] = field(default_factory=OrderedDict)
    priorities: list[int] = field(default_factory=list)
    """The keys of `parts`, sorted."""
    lead: int = 0
    """The tokens that the most urgent have had while others waited. Those earn the others turns."""

    def first(self) -> _Flow | None:
        if not self.parts:
            return None
        in_turn = next(iter(self.parts.values()))
        return in_turn if self._is_owed(in_turn) else self.parts[self.priorities[0]]

    def update(self, part: _Flow, served: int, tokens: int, group: SequenceGroup | None) -> None:
        part.tokens, part.seq_group = tokens, group
        is_most_urgent = part.key == self.priorities[0]
        if is_most_urgent:
            self.lead += served
        else:
            self.lead = max(0, self.lead - URGENT_LEAD * served)
        if not tokens:
            del self.parts[part.key]
            del self.priorities[bisect_left(self.priorities, cast(int, part.key))]
        elif served and (is_most_urgent or not self._is_owed(part)):
            self.parts.move_to_end(part.key)
        if len(self.parts) <= 1:
            self.lead = 0

    def join(self, key: Hashable, arrival: int, kind: type[_Flow], weight: float = 1) -> _Flow:
        self.parts[key] = kind(key, arrival, 0)
        insort(self.priorities, cast(int, key))
        return self.parts[key]

    def _is_owed(self, part: _Flow) -> bool:
        return self.lead >= URGENT_LEAD * part.tokens


class WaitQueue:
    """The requests that have a prompt to compute. No operation walks through the others."""

    def __init__(self) -> None:
        self._root = _Flow(None, 0, 0)
        self._members: set[SequenceGroup] = set()
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, seq_group: SequenceGroup) -> bool:
        return seq_group in self._members

    def first(self) -> SequenceGroup | None:
        tenant = self._root.first()
        return tenant.seq_group if tenant else None

    def first_of_each_tenant(self) -> list[SequenceGroup]:
        """Return each waiting tenant's next request, beginning with `first`."""
        return [tenant.seq_group for _, _, tenant in self._root.waiting if tenant.seq_group]

    def put(self, seq_group: SequenceGroup, tokens: int, *, served: int = 0) -> None:
        """Say how many tokens the request's next prompt needs, and how many it has just had.

        A request that needs none leaves the queue.
        """
        if seq_group not in self._members:
            if not tokens:
                return
            self._add(seq_group)
        elif not tokens:
            self._members.remove(seq_group)
        flows = [self._root]
        for key in seq_group.owners:
            parent = flows[-1]
            flows.append(parent.parts.get(key) or parent.join(key, next(self._arrivals), _Flow))
        group = seq_group if tokens else None
        for parent, part in reversed(list(itertools.pairwise(flows))):
            parent.update(part, served, tokens, group)
            tokens, group = 0, None
            if first := parent.first():
                tokens, group = first.tokens, first.seq_group

    def discard(self, seq_group: SequenceGroup) -> None:
        self.put(seq_group, 0)

    def _add(self, seq_group: SequenceGroup) -> None:
        """Count a request in. Its tenant takes the weight that the request came with."""
        self._members.add(seq_group)
        key, weight = seq_group.request.tenant, seq_group.request.tenant_weight
        if (tenant := self._root.parts.get(key)) is None:
            self._root.join(key, next(self._arrivals), _Tenant, weight)
        elif tenant.weight != weight:
            self._root.reweigh(tenant, weight)
