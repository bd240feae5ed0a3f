"""This module writes a client's regex, choices or grammar in llguidance's Lark.

Nothing here shows that a grammar is cheap or forces little, so the sandbox tries each one, and the
native engine measures the text that it forces. Each can stand inside another's `%lark { ... }`.
"""

import json
import re
from collections.abc import Sequence

from llguidance import regex_to_lark

from app.generation.gbnf import gbnf_to_lark, is_gbnf
from engines.protocol import Grammar

_EMPTY_OPTIONS = re.compile(r"\A\s*%llguidance\s*\{\s*\}")
_LEXEME = re.compile(
    r"""
      (?:\#|//)[^\n]*               # A comment.
    | "(?:\\.|[^"\\])*+"?           # A string.
    | /(?:\\.|[^/\\])*+/?           # A regex.
    | (?P<token_id><\[)
    | <[^<>]++>                     # A special token, by its name.
    | (?P<options>%llguidance)
    | (?P<attribute>max_tokens|temperature|stop)(?!\w)
    | \w+
    """,
    re.VERBOSE | re.DOTALL,
)
_ASSIGNMENT = re.compile(r"(?:\s|(?:#|//)[^\n]*+)*+=")


def regex_grammar(regex: str) -> Grammar:
    """Return the grammar of the texts that match the regex as a whole, or raise `ValueError`."""
    # llguidance would drop such a backslash without a word.
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise ValueError("It ends with a backslash that escapes nothing. Double it, or remove it")
    # With "d", `\d` is 0 to 9, as in a JSON schema's patterns, and not every script's digits.
    return Grammar("lark", f"start: /{regex_to_lark(regex, 'd')}/\n")


def choice_grammar(choices: Sequence[str]) -> Grammar:
    """Return the grammar of exactly these texts."""
    # As one terminal, thousands of choices stay within llguidance's limit on open alternatives.
    alternatives = " | ".join(map(json.dumps, dict.fromkeys(choices)))
    return Grammar("lark", f"start: CHOICE\nCHOICE: {alternatives}\n")


def written_grammar(text: str) -> Grammar:
    """Return a grammar that a client wrote in Lark or in GBNF, or raise `ValueError`."""
    # llguidance's own converter starts its output with options that set nothing.
    lark = gbnf_to_lark(text) if is_gbnf(text) else _EMPTY_OPTIONS.sub("", text)
    _check_extensions(lark)
    # The line break ends a final comment, which would hide the brace after an embedded grammar.
    return Grammar("lark", f"{lark}\n")


def _check_extensions(lark: str) -> None:
    """Refuse those of llguidance's additions to Lark that the server could not keep in check.

    The sandbox and the engine's measure of forced text read a grammar byte by byte. A rule that
    names or counts tokens would take the model down a path that they have never seen.
    """
    for lexeme in _LEXEME.finditer(lark):
        if lexeme["options"]:
            raise ValueError("The server sets llguidance's options. Remove `%llguidance`")
        if lexeme["token_id"]:
            raise ValueError(
                "A grammar cannot name tokens by id, as `<[42]>` does. Write the token's text, "
                "or a special token's name, or use `allowed_token_ids`"
            )
        if lexeme["attribute"] and _ASSIGNMENT.match(lark, lexeme.end()):
            name = lexeme["attribute"]
            raise ValueError(f"A rule cannot set `{name}`. Use the request's field of that name")
