"""The model runner: it turns a scheduled batch into tensor work, without waiting for the device."""

import time
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from engines.native.backends.backend import Backend
from engines.native.execution.batch import Inputs, Segment, Span, segment_rows
from engines.native.execution.kv_cache import KVCache
from engines.native.execution.transfer import as_words, download, upload
from engines.native.lora.packing import PlacedAdapter
from engines.native.models.decoder import Decoder
from engines.native.sampling.classifier import classify
from engines.native.sampling.logits_processors import LogitsProcessors
from engines.native.sampling.logprobs import PendingListedLogprobs, PendingLogprobs, log_softmax
from engines.native.sampling.processed_logprobs import sample_with_logprobs
from engines.native.sampling.sampler import SamplingBatch, noise_key
from engines.native.scheduling.sequence import Chunk, ScheduledBatch, Sequence, StepOutput
from engines.protocol import Sampling

SCORED_ROWS = 128
"""A prompt's log-probabilities are computed this many rows at a time, to bound their memory."""


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        kv_cache: KVCache,
        backend: Backend,
        unknown: tuple[int, ...],
        *,
        processed_logprobs: bool = False,
    ) -> None:
        """`unknown` lists the ids that have no token, which are never sampled."""
        self._device = decoder.weights.embedding.device
        self.overlaps = self._device.type == "cuda"
        self._decoder = decoder
        self._kv_cache = kv_cache
        self._backend = backend
        self._processed_logprobs = processed_logprobs
        self._logits_processors = LogitsProcessors()
        self._unknown = torch.tensor(unknown, dtype=torch.int64, device=self._device)
        self._sampled = self._unknown[:0]  # These are the previous step's tokens.
        self._ended = 0.0

    def forward(self, batch: ScheduledBatch) -> None:
        self._started = time.perf_counter()
        tokens: list[int] = []
        pending_targets, pending_sources, last_rows, spans = [], [], [], []
        for chunk in batch.chunks:
            sequence, count = chunk.sequence, chunk.end - chunk.start
            if chunk.pending_row is None:
                tokens += sequence.tokens(chunk.start, chunk.end)
            else:
                pending_targets.append(len(tokens))
                pending_sources.append(chunk.pending_row)
                tokens.append(0)
            last_rows += [len(tokens) - 1] * len(chunk.sampled_seqs)
            spans.append(
                Span(chunk.start, count, sequence.page_table, _adapter(chunk), sequence.long_rope)
            )
        keys, settings, filtered = _sampling_settings(batch)
        copies = [page for pair in batch.copies.values() for page in pair]
        vectors = upload(
            self._device,
            *(tokens, *_positions(spans)),
            *(pending_targets, pending_sources, copies),
            *(last_rows, keys, settings),
        )
        token_ids, positions, long_rope = vectors[:3]
        targets, sources, pages = vectors[3:6]
        self._last_rows, key_words, setting_words = vectors[6:]
        self._sampling_batch = SamplingBatch(
            key_words, setting_words.view(torch.float32).view(-1, 4), filtered
        )

        if copies:
            self._kv_cache.copy_pages(pages[0::2], pages[1::2])
        if pending_targets:
            token_ids.index_copy_(0, targets, self._sampled[sources])
        self._hidden = self._run(token_ids, positions, long_rope, spans)

    def logits_of_every_row(self, tokens: list[int], spans: list[Span]) -> Tensor:
        """Run one pass outside the scheduler, as the proof at start-up does."""
        token_ids, positions, long_rope = upload(self._device, tokens, *_positions(spans))
        hidden = self._run(token_ids, positions, long_rope, spans)
        return self._logits(hidden, segment_rows([(span.adapter, span.count) for span in spans]))

    def sample(self, batch: ScheduledBatch) -> Callable[[], StepOutput]:
        prompt_logprobs = self._score_prompts(batch)
        sampled_seqs, errors, pending, pending_listed = batch.sampled_seqs(), {}, None, None
        scored = [row for row, s in enumerate(sampled_seqs) if s.sampling.logprobs is not None]
        alternatives, listed = _alternatives([sampled_seqs[row].sampling for row in scored])
        self._sampled = self._unknown[:0]
        class_logits = {}
        if sampled_seqs:
            segments = segment_rows(
                [(_adapter(chunk), len(chunk.sampled_seqs)) for chunk in batch.chunks]
            )
            last_hidden = self._hidden[self._last_rows]
            class_logits = classify(last_hidden, batch.classified)
            logits = self._logits(last_hidden, segments)
            if scored:
                (rows,) = upload(self._device, scored)
                if not self._processed_logprobs:
                    logprobs = log_softmax(logits[rows])
            errors = self._logits_processors.apply(logits, sampled_seqs)
            if len(self._unknown):
                logits.index_fill_(1, self._unknown, -torch.inf)
            if scored and self._processed_logprobs:
                self._sampled, logprobs = sample_with_logprobs(
                    self._backend.sample, logits, self._sampling_batch, rows
                )
            else:
                self._sampled = self._backend.sample(logits, self._sampling_batch)
            if scored:
                if listed:
                    pending_listed = PendingListedLogprobs.take(logprobs, listed)
                pending = PendingLogprobs.take(
                    logprobs, self._sampled[rows], max(alternatives), self._unknown
                )
        tokens, started = download(self._sampled), self._started
        done = torch.cuda.current_stream().record_event() if self.overlaps else None

        def output() -> StepOutput:
            if done:
                done.synchronize()
            began, self._ended = max(started, self._ended), time.perf_counter()
            result = StepOutput(self._ended - began, tokens.tolist(), errors=errors)
            result.class_logits = {s: values.tolist() for s, values in class_logits.items()}
            if pending:
                entries = pending.read(alternatives)
                if pending_listed:
                    pending_listed.add_to(entries)
                for row, entry in zip(scored, entries, strict=True):
                    result.logprobs[sampled_seqs[row]] = entry
            for sequence, part in prompt_logprobs:
                counts = [_prompt_alternatives(sequence.sampling)] * len(part.values)
                result.prompt_logprobs.setdefault(sequence, []).extend(part.read(counts))
            return result

        return output

    def _run(
        self, token_ids: Tensor, positions: Tensor, long_rope: Tensor, spans: list[Span]
    ) -> Tensor:
        segments = segment_rows([(span.adapter, span.count) for span in spans])
        embedded = self._backend.linear_ops.embed(token_ids, self._decoder.weights, segments)
        return self._backend.forward(Inputs(embedded, token_ids, positions, long_rope), spans)

    def _logits(self, hidden: Tensor, segments: list[Segment]) -> Tensor:
        def head(rows: Tensor) -> Tensor:
            return self._backend.linear_ops.logits(rows, self._decoder.weights.head, segments)

        return self._decoder.logits(hidden, head)

    def _score_prompts(self, batch: ScheduledBatch) -> list[tuple[Sequence, PendingLogprobs]]:
        parts, row = [], 0
        for chunk in batch.chunks:
            sequence = chunk.sequence
            for start in chunk.scored[::SCORED_ROWS]:
                count = min(SCORED_ROWS, chunk.scored.stop - start)
                hidden = self._hidden[row + start - chunk.start :][:count]
                logprobs = log_softmax(self._logits(hidden, [Segment(_adapter(chunk), 0, count)]))
                (following,) = upload(self._device, sequence.prompt[start + 1 : start + 1 + count])
                alternatives = _prompt_alternatives(sequence.sampling)
                ranked = sequence.sampling.prompt_top_logprobs is not None
                part = PendingLogprobs.take(
                    logprobs, following, alternatives, self._unknown, ranked=ranked
                )
                parts.append((sequence, part))
            row += chunk.end - chunk.start
        return parts


def _adapter(chunk: Chunk) -> PlacedAdapter | None:
    entry = chunk.adapter
    return entry.placed if entry else None


def _alternatives(scored: list[Sampling]) -> tuple[list[int], dict[int, tuple[int, ...]]]:
    """Return how many of the likeliest tokens each row reports, and what some list instead."""
    counts = [0 if how.logprob_token_ids else how.logprobs or 0 for how in scored]
    listed = {row: how.logprob_token_ids for row, how in enumerate(scored) if how.logprob_token_ids}
    return counts, listed


def _prompt_alternatives(sampling: Sampling) -> int:
    if sampling.prompt_top_logprobs is None:
        return sampling.logprobs or 0
    return sampling.prompt_top_logprobs


def _positions(spans: list[Span]) -> tuple[list[int], list[int]]:
    """Return each row's position, and for each row 1 if its span has `long_rope`, else 0."""
    positions: list[int] = []
    long_rope: list[int] = []
    for span in spans:
        positions += range(span.start, span.start + span.count)
        long_rope += [int(span.long_rope)] * span.count
    return positions, long_rope


def _sampling_settings(batch: ScheduledBatch) -> "tuple[list[int], array[int], bool]":
    keys, settings, filtered = [], array("f"), False
    for chunk in batch.chunks:
        how = chunk.sequence.sampling
        for sequence in chunk.sampled_seqs:
            keys.append(noise_key(sequence.seed, chunk.end))
            settings.extend((how.temperature, how.top_k, how.top_p, how.min_p))
            filtered |= how.temperature > 0 and (how.top_k > 0 or how.top_p < 1 or how.min_p > 0)
    return keys, as_words(settings), filtered
