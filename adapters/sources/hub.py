"""This module downloads what an operator names, or a client if the load route is open."""

import re
from pathlib import Path

from adapters.errors import AdapterError
from adapters.sources.files import FILES, NPY_CONFIG, NPY_WEIGHTS, PEFT_CONFIG, PICKLE, SAFETENSORS
from adapters.sources.folders import absolute
from adapters.sources.hub_snapshot import HubError, get_snapshot

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<subfolder>(/\w[\w.-]*)*)(@(?P<revision>.+))?"
)


def fetch_adapter(source: str) -> Path:
    """Return the folder `source`, or else download it as `owner/repo[/subfolder][@revision]`.

    This call blocks.
    """
    folder = absolute(Path(source))
    if folder.is_file():
        raise AdapterError(f"{source} is a file; give the folder that holds it.")
    if folder.is_dir():
        return folder
    hub_id = _HUB_ID.fullmatch(source)
    if not hub_id:
        raise AdapterError(f"{source} is neither a folder nor a Hub id such as owner/repo.")
    repo, subfolder, revision = hub_id["repo"], hub_id["subfolder"][1:], hub_id["revision"]

    def is_usable(snapshot: Path) -> bool:
        return _has_config_and_weights(snapshot / subfolder)

    def download(files: list[str]) -> Path:
        patterns = [str(Path(subfolder, file)) for file in files]
        snapshot = get_snapshot(repo, revision, patterns, noun="repository", is_usable=is_usable)
        return snapshot.folder / subfolder

    try:
        # The pickle is fetched only if needed, since many repositories hold both forms.
        folder = download([file for file in FILES if file != PICKLE])
        if not (folder / SAFETENSORS).exists():
            folder = download([PICKLE])
    except HubError as error:
        raise AdapterError(f"Cannot get {source}: {error}") from None
    if not folder.is_dir():
        raise AdapterError(
            f"Cannot get {source}: that repository has no adapter there. Add the subfolder: "
            "owner/repo/subfolder."
        )
    return folder


def _has_config_and_weights(folder: Path) -> bool:
    pairs = [(PEFT_CONFIG, SAFETENSORS), (PEFT_CONFIG, PICKLE), (NPY_CONFIG, NPY_WEIGHTS)]
    return any(all((folder / name).is_file() for name in pair) for pair in pairs)
