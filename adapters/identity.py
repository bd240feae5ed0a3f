"""These types name and describe an adapter without its tensors. They do not import torch."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from adapters.tokens import AddedTokens

Tier = Literal["device", "host", "disk"]

MIX = "(mix)"
"""Every mix has this name, so that clients cannot make up new metric labels or queues."""


class AdapterRef(Struct, frozen=True):
    """This identifies one version of one adapter folder."""

    name: str
    path: str
    version: str
    """The version changes whenever the path or its files do. Engines cache by it, never by name."""
    parts: "tuple[MixPart, ...]" = ()
    """If there are any, this is their weighted mix, and `path` is the first one's folder."""
    added_tokens: AddedTokens | None = None
    """A request's reference has the tokens that this version's tokenizer adds, if it adds any."""


class MixPart(Struct, frozen=True):
    adapter: AdapterRef
    scale: float


def mix_of(parts: Sequence[MixPart]) -> AdapterRef:
    """Return the weighted mix of these versions. Its own version follows from theirs."""
    recipe = ascii([(part.adapter.version, part.scale) for part in parts])
    version = hashlib.blake2b(recipe.encode(), digest_size=16, person=b"mix").hexdigest()
    return AdapterRef(MIX, parts[0].adapter.path, version, tuple(parts))


class AdapterInfo(Struct, frozen=True):
    """These facts about an adapter are known once it has been read."""

    format: str
    digest: str
    """The digest is a hash of the tensors, with their dtypes, and of the scales, as 16 hex digits.

    The same weights in another dtype therefore have another digest.
    """
    ranks: tuple[int, ...]
    """The distinct ranks are listed in ascending order."""
    tower_tensors: int = 0
    """This many tensors were left out, because text never passes through their modules."""
    content_hash: str = ""
    """This is a cryptographic hash of the tensors and scales. Caches are keyed on it."""
    num_labels: int = 0
    """This is the number of its classifier head's outputs. It is 0 if it generates text."""
    invocation_tokens: tuple[int, ...] = ()
    """An activated LoRA applies from the last place where the prompt has these tokens."""
