"""A rule says what becomes of some of vLLM's flags or variables. `table` lists the rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Value = bool | str | list[str]
"""A switch has a bool, a flag that takes several words has a list, and any other has text."""
Changes = dict[str, Any]
"""These are values for fields of `Settings`. A key in capitals is a variable for a library."""


@dataclass(frozen=True)
class Rule:
    """A rule is one row of the table, and of docs/from-vllm.md."""

    usage: str
    """This lists flags and variables with commas between them, each as a usage line has it.

    `--a` is a switch, `--a N` takes a value, `--a N...` takes several, and `--a [N]` may take one.
    `--a JSON` can also be given as `--a.key value`. `--a -b N` has the short name `-b`, and `--a-*`
    stands for every flag that begins so.
    """
    text: str
    """This says what loraplex does instead, in the manual and in messages."""

    def apply(self, value: Value) -> Changes:
        """Return the changes, which are none if the flag has no effect.

        A `ValueError` refuses the flag, and says why.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Mapped(Rule):
    """loraplex has the same setting under another name, or with other values."""

    convert: Callable[[Any], Changes]
    trtllm_only: bool = False
    """If this is true, the flag has no effect on the native engine."""

    def apply(self, value: Value) -> Changes:
        return self.convert(value)


@dataclass(frozen=True)
class Accepted(Rule):
    """The flag changes no answer: loraplex always works that way, or it only tunes vLLM."""

    explain: bool = False
    """If this is true, the start-up log repeats `text`, because the operator may want to act."""

    def apply(self, value: Value) -> Changes:
        return {}


@dataclass(frozen=True)
class Refused(Rule):
    """To ignore the flag would change answers or security, or leave another program waiting."""

    harmless: tuple[Value, ...] = (False,)
    """These values ask for what loraplex does anyway. Charts and scripts often spell them out."""

    def apply(self, value: Value) -> Changes:
        if value not in self.harmless:
            raise ValueError(self.text)
        return {}
