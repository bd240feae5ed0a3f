"""This module finds an adapter's files and computes their version. It does not import torch."""

import hashlib
import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from requests.utils import guess_json_utf

from adapters.errors import AdapterError
from adapters.identity import AdapterRef
from adapters.sources.faults import is_file, is_folder, raise_if_passing

PEFT_CONFIG = "adapter_config.json"
SAFETENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
NPY_CONFIG = "model.lora_config.npy"
NPY_WEIGHTS = "model.lora_weights.npy"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
ADDED_TOKENS = "added_tokens.json"
GENERATION_CONFIG = "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = (
    *(PEFT_CONFIG, SAFETENSORS, PICKLE, NPY_CONFIG, NPY_WEIGHTS),
    *(TOKENIZER, TOKENIZER_CONFIG, ADDED_TOKENS, "chat_template.jinja", "chat_template.json"),
    *(TOOL_TEMPLATE, GENERATION_CONFIG),
)
"""These files can change an answer. Logs, model cards and optimiser states cannot."""
COPY_PREFIX = ".loraplex-copy-"
"""This begins the name of a folder that holds a local copy of one version in an object store."""


@dataclass(frozen=True)
class AdapterFiles:
    format: Literal["peft", "triton-npy"]
    config: Path
    weights: Path


def stamp(name: str, folder: str | Path) -> tuple[AdapterRef, float]:
    """Return the folder's present version and when its files last changed, without opening them.

    The change time catches what the modification time misses: `cp -p` and `rsync -t` set that back.
    The name is part of the version, so that two names for one folder are unloaded separately.
    """
    if str(folder).rpartition("/")[2].startswith(COPY_PREFIX) and is_folder(folder):
        return copy_ref(name, str(folder)), 0.0
    seen: list[object] = []
    changed = 0.0
    for file in FILES:
        try:
            info = os.stat(f"{folder}/{file}")  # noqa: PTH116 (Path would triple the cost)
        except OSError as error:
            raise_if_passing(error)
            continue
        seen += file, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
        changed = max(changed, info.st_ctime)
    return _ref(name, str(folder), seen), changed


def copy_ref(name: str, folder: str) -> AdapterRef:
    """Return a local copy's version. A copy never changes, so this is known before it is made."""
    return _ref(name, folder, [COPY_PREFIX])


def _ref(name: str, folder: str, seen: list[object]) -> AdapterRef:
    # Caches are keyed on the version, so no choice of name may give another adapter's.
    version = hashlib.blake2b(ascii([name, folder, *seen]).encode(), digest_size=16).hexdigest()
    return AdapterRef(name, folder, version)


def ref_of(name: str, folder: str | Path) -> AdapterRef:
    return stamp(name, folder)[0]


def find_files(folder: Path) -> AdapterFiles:
    """Choose the files as PEFT does, and refuse placeholders such as Git LFS pointers."""
    try:
        present = {path.name for path in folder.iterdir()}
    except NotADirectoryError:
        raise AdapterError(f"{folder} is a file; give the folder that holds it.") from None
    except OSError as error:
        raise_if_passing(error)
        raise AdapterError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    if weights := next((file for file in (SAFETENSORS, PICKLE) if file in present), None):
        files = AdapterFiles("peft", folder / PEFT_CONFIG, folder / weights)
    elif present & {NPY_CONFIG, NPY_WEIGHTS}:
        files = AdapterFiles("triton-npy", folder / NPY_CONFIG, folder / NPY_WEIGHTS)
    else:
        raise AdapterError(_why_no_weights(folder, present))
    for file in (files.config, files.weights):
        if file.name not in present:
            raise AdapterError(
                f"{file.name} is missing; the folder holds {_some(present)}. "
                "Add the file under that name, or wait for the copy to end."
            )
        _check_file(file)
    return files


def read_text(file: Path, errors: str = "strict") -> str:
    """Read one of an adapter's text files, in UTF-8, UTF-16 or UTF-32, with or without a BOM.

    The encoding follows from a BOM or from zeros among the first four bytes. A statistical
    detector would sometimes take short UTF-8 for something else. `errors` is as in `bytes.decode`.
    A passing fault raises `AdapterUnavailableError`, and any other the `OSError` itself.
    """
    try:
        data = file.read_bytes()
    except OSError as error:
        raise_if_passing(error)
        raise
    return data.decode(guess_json_utf(data) or "utf-8", errors)


def read_json(file: Path) -> Any:
    """Parse a JSON file, or raise `AdapterError`.

    Only the ASCII parts of these files matter, so one in a legacy code page is accepted too.
    """
    try:
        return json.loads(read_text(file, errors="replace"))
    except OSError as error:
        raise unreadable(file, error) from None
    except (ValueError, RecursionError) as error:
        raise AdapterError(
            f"{file.name} is not valid JSON ({error}). Correct it, or copy it again."
        ) from None


def file_size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError as error:
        raise_if_passing(error)
        raise unreadable(file, error) from None


def unreadable(file: Path, error: OSError) -> AdapterError:
    return AdapterError(f"{file.name} cannot be read: {error.strerror}.")


def _check_file(file: Path) -> None:
    try:
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(file.stat().st_mode):
            raise AdapterError(f"{file.name} is not a regular file. Copy the adapter again.")
        with file.open("rb") as stream:
            start = stream.read(64).lower()
    except OSError as error:
        raise_if_passing(error)
        if isinstance(error, FileNotFoundError) and file.is_symlink():
            raise AdapterError(
                f"{file.name} is a link to a file that does not exist. Folders in the Hugging Face "
                "cache hold links: copy them with `cp -rL`."
            ) from None
        raise AdapterError(
            f"{file.name} cannot be read: {error.strerror}. The server's user needs to read it."
        ) from None
    if not start:
        raise AdapterError(f"{file.name} is empty. Wait for the copy to end, or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise AdapterError(
            f"{file.name} is a Git LFS pointer, not the file. Run `git lfs pull` in the clone."
        )
    if start.lstrip().startswith((b"<!doctype html", b"<html")):
        raise AdapterError(
            f"{file.name} is a web page, not the file. Download it with `hf download`, or from "
            "the /resolve/ address instead of /blob/."
        )


def _why_no_weights(folder: Path, present: set[str]) -> str:
    if nested := {name for name in present if is_file(folder / name / PEFT_CONFIG)}:
        return (
            f"The folder holds no adapter itself, but has some one level down: {_some(nested)}. "
            f"Name the one that you want, as in {f'{folder.name}/{min(nested)}'!r}."
        )
    if "config.json" in present and PEFT_CONFIG not in present:
        return (
            "The folder holds a whole model (config.json), not an adapter. Serve it as the model, "
            "or save the adapter with save_pretrained before merging."
        )
    return (
        f"The folder has no {SAFETENSORS}, {PICKLE} or {NPY_WEIGHTS}; it holds {_some(present)}. "
        "Wait for the copy to end, or save the adapter with PEFT's save_pretrained. Archives, "
        "GGUF and MLX files are not read."
    )


def _some(names: set[str]) -> str:
    shown = ", ".join(repr(name) for name in sorted(names)[:8]) or "nothing"
    return f"{shown} and {len(names) - 8} more" if len(names) > 8 else shown
