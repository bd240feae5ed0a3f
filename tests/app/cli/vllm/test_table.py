"""The table is consistent, and docs/from-vllm.md shows it."""

from collections import Counter

import pytest

from app.cli.vllm.flags import OWN_FLAGS, find_flag
from app.cli.vllm.rules import Accepted, Mapped, Refused
from app.cli.vllm.table import TABLE
from tests.support.server import ROOT


def names(rule):
    return [word for word in rule.usage.replace(",", "").split() if word.startswith(("-", "VLLM_"))]


def row(rule):
    cells = [", ".join(f"`{name}`" for name in names(rule)), rule.text.removesuffix(".")]
    if isinstance(rule, Refused):
        cells.append(", ".join(f"`{value}`" for value in rule.harmless if value is not False))
    return f"| {' | '.join(cells)} |"


@pytest.mark.parametrize("kind", [Mapped, Accepted, Refused])
def test_the_manual_has_the_same_rows(kind):
    manual = (ROOT / "docs/from-vllm.md").read_text()
    section = manual.split(f"\n### {kind.__name__}\n")[1].split("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [row(rule) for rule in TABLE if isinstance(rule, kind)]


def test_each_name_is_in_one_row_and_leads_to_it():
    counts = Counter(name for rule in TABLE for name in names(rule))
    assert set(counts.values()) == {1}
    for rule in TABLE:
        for name in names(rule):
            if name.startswith("-"):
                assert find_flag(name.replace("*", "example"))[0].rule is rule


def test_no_row_ignores_or_refuses_a_flag_of_our_own():
    """When loraplex gains one of vLLM's flags, its row must go."""
    unmapped = {name for rule in TABLE if not isinstance(rule, Mapped) for name in names(rule)}
    assert unmapped & OWN_FLAGS.keys() == set()
