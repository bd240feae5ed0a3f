"""This module downloads what an operator names, or a client if the load route is open."""

import re
from pathlib import Path

from adapters.errors import AdapterError
from adapters.sources.files import FILES, PICKLE, SAFETENSORS
from adapters.sources.folders import absolute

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

    from huggingface_hub import errors, snapshot_download

    def download(files: list[str]) -> Path:
        patterns = [str(Path(subfolder, file)) for file in files]
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), subfolder)

    try:
        # The pickle is fetched only if needed, since many repositories hold both forms.
        folder = download([file for file in FILES if file != PICKLE])
        if not (folder / SAFETENSORS).exists():
            folder = download([PICKLE])
        if folder.is_dir():
            return folder
        problem = "that repository has no adapter there. Add the subfolder: owner/repo/subfolder."
    except errors.RevisionNotFoundError:
        problem = "the repository has no such revision."
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        problem = explain_hub_error(error, "repository")
    raise AdapterError(f"Cannot get {source}: {problem}")


def explain_hub_error(error: Exception, noun: str) -> str:
    """Say why a download failed, and what to do. `noun` is what was sought, such as "model"."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its terms on the Hugging Face Hub and set HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"there is no such folder or Hub {noun}. For a private one, set HF_TOKEN."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not a folder, is not in the cache, and the Hub did not supply it."
    return f"the download failed: {error}"
