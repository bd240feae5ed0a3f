"""This module pages, searches and sorts the dashboard's table of the base model and the adapters.

A poll reads the live figures of one page of rows. Whatever must visit every adapter is kept for a
time that grows with their number, so its cost in each second stays the same however many there are.
"""

import heapq
import math
import operator
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from adapters.sources.folders import printable
from app.observability.metrics import TIERS
from app.serving.entry import RegistryEntry
from app.serving.model_row import ModelRow, describe_model, status_of
from app.serving.names import MAX_NAME
from app.serving.service import Service
from app.serving.survey import Survey
from engines.protocol import Resident

T = TypeVar("T")

PAGE_ROWS = 20
RESIDENTS_SHOWN = 48
ADAPTERS_PER_SECOND = 2500
"""A result that took a visit to this many adapters is reused for one second."""
ORDER_SECONDS = 2.0
"""Rows keep their order for at least this long, so that they can be read."""
VIEWS_KEPT = 8
_BASE = ""
"""This stands for the base model in a list of names, since a folder can have its real name."""


@dataclass(frozen=True)
class View:
    """A view chooses and orders the rows."""

    search: str = ""
    show: str = ""
    """This is `unusable` for those adapters alone."""
    sort: str = ""
    """This is `wait`, `refusals` or `name`. Any other value sorts by tokens."""


@dataclass(frozen=True)
class ModelPage:
    listed: bool
    """Until the folders are listed, only the base model has a row."""
    rows: list[ModelRow]
    page: int
    pages: int
    matches: int
    adapters: int
    unusable: int
    unchecked: int


@dataclass(frozen=True)
class _Census:
    names: list[str]
    """These are the adapters' names in alphabetical order."""
    unusable: list[str]
    unchecked: list[str]
    """Nobody has looked into these folders yet. The newest comes last."""


@dataclass(frozen=True)
class _Residents:
    by_version: Mapping[str, Resident]
    by_tier: dict[str, dict[str, Any]]


class _Reused(Generic[T]):
    """This keeps the latest few results, and computes one again once it is `seconds` old."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[float, T]] = {}

    def get(self, key: Hashable, seconds: float, compute: Callable[[], T]) -> T:
        now = time.monotonic()
        if key not in self._results or now >= self._results[key][0] + seconds:
            self._results.pop(key, None)
            if len(self._results) == VIEWS_KEPT:
                del self._results[next(iter(self._results))]
            self._results[key] = (now, compute())
        return self._results[key][1]


class ModelTable:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._survey = Survey(service.registry)
        self._census: _Reused[_Census] = _Reused()
        self._orders: _Reused[list[str]] = _Reused()
        self._in_memory: _Reused[_Residents] = _Reused()
        self._resident_count = 0

    async def page(self, view: View, number: int) -> ModelPage:
        """Return a page of rows. The first is number 0, and one past the end gives the last."""
        service, entries = self._service, await self._survey.entries()
        keep = len(entries) / ADAPTERS_PER_SECOND
        census = self._census.get(self._survey.listed, keep, lambda: self._count(entries))
        waits = self._present_waits()
        # A view is worked out again at once if an adapter has come, gone or broken.
        key = (view, len(census.names), len(census.unusable))
        order = self._orders.get(
            key, max(ORDER_SECONDS, keep), lambda: self._order(view, census, waits)
        )
        pages = max(1, math.ceil(len(order) / PAGE_ROWS))
        number = min(number, pages - 1)
        shown = order[number * PAGE_ROWS : (number + 1) * PAGE_ROWS]
        rows, residents = [], self._residents().by_version
        for name in shown:
            if name == _BASE or name in entries:
                model = name or service.registry.base_name
                queued = waits.get(model, [])
                rows.append(describe_model(service, model, entries.get(name), residents, queued))
        if service.lifecycle.state == "ready":
            self._survey.check([name for name in shown if name in entries], census.unchecked)
        counts = map(len, (order, census.names, census.unusable, census.unchecked))
        return ModelPage(self._survey.listed, rows, number, pages, *counts)

    def tiers(self) -> dict[str, dict[str, Any]]:
        """Return each tier's counters, how many adapters it holds, and the first few of them."""
        by_tier = self._residents().by_tier
        return {tier: self._service.metrics.cache_counts(tier) | by_tier[tier] for tier in TIERS}

    def _count(self, entries: Mapping[str, RegistryEntry]) -> _Census:
        residents = self._residents().by_version
        names = sorted(name for name, entry in entries.items() if not entry.missing)
        faulty = (name for name in names if entries[name].error)
        unusable = [name for name in faulty if status_of(entries[name], residents) == "unusable"]
        unchecked = [name for name, entry in entries.items() if not entry.refreshed_at]
        return _Census(names, unusable, unchecked)

    def _present_waits(self) -> dict[str, list[float]]:
        """Return, by model, how long each queued request has waited. `--max-queue` bounds this."""
        now = time.perf_counter()
        waits: dict[str, list[float]] = {}
        for ticket in self._service.admission.queue:
            waits.setdefault(ticket.model, []).append(now - ticket.arrived)
        return waits

    def _order(self, view: View, census: _Census, waits: Mapping[str, list[float]]) -> list[str]:
        base = self._service.registry.base_name
        names = census.unusable if view.show == "unusable" else [_BASE, *census.names]
        if search := view.search.strip()[:MAX_NAME].casefold():
            names = [name for name in names if search in printable(name or base).casefold()]
        if view.sort == "name":
            return names
        figures = self._figures(view.sort, waits)
        if base in figures:
            figures[_BASE] = figures[base]
        used = sorted((name for name in names if name in figures), key=lambda n: -figures[n])
        return used + [name for name in names if name not in figures]

    def _figures(self, sort: str, waits: Mapping[str, list[float]]) -> dict[str, float]:
        """Return the figure to sort by, for each model that is in use or was so lately."""
        usage = self._service.metrics.usage
        if sort == "wait":
            figures = usage.by_model(lambda used: used.longest_wait, max)
            for model, seconds in waits.items():
                figures[model] = max(figures.get(model, 0), *seconds)
        elif sort == "refusals":
            figures = usage.by_model(lambda u: sum(u.refusals.values()) + u.errors, operator.add)
        else:
            figures = usage.by_model(lambda used: used.tokens, operator.add)
        return dict.fromkeys(waits, 0.0) | figures

    def _residents(self) -> _Residents:
        """Return the adapters in memory. An engine may build this mapping anew for each reader."""
        keep = self._resident_count / ADAPTERS_PER_SECOND
        return self._in_memory.get(None, keep, self._list_residents)

    def _list_residents(self) -> _Residents:
        by_version = self._service.engine.residents
        self._resident_count = len(by_version)
        by_tier = {}
        for tier in TIERS:
            residents = [r for r in by_version.values() if r.tier == tier]
            first = heapq.nsmallest(RESIDENTS_SHOWN, residents, key=lambda r: r.name)
            by_tier[tier] = {"count": len(residents), "adapters": first}
        return _Residents(by_version, by_tier)
