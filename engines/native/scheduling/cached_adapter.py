"""An adapter version as the cache knows it, and the store that owns its memory."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from adapters.identity import AdapterInfo, AdapterRef, Tier


class HostAdapter(Protocol):
    @property
    def info(self) -> AdapterInfo: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def vocab(self) -> int: ...


class AdapterStore(Protocol):
    """The memory that the cache keeps track of."""

    def read(self, ref: AdapterRef, spill: Any = None) -> Future[Any]:
        """Start reading a `HostAdapter` in the background, from its spill if it has one."""

    def spill(self, weights: Any) -> Any:
        """Start saving a private copy, which lasts as long as the returned object does."""

    def in_the_way(self, weights: Any, idle: Iterable[Any]) -> list[Any]:
        """Return those of the idle placed adapters to evict, so that `place` moves little."""

    def place(self, weights: Any) -> Any:
        """Start copying it to the device. The cache has already made room there."""

    def is_ready(self, placed: Any) -> bool: ...
    def free(self, placed: Any) -> None: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class CachedAdapter:
    """One adapter version. It exists while it is wanted or in memory."""

    ref: AdapterRef
    order: int
    requests: dict[int, None] = field(default_factory=dict)
    """The ids of its requests, oldest first. They are parked here while it is not ready."""
    loads: dict[int, bool] = field(default_factory=dict)
    """The ids of the load commands that wait for it. The value is True for one that pins it."""
    waiting_since: float = 0.0
    known: AdapterInfo | None = None
    nbytes: int = 0
    """This and `known` are set by its first read, and stay while it is paused."""
    weights: HostAdapter | None = None
    placed: Any = None
    spill: Any = None
    ready: bool = False
    """True while its requests may run."""
    owed_token: bool = False
    """True from a pause until one of its requests has sampled a token again."""
    pinned: bool = False
    retired: bool = False

    @property
    def info(self) -> AdapterInfo:
        assert self.known
        return self.known

    @property
    def tier(self) -> Tier:
        if self.placed:
            return "device"
        return "host" if self.weights else "disk"

    @property
    def needs_device(self) -> bool:
        return bool(self.requests) or self.pinned or any(self.loads.values())

    @property
    def needs_host(self) -> bool:
        return self.needs_device or bool(self.loads)
