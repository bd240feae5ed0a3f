"""This module rewrites any readable adapter as a clean PEFT folder."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from adapters.adapter import Adapter
from adapters.errors import LoraplexError
from adapters.formats import read_adapter
from adapters.formats.peft import write_peft
from adapters.formats.peft.expert_order import regrouped
from adapters.formats.peft.experts import is_fused
from adapters.formats.peft.keys import parse_key
from adapters.formats.tensors import read_shapes
from adapters.sources.files import find_files
from adapters.sources.peft_config import read_peft_config
from app.cli.adapter.base_model import load_spec, read_for

# These files are copied, because an adapter's chat template and tokenizer affect its answers.
_KEPT = (
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "tokenizer*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
)


def convert(
    source: Path, target: Path, model: str, scale: float = 1.0, *, regroup: bool = False
) -> Adapter:
    """Write `target`, which appears whole or not at all, and return the adapter read from it."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise LoraplexError(f"{target} already exists. Give a new folder; nothing is overwritten.")
    spec = load_spec(model)
    adapter = read_for(source, model, spec)
    if regroup:
        if not spec.experts or not _is_unmarked(source):
            raise LoraplexError(
                "--regroup-experts is for fused experts whose config has no lora_B_layout. "
                "This adapter needs no such repair."
            )
        adapter = regrouped(adapter)
    scaled = {name: replace(u, scale=u.scale * scale) for name, u in adapter.low_rank.items()}
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # The scratch folder is hidden, so that a server which watches the parent ignores it.
        with TemporaryDirectory(prefix=".convert-", dir=target.parent) as scratch:
            folder = Path(scratch, "adapter")
            write_peft(replace(adapter, low_rank=scaled), folder, spec, base_model=model)
            for file in (file for pattern in _KEPT for file in source.glob(pattern)):
                if file.is_file():
                    copy = folder / file.relative_to(source)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, copy)
            written = read_adapter(folder, spec)
            folder.rename(target)
    except OSError as error:
        raise LoraplexError(f"Cannot write {target}: {error.strerror}.") from None
    return written


def _is_unmarked(folder: Path) -> bool:
    """Say whether the folder has fused experts, and does not say in which order."""
    files = find_files(folder)
    if files.format != "peft" or read_peft_config(files.config).lora_B_layout:
        return False
    keys = filter(None, map(parse_key, read_shapes(files.weights)))
    return any(key.role == "experts_b" and is_fused(key.parameter) for key in keys)
