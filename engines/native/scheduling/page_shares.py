"""Counts the KV pages of each tenant, adapter and request, to choose whom to preempt.

Tenants are compared by their pages for each unit of their weight.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import cast

from engines.native.scheduling.page_groups import NO_PAGE
from engines.native.scheduling.sequence import Sequence, SequenceGroup

TENANT_MARGIN = 1.1
"""Another tenant is a rival only by this margin.

Tenants that are about level thus each preempt their own sequences. Otherwise they would lose
equally many, whatever their weights.
"""
_PRIORITY_LEVEL = 1
"""The place of the priority among a request's `owners`."""


@dataclass(eq=False, slots=True)
class _Flow:
    """A tenant, one of its priorities, an adapter or a request, or all of them together."""

    pages: int = 0
    weight: float = 1.0
    parts: dict[Hashable, "_Flow"] = field(default_factory=dict)
    sequences: dict[Sequence, int] = field(default_factory=dict)
    """A request's sequences, oldest first, with the pages that each has."""


class PageShares:
    """A page that several sequences share counts for each of them."""

    def __init__(self) -> None:
        self._root = _Flow()

    @property
    def tenants(self) -> int:
        """Return how many tenants hold pages."""
        return len(self._root.parts)

    def recount(self, sequence: Sequence) -> None:
        """Call this whenever the number of the sequence's pages has changed."""
        owners, flows = sequence.seq_group.owners, [self._root]
        for key in owners:
            if key not in flows[-1].parts:
                flows[-1].parts[key] = _Flow()
            flows.append(flows[-1].parts[key])
        if sequence not in flows[-1].sequences:
            flows[1].weight = sequence.seq_group.request.tenant_weight
        request, table = flows[-1], sequence.page_table
        pages = len(table) - table.count(NO_PAGE)
        change = pages - request.sequences.get(sequence, 0)
        request.sequences[sequence] = pages
        if not pages:
            del request.sequences[sequence]
        for flow in flows:
            flow.pages += change
        for parent, owner in zip(flows, owners, strict=False):
            if not parent.parts[owner].pages:
                del parent.parts[owner]

    def held_by(self, seq_group: SequenceGroup) -> dict[Sequence, int]:
        """Return the request's sequences that have pages, oldest first."""
        flow = self._root
        for key in seq_group.owners:
            if key not in flow.parts:
                return {}
            flow = flow.parts[key]
        return flow.sequences

    def everyone(self) -> Iterator[Sequence]:
        """Yield all sequences that have pages, those of the richest owners first."""
        return _richest_first([self._root])

    def tenants_share(self, seq_group: SequenceGroup) -> float:
        """Return the pages that the request's tenant holds for each unit of its weight."""
        tenant = self._root.parts.get(seq_group.request.tenant)
        return tenant.pages / tenant.weight if tenant else 0.0

    def less_urgent(self, seq_group: SequenceGroup) -> Iterator[Sequence]:
        """Yield the sequences of its tenant's less urgent requests, the least urgent first."""
        request = seq_group.request
        if tenant := self._root.parts.get(request.tenant):
            later = [key for key in tenant.parts if cast(int, key) > request.priority]
            for priority in sorted(cast(list[int], later), reverse=True):
                yield from _richest_first([tenant.parts[priority]])

    def rivals(
        self, seq_group: SequenceGroup, least: Callable[[int], int], *, any_priority: bool = False
    ) -> Iterator[Sequence]:
        """Yield the sequences of those who hold more pages than the request's owners do.

        First come the other tenants, then its tenant's other adapters, then its adapter's other
        requests. `least` is given the pages of its own flow, and says how many a rival of the
        same weight must have. Its tenant's requests of another priority are rivals only with
        `any_priority`.
        """
        flow = self._root
        for level, key in enumerate(seq_group.owners):
            own = flow.parts.get(key)
            if any_priority or level != _PRIORITY_LEVEL:
                threshold: float = least(own.pages if own else 0)
                if flow is self._root:
                    threshold *= TENANT_MARGIN / seq_group.request.tenant_weight
                others = (part for part in flow.parts.values() if part is not own)
                rivals = [part for part in others if part.pages / part.weight >= threshold]
                yield from _richest_first(rivals)
            if own is None:
                return
            flow = own


def _richest_first(flows: list[_Flow]) -> Iterator[Sequence]:
    """Among equals the newest comes first, and so does a request's newest sequence."""
    flows.sort(key=lambda flow: flow.pages / flow.weight)
    for flow in reversed(flows):
        yield from reversed(flow.sequences)
        yield from _richest_first(list(flow.parts.values()))
