"""The repository's files, which the manual's names are looked up in."""

from functools import cache

from tests.support.server import ROOT

_FOLDERS = ("adapters", "app", "benchmarks", "deploy", "docs", "engines", "examples", "tests")
_TEXT = (".py", ".sh", ".toml", ".cfg", ".yml", ".yaml", ".html", ".js", "")


@cache
def paths():
    """Return every file and folder, relative to the root."""
    found = [*ROOT.iterdir(), *(path for name in _FOLDERS for path in (ROOT / name).rglob("*"))]
    return [path.relative_to(ROOT) for path in found if "__pycache__" not in path.parts]


@cache
def sources():
    """Return the text of each source file by its path. These tests' own lists do not count."""
    files = [path for path in paths() if path.suffix in _TEXT and (ROOT / path).is_file()]
    return {
        str(file): (ROOT / file).read_text(errors="replace")
        for file in files
        if not file.is_relative_to("tests/docs")
    }


def source_text(*folders):
    """Return all source under these folders, or under any, as one text."""
    return "\n".join(text for name, text in sources().items() if name.startswith(folders or ""))
