"""Shares the decode rows of a pass between tenants, then adapters, then requests.

Each row is one token, so a plain round robin gives equal shares, and tenants get turns in
proportion to their weights. A sequence that gets no row is paused: it keeps its pages, and loses
nothing but the pass.

Between a tenant and its adapters is one more level, its priorities, which are served in order.
"""

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import cast

from engines.native.scheduling.priority import URGENT_LEAD
from engines.native.scheduling.sequence import Sequence, SequenceGroup

_UNIT_STRIDE = 2**40
"""The stride of a tenant of weight 1. Times are integers, so that they never lose precision."""


@dataclass(eq=False, slots=True)
class _Flow:
    """A tenant, one of its priorities, an adapter or a request, or all of them together."""

    key: Hashable
    sequences: dict[Sequence, None] = field(default_factory=dict)
    """All its sequences, oldest first."""
    parts: OrderedDict[Hashable, "_Flow"] = field(default_factory=OrderedDict)
    """The flows of the next level, in the order of their turns. A request has none."""

    def take(self, count: int) -> list[Sequence]:
        # A request runs its oldest sequences, so that the others take no more pages meanwhile.
        if count >= len(self.sequences) or not self.parts:
            return list(itertools.islice(self.sequences, count))
        if count <= len(self.parts):
            return [self._take_one() for _ in range(count)]
        rows = dict.fromkeys(self.parts.values(), 0)
        wanting = list(rows)
        while count:
            # Whole rounds are dealt at once. What a small flow cannot use is dealt again.
            rounds = max(count // len(wanting), 1)
            for part in wanting[:count]:
                dealt = min(rounds, len(part.sequences) - rows[part])
                rows[part] += dealt
                count -= dealt
                self.parts.move_to_end(part.key)
            wanting = [part for part in wanting if rows[part] < len(part.sequences)]
        return [sequence for part, share in rows.items() for sequence in part.take(share)]

    def add_part(self, part: "_Flow") -> None:
        self.parts[part.key] = part

    def remove_part(self, key: Hashable) -> None:
        del self.parts[key]

    def _take_one(self) -> Sequence:
        flow = self
        while parts := flow.parts:
            flow = next(iter(parts.values()))
            parts.move_to_end(flow.key)
        return next(iter(flow.sequences))


@dataclass(eq=False, slots=True)
class _Tenant(_Flow):
    """Its parts are its priorities."""

    priorities: list[int] = field(default_factory=list)
    """The keys of `parts`, sorted."""
    lead: int = 0
    """In this many passes in a row, its rows have gone to the most urgent."""
    stride: int = _UNIT_STRIDE
    """The time between two of its rows, which is in inverse proportion to its weight."""
    turn: tuple[int, int] = (0, 0)
    """The time at which its next row is due, and a serial number to break ties."""

    def take(self, count: int) -> list[Sequence]:
        if not count:
            return []
        self.lead = self.lead + 1 if len(self.priorities) > 1 else 0
        if self.lead > URGENT_LEAD:
            self.lead = 0
            return _Flow.take(self, count)
        rows: list[Sequence] = []
        for priority in self.priorities:
            rows += self.parts[priority].take(count - len(rows))
            if len(rows) == count:
                break
        return rows

    def add_part(self, part: _Flow) -> None:
        self.parts[part.key] = part
        insort(self.priorities, cast(int, part.key))

    def remove_part(self, key: Hashable) -> None:
        del self.parts[key]
        del self.priorities[bisect_left(self.priorities, cast(int, key))]


@dataclass(eq=False, slots=True)
class _Root(_Flow):
    """Its parts are the tenants, which get rows by stride scheduling.

    Each row goes to the tenant that is due first, whose next row is then due one stride later.
    """

    turns: list[tuple[int, int, _Tenant]] = field(default_factory=list)
    """Each tenant with its `turn`, sorted."""
    now: int = 0
    """The time at which the latest row was due."""
    order: Iterator[int] = field(default_factory=itertools.count)

    def take(self, count: int) -> list[Sequence]:
        if count >= len(self.sequences):
            return list(self.sequences)
        if len(self.turns) == 1:
            return self.turns[0][2].take(count)
        rows: dict[_Tenant, int] = {}
        satisfied: list[_Tenant] = []
        for _ in range(count):
            self.now, _, tenant = self.turns.pop(0)
            rows[tenant] = rows.get(tenant, 0) + 1
            if rows[tenant] < len(tenant.sequences):
                self._line_up(tenant, self.now + tenant.stride)
            else:
                satisfied.append(tenant)
        for tenant in satisfied:
            # It cannot save up the turns that it had no sequences for.
            self._line_up(tenant, max(tenant.turn[0] + tenant.stride, self.now))
        return [sequence for tenant, share in rows.items() for sequence in tenant.take(share)]

    def weigh(self, key: Hashable, weight: float) -> None:
        """Add the tenant if it is new, and give it this weight from now on."""
        stride = round(_UNIT_STRIDE / weight)
        if key not in self.parts:
            self.parts[key] = tenant = _Tenant(key, stride=stride)
            self._line_up(tenant, self.now + stride)
        cast(_Tenant, self.parts[key]).stride = stride

    def remove_part(self, key: Hashable) -> None:
        tenant = cast(_Tenant, self.parts.pop(key))
        del self.turns[bisect_left(self.turns, tenant.turn)]

    def _line_up(self, tenant: _Tenant, due: int) -> None:
        tenant.turn = due, next(self.order)
        insort(self.turns, (*tenant.turn, tenant))


class RoundRobin:
    """The sequences in decode. Choosing rows costs in proportion to the rows chosen."""

    def __init__(self) -> None:
        self._root = _Root(None)

    def __len__(self) -> int:
        return len(self._root.sequences)

    def take(self, count: int) -> list[Sequence]:
        """Return the sequences whose turn it is, at most `count` of them."""
        return self._root.take(count)

    def count(self, seq_group: SequenceGroup) -> int:
        flow: _Flow = self._root
        for key in seq_group.owners:
            if key not in flow.parts:
                return 0
            flow = flow.parts[key]
        return len(flow.sequences)

    def add(self, sequence: Sequence) -> None:
        request = sequence.seq_group.request
        self._root.weigh(request.tenant, request.tenant_weight)
        flow: _Flow = self._root
        flow.sequences[sequence] = None
        for key in sequence.seq_group.owners:
            if key not in flow.parts:
                flow.add_part(_Flow(key))
            flow = flow.parts[key]
            flow.sequences[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        flow: _Flow = self._root
        if sequence not in flow.sequences:
            return
        del flow.sequences[sequence]
        for key in sequence.seq_group.owners:
            parent, flow = flow, flow.parts[key]
            del flow.sequences[sequence]
            if not flow.sequences:
                parent.remove_part(key)
