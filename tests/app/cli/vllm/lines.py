"""Command lines as a shell reads them, with variables in front."""

import os
import re
import shlex
from unittest import mock

import pytest

from adapters.errors import LoraplexError
from app.cli.vllm.translation import translate


def translated(line):
    words, variables = shlex.split(line), {}
    while words and re.match(r"[A-Z0-9_]+=", words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    with mock.patch.dict(os.environ, variables):
        return translate(words)


def settings(line):
    return translated(line).settings


def refusal(line):
    with pytest.raises(LoraplexError) as error:
        translated(line)
    return str(error.value)


def note(translation, beginning):
    """The rest of the line of the start-up log that begins so, or nothing."""
    found = [each for each in translation.notes if each.startswith(beginning)]
    return "".join(found).removeprefix(beginning)


def command(translation):
    return note(translation, "In loraplex's own flags, this is: loraplex serve ")


def no_effect(translation):
    return note(translation, "These have no effect here: ").replace(",", "").split()
