"""This module applies the table's rules to arguments."""

from collections.abc import Iterable
from dataclasses import dataclass

from adapters.errors import LoraplexError
from app.cli.vllm.flags import Argument
from app.cli.vllm.rules import Changes


@dataclass(frozen=True)
class Outcome:
    """This is what one argument does. Without changes, it has no effect."""

    argument: Argument
    changes: Changes


def apply_rules(arguments: Iterable[Argument]) -> list[Outcome]:
    """Return each argument's outcome, or raise one error that lists all that are refused."""
    outcomes, refusals = [], []
    for argument in arguments:
        try:
            changes = {} if argument.value is None else argument.flag.rule.apply(argument.value)
        except ValueError as error:
            refusals.append(f"{argument.written}: {error}")
        else:
            outcomes.append(Outcome(argument, changes))
    if refusals:
        raise LoraplexError(" ".join(refusals))
    return outcomes


def merged(outcomes: Iterable[Outcome]) -> Changes:
    """Return all the changes. Of two for one setting the later wins, but lists are joined."""
    changes: Changes = {}
    for outcome in outcomes:
        for name, value in outcome.changes.items():
            if isinstance(value, list) and name in changes:
                value = list(dict.fromkeys(changes[name] + value))
            changes[name] = value
    return changes
