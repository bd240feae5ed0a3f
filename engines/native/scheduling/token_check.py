"""The front end lets a request use its adapter's added tokens, but has not read the tables."""

from adapters.tokens import rowless_token
from engines.native.scheduling.sequence import SequenceGroup


def token_without_row(seq_group: SequenceGroup) -> str | None:
    """Return why the request could name an id that its adapter's tables lack, if it could."""
    ref, adapter = seq_group.request.adapter, seq_group.adapter
    if ref and ref.added_tokens and adapter and adapter.weights:
        return rowless_token(ref.added_tokens, adapter.weights.vocab)
    return None
