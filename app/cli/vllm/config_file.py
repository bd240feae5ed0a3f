"""This module reads the YAML file of `--config`, whose keys are the names of flags."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from adapters.errors import LoraplexError
from adapters.sources.files import read_text
from app.cli.usage import UsageError
from app.cli.vllm.flags import CONFIG, Argument, find_flag
from app.cli.vllm.rules import Value
from app.cli.vllm.syntax import unset_or


def read_config(file: str) -> list[Argument]:
    """Return the file's arguments, or raise a `UsageError` that names the file."""
    try:
        return [_argument(key.value, node) for key, node in _entries(Path(file).expanduser())]
    except OSError as error:
        problem = f"{error.strerror}. Give a YAML file that this user can read."
    except UnicodeError:
        problem = "this is not Unicode text. Save it as UTF-8."
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        problem = f"{line} is not valid YAML ({error.problem}). Correct it."
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = f"this is not YAML with plain values ({error}). Correct it."
    except LoraplexError as error:
        problem = str(error)
    raise UsageError(f"--config {file}: {problem}")


def _entries(file: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the keys and values as nodes, which still have their text as it was written.

    Loading would turn the name `1.10` into 1.1, and the revision `0123` into 83.
    """
    loader = yaml.SafeLoader(read_text(file))
    root = loader.get_single_node()
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UsageError("write each flag as `name: value`, such as `port: 8000`.")
    loader.flatten_mapping(root)
    return list(root.value)


def _argument(key: str, node: yaml.Node) -> Argument:
    written = "--" + str(key).strip().removeprefix("--")
    flag, on = find_flag(written)
    if flag is CONFIG:
        raise UsageError("one file cannot name another. Put all the flags in one.")
    is_list = isinstance(node, yaml.SequenceNode)
    value: Value | None
    if flag.takes == "several" or flag.adds:
        items = node.value if is_list else [node]
        value = [_text(item) for item in items]
        # A key that a template left empty goes on to be refused, since the server would be open.
        if not any(value) and flag.name != "--api-key":
            value = None
    elif flag.takes == "nothing" and _text(node):
        value = _switch(key, node) == on
    elif flag.takes == "one or nothing" and isinstance(_load(node), bool):
        value = _load(node)
    else:
        value = unset_or(flag, _text(node))
    return Argument(flag, value, written)


def _switch(key: str, node: yaml.Node) -> bool:
    try:
        return TypeAdapter(bool).validate_python(_text(node))
    except ValidationError:
        raise UsageError(f"{key} is a switch. Give it true or false.") from None


def _text(node: yaml.Node) -> str:
    """Return a value as it would be on the command line: a mapping or a list is JSON."""
    if not isinstance(node, yaml.ScalarNode):
        return json.dumps(_load(node), default=str)
    return "" if node.tag.endswith(":null") else str(node.value)


def _load(node: yaml.Node) -> Any:
    return yaml.SafeLoader("").construct_document(node)
