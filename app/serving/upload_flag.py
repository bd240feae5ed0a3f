"""This module makes `--upload-dir` ready, before the model loads."""

import logging

from adapters.errors import AdapterError
from adapters.sources.folders import absolute
from adapters.sources.uploads import UploadFolder
from app.settings import Settings

log = logging.getLogger("loraplex")


def prepare_upload_dir(settings: Settings) -> None:
    """Raise an `AdapterError` if the folder cannot take uploads. This call blocks."""
    assert settings.upload_dir
    try:
        UploadFolder(absolute(settings.upload_dir)).prepare()
    except OSError as error:
        raise AdapterError(
            f"--upload-dir {settings.upload_dir}: {error.strerror}. "
            "Give a folder that the server can write."
        ) from None
    if not (settings.admin_key or settings.tenants or settings.allow_runtime_lora_updating):
        log.warning(
            "Nobody may upload to --upload-dir yet. Add --admin-key, --tenants or "
            "--allow-runtime-lora-updating."
        )
