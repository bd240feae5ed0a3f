"""This check of a folder needs no tensors. It blocks, and does not import torch."""

from pathlib import Path

from adapters.sources.files import find_files
from adapters.sources.peft_config import read_peft_config


def check_files(folder: Path) -> None:
    files = find_files(folder)
    if files.format == "peft":
        read_peft_config(files.config)
