"""This module checks `--upload-dir` and makes the folder ready, before the model loads."""

import logging
import os
from pathlib import Path

from adapters.errors import AdapterError
from adapters.sources.folders import absolute
from adapters.sources.uploads import UploadFolder
from app.settings import Settings

log = logging.getLogger("loraplex")


def prepare_upload_dir(settings: Settings) -> None:
    """Raise an `AdapterError` if the folder cannot take uploads. This call blocks."""
    if settings.upload_dir is None:
        return
    folder, flag = absolute(settings.upload_dir), f"--upload-dir {settings.upload_dir}"
    for root in settings.adapters:
        if isinstance(root, Path) and _overlap(folder, absolute(root)):
            raise AdapterError(
                f"{flag} overlaps --adapters {root}, which the server never writes to. Give "
                "uploads a folder of their own; they are served from there without --adapters."
            )
    try:
        UploadFolder(folder).prepare()
    except OSError as error:
        raise AdapterError(
            f"{flag}: {error.strerror}. Give a folder that the server's user can write to."
        ) from None
    if not (settings.admin_key or settings.tenants or settings.allow_runtime_lora_updating):
        log.warning(
            "Nobody may upload to --upload-dir yet. Add --admin-key, --tenants or "
            "--allow-runtime-lora-updating."
        )


def _overlap(one: Path, other: Path) -> bool:
    one, other = Path(os.path.realpath(one)), Path(os.path.realpath(other))
    return one.is_relative_to(other) or other.is_relative_to(one)
