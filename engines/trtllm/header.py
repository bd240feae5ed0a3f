"""This module learns an adapter's rank and modules from its header, before any tensor is read."""

from pathlib import Path

from adapters.errors import AdapterError, AdapterUnavailableError
from adapters.formats.peft.names import ModelNames
from adapters.formats.tensors import read_shapes
from adapters.sources.files import find_files
from adapters.spec import ModelSpec


def read_ranks(folder: Path, spec: ModelSpec) -> dict[str, int]:
    """Return the rank of each module that has LoRA, or nothing if the header does not tell."""
    try:
        files = find_files(folder)
        if files.format != "peft":
            return {}
        shapes = read_shapes(files.weights)
        names, ranks = ModelNames(spec, shapes), {}
        for name, size in shapes.items():
            if len(size) == 2 and not names.is_tower(name):
                key = names.identify(name, name)
                if key.role == "a":
                    ranks[key.module] = size[0]
        return ranks
    except AdapterUnavailableError:
        raise
    except AdapterError:
        return {}  # The reader meets the same fault, and explains it.
