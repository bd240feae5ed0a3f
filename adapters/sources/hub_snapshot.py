"""This module gets a repository's files from the Hugging Face Hub, or from its cache.

`snapshot_download` waits for its first answer without a deadline, and falls back to the cache after
only some failures. So the Hub is first asked here, and the library runs only if files are missing.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from adapters.errors import LoraplexError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

log = logging.getLogger("loraplex")

CACHED_WAIT_SECONDS = 5.0
"""The Hub has this long to say whether it has a later version of what is in the cache."""
UNCACHED_WAIT_SECONDS = 30.0
"""It has this long to answer if the cache cannot stand in, or HF_HUB_ETAG_TIMEOUT if longer."""
SILENCE_SECONDS = 30.0
"""A silent Hub is not asked about cached files for this long, so that the waits do not add up."""

_silent_until = 0.0


class HubError(LoraplexError):
    """The message completes a sentence such as "Cannot get the model owner/name: "."""


class NoSuchRevisionError(HubError):
    """The repository exists, but has no such branch, tag or commit."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    """The cache names this folder after its commit."""
    listing: Sequence[str] = ()
    """These are the names of all the repository's files, if the Hub gave them."""


def get_snapshot(
    repo: str,
    revision: str | None,
    patterns: list[str],
    ignored: list[str] | None = None,
    *,
    noun: str,
    is_usable: Callable[[Path], bool],
) -> Snapshot:
    """Return a snapshot with the files that match `patterns`, or raise `HubError`. This blocks.

    If the Hub fails, the cached snapshot stands in, provided that `is_usable` accepts its folder.
    `noun` is what messages call the repository, such as "model".
    """
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    def download(*, local_files_only: bool) -> Path:
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=ignored,
            local_files_only=local_files_only,
        )
        return Path(folder)

    try:
        cached = download(local_files_only=True)
    except errors.HFValidationError as error:
        raise _explain(error, noun) from None
    except OSError:
        cached = None
    fallback = cached if cached and is_usable(cached) else None

    if constants.HF_HUB_OFFLINE:
        if fallback:
            return Snapshot(fallback)
        raise HubError("it is not a folder or in the cache, and HF_HUB_OFFLINE is set.")
    try:
        info = _ask_hub(repo, revision, has_fallback=fallback is not None)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        if not fallback or isinstance(error, errors.RevisionNotFoundError):
            raise _explain(error, noun) from None
        log.warning("Using the cached copy of %s, because %s", repo, _describe(error))
        return Snapshot(fallback)

    listing = [file.rfilename for file in info.siblings or []]
    wanted = filter_repo_objects(listing, allow_patterns=patterns, ignore_patterns=ignored)
    latest = cached if cached and cached.name == info.sha else None
    if latest and listing and all((latest / name).is_file() for name in wanted):
        return Snapshot(latest, listing)
    try:
        return Snapshot(download(local_files_only=False), listing)
    except Exception as error:
        raise _explain(error, noun) from None


def _ask_hub(repo: str, revision: str | None, *, has_fallback: bool) -> "ModelInfo":
    """Return the revision's commit and files. Raise `TimeoutError` if the Hub is silent."""
    from huggingface_hub import constants, model_info

    global _silent_until
    if has_fallback and time.monotonic() < _silent_until:
        raise TimeoutError("it gave no answer a moment ago")
    patience = max(UNCACHED_WAIT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
    seconds = CACHED_WAIT_SECONDS if has_fallback else patience
    answer: Future[ModelInfo] = Future()

    def ask() -> None:
        try:
            answer.set_result(model_info(repo, revision=revision, timeout=seconds + 1))
        except Exception as error:
            answer.set_exception(error)

    # The client's own timeout covers neither a name lookup nor an answer that trickles in.
    threading.Thread(target=ask, name="hub-request", daemon=True).start()
    if not wait([answer], seconds).done:
        _silent_until = time.monotonic() + SILENCE_SECONDS
        raise TimeoutError(f"it gave no answer in {seconds:g} s")
    return answer.result()


def _explain(error: BaseException, noun: str) -> HubError:
    from huggingface_hub import errors

    # The library reports most of the Hub's refusals as a miss in the cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.RevisionNotFoundError):
        return NoSuchRevisionError("the repository has no such revision.")
    if isinstance(error, errors.GatedRepoError):
        return HubError("it is gated. Accept its terms on the Hugging Face Hub and set HF_TOKEN.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return HubError(f"there is no such folder or Hub {noun}. For a private one, set HF_TOKEN.")
    return HubError(
        f"it is not a folder, the cache lacks some or all of it, and {_describe(error)}. "
        "Try again when that is mended, or give a local folder."
    )


def _describe(error: BaseException) -> str:
    """Return a clause of one line that says what went wrong."""
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        start, reason = f"the Hub answered {error.response.status_code}", error.server_message
    else:
        start, reason = "the request to the Hub failed", str(error) or type(error).__name__
    line = " ".join((reason or "").split())[:300].rstrip(".")
    return f"{start}: {line}" if line else start
