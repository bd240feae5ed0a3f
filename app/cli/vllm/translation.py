"""This module turns the words of `serve`, its `--config` file and vLLM's variables into settings.

The command line wins over the file, the file over our variables, and those over vLLM's.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from adapters.errors import LoraplexError
from app.cli.vllm.config_file import read_config
from app.cli.vllm.flags import CONFIG, MODEL, VARIABLES, Argument
from app.cli.vllm.notes import start_up_notes
from app.cli.vllm.outcomes import Outcome, apply_rules, merged
from app.cli.vllm.rules import Mapped
from app.cli.vllm.syntax import parse_words, with_trailing_model
from app.runtime.engine_choice import choose_engine
from app.settings import Settings, flag_name


@dataclass(frozen=True)
class Translation:
    settings: Settings
    variables: dict[str, str]
    """The caller must put these into the environment before the Hub's client is imported."""
    notes: list[str]
    """These lines are for the start-up log. A command in our own flags has none."""


def translate(words: Sequence[str]) -> Translation:
    """Read the words that follow `serve`, or raise a `LoraplexError` that says what to change."""
    typed = parse_words(words)
    files = [str(argument.value) for argument in typed if argument.flag is CONFIG]
    saved = read_config(files[-1]) if files else []
    if not any(argument.flag is MODEL for argument in [*saved, *typed]):
        typed = with_trailing_model(typed)
    outcomes = apply_rules(_one_for_each_flag(saved, typed))

    # What some flags and variables do depends on all the other settings.
    settings = _settings([each for each in outcomes if not _is_trtllm_only(each)])
    from_variables = [_unless_set(each, settings) for each in apply_rules(_vllm_variables())]
    outcomes = [*from_variables, *(_for_the_engine(each, settings) for each in outcomes)]
    if from_variables or any(map(_is_trtllm_only, outcomes)):
        settings = _settings(outcomes)

    variables = {name: value for name, value in merged(outcomes).items() if name.isupper()}
    return Translation(settings, variables, start_up_notes(typed, outcomes, settings))


def _one_for_each_flag(saved: list[Argument], typed: list[Argument]) -> list[Argument]:
    """Keep each flag's last value. A flag that adds keeps all those of the command line."""
    from_file = {argument.flag.name: argument for argument in saved}
    from_line: dict[str, Argument] = {}
    for argument in typed:
        earlier = from_line.pop(argument.flag.name, None)
        if argument.flag.adds and earlier:
            assert isinstance(earlier.value, list) and isinstance(argument.value, list)
            argument = replace(argument, value=earlier.value + argument.value)
        if argument.flag is not CONFIG:
            from_line[argument.flag.name] = argument
    kept = [argument for name, argument in from_file.items() if name not in from_line]
    return [*kept, *from_line.values()]


def _vllm_variables() -> Iterator[Argument]:
    for flag in VARIABLES:
        text = os.environ.get(flag.name, "").strip()
        if flag.takes == "nothing" and text.lower() in ("1", "true"):
            yield Argument(flag, True, flag.name)
        elif flag.takes != "nothing" and text:
            yield Argument(flag, text, flag.name)


def _unless_set(variable: Outcome, settings: Settings) -> Outcome:
    """Drop the effect of one of vLLM's variables if a flag or a variable of ours has a say."""
    decided = set(settings.model_fields_set)
    # A variable that was left over from vLLM must not open the routes that an admin key guards.
    if settings.admin_key:
        decided.add("allow_runtime_lora_updating")
    return replace(variable, changes={}) if decided & variable.changes.keys() else variable


def _is_trtllm_only(outcome: Outcome) -> bool:
    rule = outcome.argument.flag.rule
    return isinstance(rule, Mapped) and rule.trtllm_only


def _for_the_engine(outcome: Outcome, settings: Settings) -> Outcome:
    """Keep a flag's engine options if TensorRT-LLM will run. The operator's own options win."""
    if not (_is_trtllm_only(outcome) and outcome.changes):
        return outcome
    engine, _ = choose_engine(settings.engine, settings.device)
    options = outcome.changes["engine_option"]
    names = {option.partition("=")[0] for option in options}
    if engine != "trtllm" or names & settings.engine_options.keys():
        return replace(outcome, changes={})
    # These options become a flag, which would hide those of LORAPLEX_ENGINE_OPTION.
    return replace(outcome, changes={"engine_option": [*settings.engine_option, *options]})


def _settings(outcomes: list[Outcome]) -> Settings:
    """Build the settings. An error about one of our flags also says where its value came from."""
    flags = {name: value for name, value in merged(outcomes).items() if not name.isupper()}
    try:
        return Settings.from_flags(**flags)
    except LoraplexError as error:
        message = str(error)
    sources = {flag_name(field): each.argument for each in outcomes for field in each.changes}
    for ours, argument in sources.items():
        if ours != argument.flag.name:
            message = message.replace(f"{ours}: ", f"{argument.written} (our {ours}): ")
    raise LoraplexError(message)
