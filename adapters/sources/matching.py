"""This module matches module names against the lists and patterns of a PEFT config.

A config may name every module, so a look-up does not go through all of its entries.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Generic, TypeVar

import regex

from adapters.errors import AdapterError
from adapters.sources.files import PEFT_CONFIG

T = TypeVar("T")

_PLAIN_NAME = re.compile(r"\^?(\w|\\?\.)+")


class NameList:
    """As in PEFT, a string is a regex for the whole name, and a list holds ends of names."""

    def __init__(self, names: list[str] | str) -> None:
        self._regex = names if isinstance(names, str) else None
        self.names = frozenset(() if isinstance(names, str) else names)

    def __contains__(self, module: str) -> bool:
        if self._regex is not None:
            return match(self._regex, module) is not None
        parts = module.split(".") if self.names else []
        return any(".".join(parts[start:]) in self.names for start in range(len(parts)))


class PatternTable(Generic[T]):
    """The first key that matches a module's name, or its end after a dot, gives the value."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._items = list(values.items())
        self._general: list[int] = []
        # A dot matches any character, so plain names are grouped by the lengths of their parts.
        self._plain: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(dict)
        for index, key in enumerate(values):
            if _PLAIN_NAME.fullmatch(key):
                name = key.removeprefix("^").replace("\\", "")
                self._plain[tuple(map(len, name.split(".")))].setdefault(name, []).append(index)
            else:
                self._general.append(index)

    def get(self, module: str) -> T | None:
        candidates = list(self._general)
        for lengths, names in self._plain.items():
            candidates += names.get(_split_end(module, lengths), ())
        for index in sorted(candidates):
            key, value = self._items[index]
            if match(rf"(.*\.)?({key})", module):
                return value
        return None


def match(pattern: str, module: str) -> "regex.Match[str] | None":
    # `re` has no time limit, and would hold the engine's GIL for as long as a pattern backtracks.
    try:
        return regex.fullmatch(pattern, module, timeout=1)
    except (regex.error, TimeoutError, RecursionError) as error:
        raise AdapterError(
            f"{PEFT_CONFIG} holds a regular expression that cannot be used, {pattern!r}: {error}. "
            "Correct it."
        ) from None


def _split_end(module: str, lengths: tuple[int, ...]) -> str:
    """Return the end of the name, read as parts of these lengths with dots between them."""
    start, parts = len(module) - sum(lengths) - len(lengths) + 1, []
    for length in lengths:
        parts.append(module[start : start + length])
        start += length + 1
    return ".".join(parts)
