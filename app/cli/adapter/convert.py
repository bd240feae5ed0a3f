"""This module rewrites any readable adapter as a clean PEFT folder."""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from adapters.adapter import Adapter
from adapters.errors import LoraplexError
from adapters.formats import read_adapter
from adapters.formats.peft import read_peft, write_peft
from adapters.formats.peft.expert_order import unmarked_factors
from adapters.sources.files import find_files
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
        if not unmarked_factors(files := find_files(source)):
            raise LoraplexError(
                "--regroup-experts is for fused experts whose config has no lora_B_layout. "
                "This adapter needs no such repair."
            )
        adapter = read_peft(files, spec, regroup=True)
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
