"""This module says which files an upload holds. The server and `adapter push` both go by it."""

import re
from collections.abc import Collection

from adapters.errors import AdapterError
from adapters.sources.files import (
    FILES,
    NPY_CONFIG,
    NPY_WEIGHTS,
    PEFT_CONFIG,
    PICKLE,
    SAFETENSORS,
    TOKENIZER,
)

MAX_FILES = 32
CONVERT = "`loraplex adapter convert` writes the adapter as a folder with safetensors."

_OTHER_WEIGHTS = (PICKLE, NPY_CONFIG, NPY_WEIGHTS)
_KEPT = (
    *(file for file in FILES if file not in _OTHER_WEIGHTS),
    # The rest make the upload as complete for PEFT and transformers as the folder it came from.
    *("special_tokens_map.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model"),
    *("preprocessor_config.json", "processor_config.json", "README.md"),
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[A-Za-z0-9_-]{1,64}\.jinja")
_MAX_BYTES = {PEFT_CONFIG: 4 * 2**20, TOKENIZER: 64 * 2**20}
_MAX_OTHER_BYTES = 16 * 2**20


def is_upload_file(file: str) -> bool:
    """Return whether an upload may hold this file.

    This check is all that keeps a file name from a client inside the adapter's folder.
    """
    return file in _KEPT or _NAMED_TEMPLATE.fullmatch(file) is not None


def check_file_name(file: str) -> None:
    if file in _OTHER_WEIGHTS:
        raise AdapterError(f"An upload's weights must be {SAFETENSORS}, not {file}. {CONVERT}")
    if not is_upload_file(file):
        raise AdapterError(
            f"An upload cannot hold {file[:200]!r}. Leave it out, or use `loraplex adapter push`, "
            f"which picks the files. These names are taken: {', '.join(dict.fromkeys(_KEPT))}."
        )


def check_complete(files: Collection[str]) -> None:
    if missing := [file for file in (PEFT_CONFIG, SAFETENSORS) if file not in files]:
        raise AdapterError(
            f"The upload lacks {' and '.join(missing)}. It replaces the whole folder, so send "
            "every file of the adapter, each in a part named `files`."
        )


def max_file_bytes(file: str) -> int | None:
    """Return the limit on one file. The weights have none but that of the whole upload."""
    return None if file == SAFETENSORS else _MAX_BYTES.get(file, _MAX_OTHER_BYTES)
