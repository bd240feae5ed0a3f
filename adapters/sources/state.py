"""This module describes what a source holds for an adapter's name."""

from dataclasses import dataclass
from pathlib import Path

from adapters.identity import AdapterRef
from adapters.sources.stores.stored import StoredAdapter

Place = Path | str
"""An adapter lies in a folder, or at a URL in an object store."""


@dataclass(frozen=True)
class FolderState:
    """Without `ref` and `conflict`, the name has no folder."""

    ref: AdapterRef | None = None
    conflict: str | None = None
    changed_at: float = 0.0
    """This is when a local folder's files last changed, or 0 if it has none."""
    copying: bool = False
    stored: StoredAdapter | None = None
    """If the adapter is in an object store, `ref` names its local copy, which may not exist yet."""

    @property
    def place(self) -> Place | None:
        if self.stored:
            return self.stored.url
        return Path(self.ref.path) if self.ref else None
