"""The manual's pages, parsed into their code blocks, inline code, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.server import ROOT

_PARSER = MarkdownIt("commonmark").enable("table")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """A shell block has one for each line or continued line. A Python block is one command."""
        if self.language != "sh":
            return [self.text] if self.language == "python" else []
        commands, pending = [], ""
        for line in self.text.splitlines(keepends=True):
            pending += line
            if not line.endswith("\\\n") and _closes_its_quotes(pending):
                if words_of(pending):
                    commands.append(pending.strip())
                pending = ""
        assert not pending, f"{self} ends inside a command"
        return commands


def words_of(command):
    return shlex.split(command.replace("\\\n", " "), comments=True)


def _closes_its_quotes(command):
    try:
        words_of(command)
    except ValueError:
        return False
    return True


class Page:
    def __init__(self, name, text):
        self.name = name
        self.blocks, self.spans, self.links, self.anchors = [], [], [], set()
        headings = Counter()
        tokens = _PARSER.parse(text)
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type in ("fence", "code_block"):
                self.blocks.append(Block(name, token.map[0] + 1, token.info, token.content))
            children = token.children or []
            self.spans += [child.content for child in children if child.type == "code_inline"]
            self.links += [child.attrs["href"] for child in children if child.type == "link_open"]
            self.links += [child.attrs["src"] for child in children if child.type == "image"]
            if before and before.type == "heading_open":
                # GitHub drops punctuation, and numbers a heading that it has met before.
                title = "".join(child.content for child in children).lower()
                anchor = re.sub(r"[^\w\- ]", "", title).replace(" ", "-")
                self.anchors.add(f"{anchor}-{headings[anchor]}" if headings[anchor] else anchor)
                headings[anchor] += 1

    def __str__(self):
        return self.name

    @property
    def commands(self):
        return [c for block in self.blocks if block.language == "sh" for c in block.commands]


_PATTERNS = (
    "README.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "examples/*.md",
    "benchmarks/**/README.md",
)
_FILES = sorted(file for pattern in _PATTERNS for file in ROOT.glob(pattern))
PAGES = [Page(str(file.relative_to(ROOT)), file.read_text()) for file in _FILES]
BLOCKS = [block for page in PAGES for block in page.blocks]
