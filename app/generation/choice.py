"""This module turns the engine's deltas for one choice into text."""

from app.generation.detokenizer import Detokenizer, StopStrings
from app.generation.job import ChoiceDelta, GenerationJob
from engines.packed_logprobs import PackedLogprobs
from engines.protocol import Delta


class Choice:
    """A choice is one generated sequence.

    It ends at the token that completes a stop string, even if the engine has already sent more.
    """

    def __init__(self, job: GenerationJob, index: int) -> None:
        request = job.request
        prompt = job.prompts[index // len(request.seeds)]
        self.finished = False
        self._index = index
        self._detokenizer = Detokenizer(
            job.tokenizer, job.hidden, prompt if job.continues_prompt else ()
        )
        self._stops = StopStrings(job.stop, keep=job.keep_stop) if job.stop else None
        self._silent = frozenset() if job.keep_stop else request.sampling.stop_token_ids
        self._stop_reasons = job.stop_reasons
        self._min_tokens = request.sampling.min_tokens
        self._tokens = 0
        self._chars = 0
        self._pending = ChoiceDelta(index, first=True)

    def add(self, delta: Delta) -> int:
        """Add the engine's delta, and return how many of its tokens belong to the choice."""
        pending, stops = self._pending, self._stops
        finish_reason, before = delta.finish_reason, self._tokens
        for token in delta.tokens:
            text = "" if token in self._silent else self._detokenizer.push(token)
            pending.tokens.append(token)
            pending.offsets.append(self._chars)
            self._tokens += 1
            self._chars += len(text)
            if stops:
                text = stops.push(text, armed=self._tokens > self._min_tokens)
            pending.text += text
            if stops and stops.stopped:
                finish_reason = "stop"
                break
        count = self._tokens - before
        if delta.logprobs:
            if not isinstance(pending.logprobs, PackedLogprobs):
                pending.logprobs = PackedLogprobs()
            pending.logprobs.extend(delta.logprobs[:count])
        if delta.prompt_logprobs:
            pending.prompt_logprobs = delta.prompt_logprobs
        if finish_reason:
            pending.class_logits = delta.class_logits or ()
            self.finished, pending.finish_reason = True, finish_reason
            if stops:
                pending.text += stops.flush()
            if stops and stops.stopped:
                pending.stop_reason = stops.found
            elif finish_reason == "stop" and count and delta.tokens[-1] in self._stop_reasons:
                pending.stop_reason = delta.tokens[-1]
        return count

    def take(self) -> ChoiceDelta:
        """Return everything that was added since the last call."""
        pending, self._pending = self._pending, ChoiceDelta(self._index, first=False)
        return pending
