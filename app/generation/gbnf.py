"""This module converts GBNF, the EBNF of llama.cpp and XGrammar, to Lark.

llguidance's converter does the work. It is Python that runs in the front end, so this module keeps
its time in proportion to the grammar's length.
"""

import re
import string
from collections import defaultdict
from functools import lru_cache

from llguidance.gbnf_to_lark import (
    ASTNode,
    GrammarParser,
    LiteralNode,
    RegexNode,
    RuleNode,
    RuleRefNode,
    resolve,
)

MAX_CHARS = 32 * 2**10
MAX_DEPTH = 32
"""This limits how deeply a rule's sequences, alternatives and repetitions are nested."""

_FIRST_RULE = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")
_TOO_DEEP = f"It is nested over {MAX_DEPTH} levels deep. Move inner groups into rules of their own"


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


@lru_cache(maxsize=64)
def gbnf_to_lark(text: str) -> str:
    """Return the grammar in Lark, or raise `ValueError`."""
    if len(text) > MAX_CHARS:
        raise ValueError(f"GBNF is limited to {MAX_CHARS} characters. Write the grammar in Lark")
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_respell_escape, text))
        for rule in rules.values():
            _mend_terminals(rule)
        ordered = _used_rules_first(rules)
        resolve(ordered)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except Exception as error:  # The converter raises plain `Exception`s too.
        raise ValueError(f"It cannot be read as GBNF: {str(error)[:500]}") from None
    return "\n".join(map(str, rules.values()))


def _respell_escape(escape: re.Match[str]) -> str:
    r"""Write an escape in a form that the converter gets right.

    It drops the leading zeros of `\u0041`, and leaves `\[` in a string, where Lark refuses it.
    """
    digits, character = escape[1] or escape[2], escape[3]
    if character:
        return f"\\x{ord(character):02x}" if character in string.punctuation else escape[0]
    code = int(digits, 16)
    if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
        raise ValueError(f"{escape[0]} is not a character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _mend_terminals(rule: RuleNode) -> None:
    for node in _nodes(rule):
        # In GBNF a dot is any character, but the converter's regex leaves the line break out.
        if isinstance(node, RegexNode) and node.rx == ".":
            node.rx = "(?s:.)"
        # llguidance 0.7 has no `\x` in strings. `_respell_escape` has left no `\\` to mistake.
        elif isinstance(node, LiteralNode):
            node.value = node.value.replace("\\x", "\\u00")


def _used_rules_first(rules: dict[str, RuleNode]) -> dict[str, RuleNode]:
    """Order the rules so that each follows those that it uses. Recursive ones come last.

    The converter goes over all rules until it finds no more terminals. In this order it needs one
    pass for that, and in the worst order a pass for each rule.
    """
    unplaced: dict[str, set[str]] = {}
    users: defaultdict[str, list[str]] = defaultdict(list)
    for name, rule in rules.items():
        unplaced[name] = {node.name for node in _nodes(rule) if isinstance(node, RuleRefNode)}
        for used in unplaced[name]:
            users[used].append(name)
    order = [name for name in rules if not unplaced[name]]
    # The list grows while it is read.
    for name in order:
        for user in users[name]:
            unplaced[user].remove(name)
            if not unplaced[user]:
                order.append(user)
    return {name: rules[name] for name in [*order, *rules]}


def _nodes(rule: RuleNode) -> list[ASTNode]:
    """Return all the parts of a rule, level by level."""
    nodes: list[ASTNode] = []
    level = rule.children()
    for _ in range(MAX_DEPTH):
        nodes += level
        level = [child for node in level for child in node.children()]
        if not level:
            return nodes
    raise RecursionError
