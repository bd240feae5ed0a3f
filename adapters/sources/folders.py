"""This module finds the folder for an adapter's name, and the version of the files in it.

It does not import torch. It caches no version, and reads the disk only in threads. A look that
hangs, or meets a passing fault, raises `AdapterUnavailableError`.
"""

import asyncio
import os
import re
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from adapters.sources.disk import SLOW_SECONDS, Disk
from adapters.sources.faults import is_folder, raise_if_passing
from adapters.sources.files import stamp
from adapters.sources.listing import Listing, check_root, make_upload_dir
from adapters.sources.paths import has_folder, holds_adapter, real, top_of
from adapters.sources.state import FolderState, Place

SETTLE_SECONDS = 0.5
"""Files count as a version once they have been left alone for this long."""
_STALLED_SECONDS = 30
"""A download's temporary file that is older than this was abandoned."""
_WEIGHTS = r"(adapter_model\.(safetensors|bin)|model\.lora_weights\.npy)"
# These are the temporary names used by rsync, the AWS and Google CLIs, rclone, browsers and `hf
# download`.
_TEMPORARY = re.compile(
    rf"\.{_WEIGHTS}\.\w{{6}}|{_WEIGHTS}\.[0-9A-Fa-f]{{8}}|.*\.incomplete"
    rf"|{_WEIGHTS}.*\.(part|partial|crdownload|gstmp|tmp|aria2)"
)


class AdapterFolders:
    """These are the local folders: those under the roots, and any that a caller gives a name."""

    def __init__(
        self,
        roots: Iterable[Path],
        disk: Disk,
        settle: float = SETTLE_SECONDS,
        upload_dir: Path | None = None,
    ) -> None:
        # Links stay unresolved, so that a root which is swapped by relinking is followed.
        self._read_only = list({real(root): root for root in map(absolute, roots)}.values())
        self._upload_dir = absolute(upload_dir) if upload_dir else None
        self.roots = [*self._read_only, self._upload_dir] if self._upload_dir else self._read_only
        self._disk = disk
        self._settle = settle
        self._listings = [Listing(root, disk) for root in self.roots]

    def close(self) -> None:
        for listing in self._listings:
            listing.close()
        self._disk.close()

    async def check_roots(self) -> None:
        for root in self._read_only:
            await self._disk.look(root, partial(check_root, root))
        if folder := self._upload_dir:
            await self._disk.look(folder, partial(make_upload_dir, folder, self._read_only))

    async def list_names(self, patience: float | None) -> set[str]:
        """Return the names under the roots, at the cost of one listing and one turn for each.

        A root that fails, or takes more than `patience` seconds, gives the names that it last had.
        """
        if updates := [listing.start_update() for listing in self._listings]:
            await asyncio.wait(updates, timeout=patience)
        return set().union(*(listing.names for listing in self._listings))

    @property
    def groups(self) -> set[str]:
        """Return the roots' subfolders that were last seen to hold only other adapters' folders."""
        return set().union(*(listing.tree.groups for listing in self._listings))

    async def state(self, name: str, folder: Path | None = None) -> FolderState:
        """Return what the disk holds for a name now, even if a copy is half done."""
        if not folder and self._is_out_of_reach(name):
            raise self._disk.timed_out()
        seen = await self._disk.look((name, folder), partial(self._state, name, folder))
        listed = any(name in listing.tree.adapters for listing in self._listings)
        if not folder and listed != bool(seen.ref):
            for listing in self._listings:
                listing.tree.doubt(name)
        return seen

    async def changed_names(
        self, known: Mapping[str, AdapterRef | None], named: Mapping[str, Path]
    ) -> list[str]:
        """Return the names whose folders no longer hold the version given for them.

        `named` has the folders that were given a name. A folder that cannot be looked at just now
        counts as unchanged.
        """

        def differs(name: str) -> bool:
            seen = self._state(name, named.get(name))
            return seen.ref != known[name] or seen.conflict is not None

        names = [name for name in known if name in named or not self._is_out_of_reach(name)]
        answers = await self._disk.survey(names, differs)
        return [name for name, changed in answers.items() if changed]

    async def settled_state(self, name: str, folder: Path | None = None) -> FolderState:
        """Return the state once the files stop changing, or with `copying` set if they go on.

        A copy puts the new config beside the old weights for a while. That would load, and give
        answers that neither version gives.
        """
        seen = await self.state(name, folder)
        # An upload takes its place whole. Waiting for another replica's uploads to pause would keep
        # an old version in service for as long as they go on.
        if seen.ref and self._upload_dir and Path(seen.ref.path).is_relative_to(self._upload_dir):
            return seen
        for _ in range(2):
            if not seen.ref:
                return seen
            # The wait is capped, because a file server's clock may be ahead of ours.
            await asyncio.sleep(
                min(self._settle, max(0, seen.changed_at + self._settle - time.time()))
            )
            downloading = await self._disk.look(
                seen.ref, partial(_downloading, Path(seen.ref.path))
            )
            before, seen = seen, await self.state(name, folder)
            if downloading:
                break
            if seen == before:
                return seen
        return FolderState(seen.ref, seen.conflict, copying=seen.ref is not None)

    async def confine(self, path: str) -> Path:
        """Return the folder that a client's `path` names, which must lie under a root.

        A relative path starts at a root.
        """
        return await self._disk.look(path, partial(self._confine, path))

    def _state(self, name: str, folder: Path | None) -> FolderState:
        if folder:
            folders = [folder] if is_folder(folder) else []
        else:
            roots = [listing.root for listing in self._listings_for(name)]
            folders = [root / name for root in roots if has_folder(root, name)]
        if len(folders) > 1:
            # Several roots may have a folder `acme` for the adapters `acme/...`.
            folders = list(filter(holds_adapter, folders)) or folders[:1]
        if not folders:
            return FolderState()
        if len(folders) > 1 and len({os.path.realpath(folder) for folder in folders}) > 1:
            return conflict_of(folders)
        ref, changed_at = stamp(name, folders[0])
        return FolderState(ref, changed_at=changed_at)

    def _listings_for(self, name: str) -> list[Listing]:
        """Leave out a root that does not answer, if the name was last seen only in others."""
        holders = [one for one in self._listings if name in one.tree.adapters]
        holders = holders or [one for one in self._listings if top_of(name) in one.tree.tops]
        if not holders:
            return self._listings
        return [one for one in self._listings if one in holders or one.silence < SLOW_SECONDS]

    def _is_out_of_reach(self, name: str) -> bool:
        """Return whether the name needs a root that is past the deadline. No thread goes there."""
        return any(one.silence > self._disk.timeout for one in self._listings_for(name))

    def _confine(self, path: str) -> Path:
        candidates = [*(root / path for root in self.roots), Path(path)]
        inside = []
        if path.isprintable():
            for folder in map(absolute, candidates):
                if self._may_load(folder):
                    inside.append(folder)
        if not inside:
            raise AdapterError(
                f"{path!r} is not under an --adapters folder. Put the adapter in one, or start the "
                "server with --adapters DIR for the folder that holds it."
            )
        found = {os.path.realpath(folder): folder for folder in inside if is_folder(folder)}
        if len(found) > 1:
            raise AdapterError(
                f"{path!r} is in more than one --adapters folder. Give the whole path."
            )
        if not found:
            raise AdapterError(
                f"{path!r} is not a folder on this server. This route downloads nothing: "
                "copy the adapter under an --adapters folder first."
            )
        return found.popitem()[1]

    def _may_load(self, folder: Path) -> bool:
        # A folder that has a name is served anyway, even if a link leads to it.
        for root in self.roots:
            if folder.is_relative_to(root) and has_folder(root, str(folder.relative_to(root))):
                return True
        # Any other folder of --upload-dir may be an upload that is still arriving.
        return any(real(root) in real(folder).parents for root in self._read_only)


def conflict_of(places: Iterable[Place]) -> FolderState:
    listed = " and ".join(printable(str(place)) for place in places)
    return FolderState(conflict=f"More than one folder has this name: {listed}. Rename one.")


def absolute(path: Path) -> Path:
    """Return the absolute path, with `~` and `..` resolved but symbolic links kept."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def printable(text: str) -> str:
    """Escape whatever cannot be printed. A file's name may hold bytes that are not text."""
    return text if text.isprintable() else ascii(text)[1:-1]


def _downloading(folder: Path) -> bool:
    """Return whether the folder has a temporary file that a download wrote to recently."""
    for place in (folder, folder / ".cache/huggingface/download"):
        try:
            with os.scandir(place) as entries:
                temporary = [entry for entry in entries if _TEMPORARY.fullmatch(entry.name)]
            if any(time.time() - entry.stat().st_ctime < _STALLED_SECONDS for entry in temporary):
                return True
        except OSError as error:
            raise_if_passing(error)
    return False
