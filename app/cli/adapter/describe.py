"""This module describes an adapter for people, with or without its base model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from adapters.adapter import Adapter
from adapters.formats.digest import count_bytes
from adapters.formats.peft import preview_peft
from adapters.formats.triton_npy import MODULES, read_pair
from adapters.sources.files import AdapterFiles, find_files
from adapters.spec import layer_of, name_in_layer

# These parts of a name tell a reader nothing.
_OBVIOUS = r"^(model\.)?(language_model\.)?(self_attn\.|mlp\.)?|\.weight$"


@dataclass(frozen=True)
class Description:
    format: str
    ranks: list[int]
    scales: list[float]
    targets: list[str]
    extras: list[str]
    """This lists what the adapter has beyond plain low-rank updates."""
    bytes: int
    digest: str | None
    """The digest is None if it cannot be known without the base model."""


def describe(adapter: Adapter) -> Description:
    updates = adapter.low_rank.values()
    extras = []
    if any(update.magnitude is not None for update in updates):
        extras.append("DoRA")
    if any(update.bias is not None for update in updates):
        extras.append("lora_bias")
    extras += [f"trained {name}" for name in _by_layer(adapter.replaced)]
    extras += [f"{len(part.rows)} rows of {name}" for name, part in adapter.token_rows.items()]
    if adapter.vocab_size is not None:
        extras.append(f"the embedding and the head resized to {adapter.vocab_size} tokens")
    if labels := adapter.info.num_labels:
        extras.append(f"a classifier head with num_labels {labels}")
    if tokens := adapter.info.invocation_tokens:
        extras.append(f"activated by the tokens {list(tokens)}")
    if count := adapter.info.tower_tensors:
        extras.append(f"{count} tensors left out, because text never passes through their modules")
    return Description(
        format=adapter.info.format,
        ranks=list(adapter.info.ranks),
        scales=sorted({update.scale for update in updates}),
        targets=_by_layer(adapter.low_rank),
        extras=extras,
        bytes=count_bytes(adapter),
        digest=adapter.info.digest,
    )


def describe_alone(folder: Path) -> Description:
    """Describe the adapter after making every check that does not need the base model."""
    files = find_files(folder)
    if files.format == "triton-npy":
        return _describe_npy(files)
    adapter, has_digest = preview_peft(files)
    found = describe(adapter)
    return found if has_digest else replace(found, digest=None)


def _describe_npy(files: AdapterFiles) -> Description:
    rows, weights = read_pair(files)
    modules = [f"model.layers.{row[1]}.{name}" for row in rows for name in MODULES[row[0]]]
    return Description(
        format=files.format,
        ranks=sorted({row[2] for row in rows}),
        scales=[1.0],
        targets=_by_layer(modules),
        extras=["DoRA"] if any(row[3] for row in rows) else [],
        bytes=weights.nbytes,
        digest=None,
    )


def _by_layer(names: Iterable[str]) -> list[str]:
    """Group module names into lines such as `q_proj (layers 0-3, 7)`."""
    layers: dict[str, list[int]] = {}
    for name in names:
        short = re.sub(_OBVIOUS, "", name_in_layer(name))
        numbers = layers.setdefault(short, [])
        if (layer := layer_of(name)) is not None:
            numbers.append(layer)
    return [
        f"{name} ({_ranges(found)})" if found else name for name, found in sorted(layers.items())
    ]


def _ranges(layers: list[int]) -> str:
    runs = groupby(enumerate(sorted(set(layers))), key=lambda pair: pair[1] - pair[0])
    spans = [[layer for _, layer in run] for _, run in runs]
    text = ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"layers {text}" if len(layers) > 1 else f"layer {text}"
