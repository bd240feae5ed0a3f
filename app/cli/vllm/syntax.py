"""This module splits a command line into arguments. The syntax is vLLM's, which includes ours."""

import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from app.cli.usage import UsageError
from app.cli.vllm.flags import MODEL, Argument, Flag, find_flag, is_flag
from app.cli.vllm.rules import Value
from app.cli.vllm.values import json_object

_NEVER_UNSET = ("--admin-key", "--host", "--model", "--config")
"""`None` or an empty value unsets a flag that takes one value, unless it is one of these."""


def parse_words(words: Sequence[str]) -> list[Argument]:
    """Return the arguments in their order. MODEL comes back as `--model`."""
    arguments: list[Argument] = []
    rest = deque(words)
    only_model_follows = False
    while rest:
        word = rest.popleft()
        if word == "--":
            only_model_follows = True
        elif _is_name(word) and not only_model_follows:
            arguments.append(_parse_flag(word, rest, arguments))
        else:
            arguments.append(Argument(MODEL, word, "MODEL"))
        if arguments and arguments[-1].flag is MODEL:
            _check_one_model(arguments)
    return arguments


def unset_or(flag: Flag, text: str) -> str | None:
    """Return None if the text unsets the flag, and otherwise the text."""
    can_be_unset = not flag.adds and flag.name not in _NEVER_UNSET
    return None if can_be_unset and text in ("", "None") else text


def _is_name(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _parse_flag(word: str, rest: deque[str], earlier: list[Argument]) -> Argument:
    """Parse one flag, and take its values from `rest`."""
    # vLLM writes its level of optimisation as compilers do.
    word = re.sub(r"^-O(?=\d)", "-O=", word)
    name, equals, attached = word.partition("=")
    written, dot, path = name.partition(".")
    flag, on = find_flag(written)
    if dot and flag.takes not in ("object", "one or nothing"):
        raise UsageError(f"{written} takes no JSON object, so it has no key {path!r}.")
    if flag.takes == "nothing":
        if equals:
            raise UsageError(f"{written} takes no value. Write it alone, or in its --no- form.")
        return Argument(flag, on, written)
    if flag.takes == "one or nothing" and not equals and (not rest or _is_name(rest[0])):
        return Argument(flag, True, written)

    text = attached if equals else _take_value(written, rest)
    value: Value | None
    if dot:
        value = _with_key(_last_object(flag, earlier), path, text)
    elif flag.takes == "several":
        value = [text]
        while rest and not equals and not _is_name(rest[0]):
            value.append(rest.popleft())
    elif flag.adds:
        value = [text]
    else:
        value = unset_or(flag, text)
    return Argument(flag, value, written)


def _take_value(written: str, rest: deque[str]) -> str:
    # A key may begin with a dash. But a flag in this place means that a shell variable was empty.
    if not rest or is_flag(rest[0].partition("=")[0]):
        raise UsageError(f"{written} needs a value.")
    return rest.popleft()


def _last_object(flag: Flag, earlier: list[Argument]) -> dict[str, Any]:
    """Return the object that the flag has so far, to which `--flag.key value` adds."""
    last = next((each.value for each in reversed(earlier) if each.flag == flag), None)
    # `-O3` gives a bare number in place of an object.
    if not isinstance(last, str) or last.isdecimal():
        return {}
    try:
        return json_object(last)
    except ValueError as error:
        raise UsageError(f"{flag.name}: {error}") from None


def _with_key(whole: dict[str, Any], path: str, text: str) -> str:
    """Set the key `a.b` in an object, and return that as JSON. `a.b+` adds to a list instead."""
    *parents, key = path.removesuffix("+").split(".")
    inner = whole
    for parent in parents:
        if not isinstance(inner.get(parent), dict):
            inner[parent] = {}
        inner = inner[parent]
    if path.endswith("+"):
        before = inner.get(key)
        inner[key] = (before if isinstance(before, list) else []) + text.split(",")
    else:
        inner[key] = text
        with suppress(ValueError):
            inner[key] = json.loads(text)
    return json.dumps(whole)


def _check_one_model(arguments: list[Argument]) -> None:
    """Refuse a second MODEL. The message leaves the word out, because it may be part of a key."""
    if len({each.value for each in arguments if each.flag is MODEL}) < 2:
        return
    flags = [each.written for each in arguments[:-1] if each.flag is not MODEL]
    place = f" after {flags[-1]}" if flags else ""
    raise UsageError(
        f"There is a second MODEL, or a word too many{place}. A switch takes no value, and a value "
        "with spaces needs quotes."
    )


def with_trailing_model(arguments: list[Argument]) -> list[Argument]:
    """Read `--api-key KEY MODEL` and `--served-model-name NAME MODEL` as the release did.

    These flags took one word then, so if they have exactly one word to spare, that is MODEL. The
    caller must know that nothing else is.
    """
    spare = [
        (position, word)
        for position, each in enumerate(arguments)
        if each.flag.name in ("--api-key", "--served-model-name") and isinstance(each.value, list)
        for word in each.value[1:]
    ]
    if len(spare) != 1:
        return arguments
    position, model = spare[0]
    taker = arguments[position]
    assert isinstance(taker.value, list)
    split = [replace(taker, value=taker.value[:1]), Argument(MODEL, model, "MODEL")]
    return [*arguments[:position], *split, *arguments[position + 1 :]]
