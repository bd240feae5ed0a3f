"""This module knows every flag of `serve`, ours and vLLM's, under each of its spellings."""

from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal, get_origin

from app.cli.usage import UsageError
from app.cli.vllm.rules import Mapped, Rule, Value
from app.cli.vllm.table import TABLE
from app.cli.vllm.values import to
from app.settings import Settings, flag_name

Takes = Literal["nothing", "one", "one or nothing", "object", "several"]


@dataclass(frozen=True)
class Flag:
    """This is a flag or one of vLLM's variables."""

    name: str
    takes: Takes
    rule: Rule
    short_name: str | None = None
    adds: bool = False
    """If this is true, a repeated flag adds to its list. Any other keeps its last value."""


@dataclass(frozen=True)
class Argument:
    """This is one use of a flag. A value of None unsets it."""

    flag: Flag
    value: Value | None
    written: str
    """This is the name as the user wrote it, for messages."""


def _own_flag(field: str) -> Flag:
    name, annotation = flag_name(field), Settings.model_fields[field].annotation
    takes: Takes = "one"
    if annotation in (bool, bool | None):
        takes = "nothing"
    elif annotation == str | list[str] | None:
        takes = "several"
    elif get_origin(annotation) is dict:
        takes = "object"
    adds = get_origin(annotation) is list or field == "api_key"
    return Flag(name, takes, Mapped(name, "The same.", to(field)), adds=adds)


def _table_flag(usage: str, rule: Rule) -> Flag:
    name, *rest = usage.split()
    short_name = rest.pop(0) if rest and rest[0].startswith("-") else None
    placeholder = rest[0] if rest else ""
    takes: Takes = "one"
    if name.endswith("*") or placeholder.startswith("["):
        takes = "one or nothing"
    elif not placeholder:
        takes = "nothing"
    elif placeholder == "JSON":
        takes = "object"
    elif placeholder.endswith("..."):
        takes = "several"
    return Flag(name, takes, rule, short_name)


CONFIG = Flag("--config", "one", Rule("--config FILE", "A YAML file of flags."))
OWN_FLAGS = {flag.name: flag for flag in map(_own_flag, Settings.model_fields)}

_IN_TABLE = [_table_flag(usage, rule) for rule in TABLE for usage in rule.usage.split(", ")]
VARIABLES = [flag for flag in _IN_TABLE if flag.name.startswith("VLLM_")]
_FAMILIES = [flag for flag in _IN_TABLE if flag.name.endswith("*")]
_SHORT_NAMES = {flag.short_name: flag for flag in _IN_TABLE if flag.short_name}
# A row of the table replaces our flag of the same name, since it knows vLLM's values too.
_FLAGS = {
    flag.name: flag
    for flag in [*OWN_FLAGS.values(), CONFIG, *_IN_TABLE]
    if flag not in VARIABLES and flag not in _FAMILIES
}
MODEL = _FLAGS["--model"]


def _spellings() -> dict[str, tuple[Flag, bool]]:
    """Return each long spelling with its flag, and whether it turns a switch on."""
    spellings = {name: (flag, True) for name, flag in _FLAGS.items()}
    for name, flag in _FLAGS.items():
        if flag.takes != "nothing":
            continue
        forms = {name: True}
        for prefix, opposite in ("--enable-", "--disable-"), ("--disable-", "--enable-"):
            if name.startswith(prefix):
                forms[opposite + name.removeprefix(prefix)] = False
        for form, on in forms.items():
            spellings.setdefault(form, (flag, on))
            spellings.setdefault("--no-" + form.removeprefix("--"), (flag, not on))
    return spellings


_SPELLINGS = _spellings()


def is_flag(word: str) -> bool:
    """Return whether the word is the whole name of a flag."""
    return word.replace("_", "-") in _SPELLINGS


def find_flag(written: str) -> tuple[Flag, bool]:
    """Return the flag that a name stands for, and whether it turns a switch on.

    As in vLLM, an underscore counts as a dash, and the beginning of a name is enough.
    """
    if written in _SHORT_NAMES:
        return _SHORT_NAMES[written], True
    name = written.replace("_", "-")
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    longer = [each for each in _SPELLINGS if name.startswith("--") and each.startswith(name)]
    if len(longer) == 1:
        return _SPELLINGS[longer[0]]
    if longer:
        raise UsageError(f"{written} could be {' or '.join(longer[:4])}. Write the whole name.")
    for family in _FAMILIES:
        if fnmatchcase(name, family.name):
            return Flag(name, family.takes, family.rule), True
        if fnmatchcase(name, "--no-" + family.name.removeprefix("--")):
            return Flag("--" + name.removeprefix("--no-"), "nothing", family.rule), False
    close = get_close_matches(name, _SPELLINGS, n=1, cutoff=0.8)
    guess = f" Did you mean {close[0]}?" if close else ""
    raise UsageError(
        f"There is no flag {written}.{guess} `loraplex serve --help` lists ours, and "
        "docs/from-vllm.md those of vLLM. If it only tunes vLLM, leave it out."
    )
