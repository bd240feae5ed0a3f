"""This module tells the operator, in the start-up log, what became of a vLLM command."""

import shlex
from collections.abc import Iterator

from app.cli.vllm.flags import CONFIG, OWN_FLAGS, Argument
from app.cli.vllm.outcomes import Outcome, merged
from app.cli.vllm.rules import Accepted, Changes, Value
from app.settings import Settings, flag_name

_SECRETS = ("api_key", "admin_key", "HF_TOKEN")
_HIDDEN = "***"


def start_up_notes(typed: list[Argument], outcomes: list[Outcome], settings: Settings) -> list[str]:
    """Return the lines to log, which are none if there was nothing to translate."""
    if all(map(_is_ours, outcomes)) and not any(argument.flag is CONFIG for argument in typed):
        return []
    notes = [f"In loraplex's own flags, this is: {_command(merged(outcomes), settings.model)}"]
    unused = [outcome.argument for outcome in outcomes if not outcome.changes]
    if unused:
        notes.append(f"These have no effect here: {', '.join(each.written for each in unused)}")
    for argument in unused:
        if isinstance(rule := argument.flag.rule, Accepted) and rule.explain:
            notes.append(f"{argument.written}: {rule.text}")
    if sum(argument.flag.name == "--lora-modules" for argument in typed) > 1:
        notes.append("--lora-modules: Only the last one counts, as in vLLM. It can list several.")
    if settings.max_loras:
        notes.append("--max-loras: This is only a cap. Without it, all adapters that fit can run.")
    return notes


def _is_ours(outcome: Outcome) -> bool:
    """Return whether both the argument's name and its value are as `--help` has them."""
    argument = outcome.argument
    name = argument.written.replace("--no-", "--")
    unchanged = list(outcome.changes.values()) == [argument.value]
    return unchanged and (name == "MODEL" or name in OWN_FLAGS.keys() - {"--model"})


def _command(changes: Changes, model: str) -> str:
    """Return a line for a shell that makes these changes, with the keys hidden."""
    variables, words = [], ["loraplex", "serve", model]
    for name, value in changes.items():
        if name in _SECRETS:
            value = [_HIDDEN] * len(value) if isinstance(value, list) else _HIDDEN
        if name.isupper():
            variables.append(f"{name}={shlex.quote(value)}")
        elif name != "model":
            words += _words(flag_name(name), value)
    return " ".join([*variables, shlex.join(words)])


def _words(flag: str, value: Value) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag if value else flag.replace("--", "--no-")
    elif isinstance(value, str):
        yield from (flag, value)
    elif OWN_FLAGS[flag].takes == "several":
        yield from (flag, *value)
    else:
        for item in value:
            yield from (flag, item)
