"""How an adapter is named and described without its tensors. Importing this loads no torch."""

from typing import Literal

from msgspec import Struct

Tier = Literal["device", "host", "disk"]


class AdapterRef(Struct, frozen=True):
    """One version of one adapter folder, as the registry saw it."""

    name: str
    path: str
    version: str
    """Changes whenever the path or its files do. Engines cache by this, never by name."""


class AdapterInfo(Struct, frozen=True):
    """What reading an adapter found."""

    format: str
    digest: str
    """16 hex digits over weights and scales: equal exactly when the maths is."""
    ranks: tuple[int, ...]
    """Distinct, ascending."""
