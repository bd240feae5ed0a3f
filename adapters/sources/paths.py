"""This module says which paths under a root are adapters' names. It keeps a client's name inside.

A name is a path of up to three parts. A link directly in the root is the operator's, and is
followed anywhere. A link further down may have come with a trainer's output, so it may not leave.
"""

import os
from pathlib import Path

from adapters.sources.faults import is_file, is_folder, is_link
from adapters.sources.files import NPY_CONFIG, NPY_WEIGHTS, PEFT_CONFIG, PICKLE, SAFETENSORS

MAX_DEPTH = 3
ADAPTER_FILES = frozenset({PEFT_CONFIG, SAFETENSORS, PICKLE, NPY_CONFIG, NPY_WEIGHTS})
"""A folder with any of these holds an adapter, or a part of one."""
_DEBRIS = frozenset({"lost+found", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})


def is_subfolder_name(name: str) -> bool:
    """Return whether a name is a single path component that is not hidden."""
    return 0 < len(name) <= 255 and name[0] != "." and "/" not in name and name not in _DEBRIS


def is_folder_name(name: str) -> bool:
    """Return whether a name is a relative path that is not too deep and has no hidden part."""
    return name.count("/") < MAX_DEPTH and all(map(is_subfolder_name, name.split("/")))


def top_of(name: str) -> str:
    return name.partition("/")[0]


def holds_adapter(folder: Path) -> bool:
    return any(is_file(folder / file) or is_link(folder / file) for file in ADAPTER_FILES)


def has_folder(root: Path, name: str) -> bool:
    """Return whether the root has a folder that answers to this name. This call blocks.

    A folder below the first level answers only if it holds an adapter, which a run's logs do not.
    """
    if not (is_folder_name(name) and is_folder(root / name)):
        return False
    if "/" not in name:
        return True
    parents = [str(parent) for parent in Path(name).parents[:-1]]
    if not all(may_enter(root, parent) for parent in parents):
        return False
    if is_link(root / name) and not link_stays_inside(root, name):
        return False
    return holds_adapter(root / name)


def may_enter(root: Path, name: str) -> bool:
    """Return whether the folders inside this one have names. No name leads through a loop."""
    if not is_link(root / name):
        return True
    return "/" not in name and not real(root).is_relative_to(real(root / name))


def link_stays_inside(root: Path, name: str) -> bool:
    """Return whether a link below the first level leads to another folder of the root."""
    link = root / name
    target = real(link)
    if real(link.parent).is_relative_to(target):
        return False
    return target.is_relative_to(real(root)) or target.is_relative_to(real(root / top_of(name)))


def real(path: Path) -> Path:
    """Follow every link. Unlike `Path.resolve`, this does not raise for a loop."""
    return Path(os.path.realpath(path))
