"""This module turns upstream's output into deltas."""

from typing import Any

from engines.protocol import Delta, FinishReason, InvalidRequestError, Logprobs, Sampling
from engines.trtllm.relay import Output
from engines.trtllm.sampling import Translation
from engines.trtllm.sequence import Sequence


def next_delta(
    choice: int,
    output: Output,
    sequence: Sequence,
    sampling: Sampling,
    translation: Translation,
    engine: str,
) -> Delta:
    """Return what is new in a turn's output. `engine` names the release in errors."""
    if sampling.max_tokens == 0:
        return Delta(choice, [], "length", None if sampling.logprobs is None else [])
    start = sequence.position
    tokens = output.token_ids[start:]
    length = len(sequence.tokens) + len(tokens)
    reason: FinishReason | None = None
    # Stop tokens are matched here too: with `ignore_eos`, some builds let them all pass.
    if stops := [i for i, token in enumerate(tokens) if token in translation.stops]:
        tokens, reason = tokens[: stops[0] + 1], "stop"
    elif output.finish_reason == "stop":  # The C++ sampler withholds the end token.
        tokens, reason = [*tokens, translation.params["end_id"]], "stop"
    elif length >= sequence.max_tokens:
        reason = "length"
    elif output.finish_reason == "length" and length < sequence.stretch.stop:
        raise InvalidRequestError(
            f"{engine} cut the completion short, since it lowered its length limit to fit its "
            "memory. Ask for fewer tokens, or lower --max-model-len."
        )
    if sampling.logprobs is None:
        return Delta(choice, tokens, reason)
    entries = output.logprobs[start : start + len(tokens)]
    if len(entries) < len(tokens) or not all(map(dict.__contains__, entries, tokens)):
        raise InvalidRequestError(
            f"{engine} gave no log-probability for a sampled token. "
            "Leave logprobs out, or use --engine native."
        )
    pairs = zip(tokens, entries, strict=True)
    return Delta(choice, tokens, reason, [_logprobs(*p, sampling.logprobs) for p in pairs])


def _logprobs(token: int, entry: dict[int, Any], count: int) -> Logprobs:
    ranked = sorted(((id_, found.logprob) for id_, found in entry.items()), key=lambda p: -p[1])
    return Logprobs(entry[token].logprob, ranked[:count])
