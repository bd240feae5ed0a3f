"""The model runner: it turns a scheduled batch into tensor work, without waiting for the device."""

import time
from array import array
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engines.native.backends.backend import Backend
from engines.native.backends.reference.linear import base_token_ids
from engines.native.execution.batch import Inputs, Segment, Span, segment_rows
from engines.native.execution.kv_cache import KVCache
from engines.native.execution.transfer import as_words, download, upload
from engines.native.lora.packing import PlacedAdapter
from engines.native.models.decoder import Decoder
from engines.native.sampling.classifier import classify
from engines.native.sampling.drawing import Draw, Drawer
from engines.native.sampling.logprobs import PendingLogprobs, log_softmax
from engines.native.sampling.own_vocabulary import OwnVocabularies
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
        self._vocab = decoder.weights.spec.vocab
        self._vocabularies = OwnVocabularies(self._vocab, unknown, self._device)
        self._unknown = torch.tensor(unknown, dtype=torch.int64, device=self._device)
        self._drawer = Drawer(backend.sample, self._unknown, processed_logprobs)
        self._own_drawer = Drawer(backend.sample, self._unknown[:0], processed_logprobs)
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
            pages, adapter = sequence.page_table, _adapter(chunk)
            long, every_row = sequence.long_rope, bool(chunk.scored)
            spans.append(Span(chunk.start, count, pages, adapter, long, chunk.state, every_row))
        keys, settings, filtered = _sampling_settings(batch)
        copies = [page for pairs in batch.copies.values() for pair in pairs for page in pair]
        vectors = upload(
            self._device,
            *(tokens, *_positions(spans)),
            *(pending_targets, pending_sources, copies),
            *(last_rows, keys, settings),
        )
        token_ids, positions, long_rope = vectors[:3]
        targets, sources, copied = vectors[3:6]
        self._last_rows, key_words, setting_words = vectors[6:]
        self._sampling_batch = SamplingBatch(
            key_words, setting_words.view(torch.float32).view(-1, 4), filtered
        )

        if copies:
            self._kv_cache.copy_pages(copied[0::2], copied[1::2])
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
        self._sampled = self._unknown[:0]
        class_logits = {}
        draws: list[Draw] = []
        if sampled_seqs := batch.sampled_seqs():
            segments = segment_rows(
                [(_adapter(chunk), len(chunk.sampled_seqs)) for chunk in batch.chunks]
            )
            last_hidden = self._hidden[self._last_rows]
            class_logits = classify(last_hidden, batch.classified)
            logits = self._logits(last_hidden, segments)
            if any(self._vocabularies.has_one(chunk.sequence) for chunk in batch.chunks):
                self._sampled, draws = self._draw_apart(batch, last_hidden, logits)
            else:
                draws = [self._drawer.draw(logits, sampled_seqs, self._sampling_batch)]
                self._sampled = draws[0].tokens
        tokens, started = download(self._sampled), self._started
        done = torch.cuda.current_stream().record_event() if self.overlaps else None

        def output() -> StepOutput:
            if done:
                done.synchronize()
            began, self._ended = max(started, self._ended), time.perf_counter()
            result = StepOutput(self._ended - began, tokens.tolist())
            result.class_logits = {s: values.tolist() for s, values in class_logits.items()}
            for draw in draws:
                result.errors |= draw.errors
                result.logprobs |= draw.read_logprobs()
            for sequence, part in prompt_logprobs:
                counts = [_prompt_alternatives(sequence.sampling)] * len(part.values)
                result.prompt_logprobs.setdefault(sequence, []).extend(part.read(counts))
            return result

        return output

    def _draw_apart(
        self, batch: ScheduledBatch, hidden: Tensor, logits: Tensor
    ) -> tuple[Tensor, list[Draw]]:
        """Sample the rows that have a vocabulary of their own, and then the others."""
        own: list[Chunk] = []
        others: list[Chunk] = []
        for chunk in batch.chunks:
            (own if self._vocabularies.has_one(chunk.sequence) else others).append(chunk)
        tokens, draws = self._last_rows.new_empty(len(logits)), []
        for chunks in own, others:
            sequences = [sequence for chunk in chunks for sequence in chunk.sampled_seqs]
            if not sequences:
                continue
            (rows,) = upload(self._device, [sequence.sample_row for sequence in sequences])
            whole = self._sampling_batch
            part = SamplingBatch(whole.keys[rows], whole.settings[rows], whole.filtered)
            if chunks is own:
                segments = segment_rows([(_adapter(c), len(c.sampled_seqs)) for c in chunks])
                wide = self._with_added_logits(hidden[rows], logits[rows], segments)
                unknown = self._vocabularies.unknown_masks(sequences)
                draws.append(self._own_drawer.draw(wide, sequences, part, unknown))
            else:
                draws.append(self._drawer.draw(logits[rows], sequences, part))
            tokens.index_copy_(0, rows, draws[-1].tokens)
        return tokens, draws

    def _run(
        self, token_ids: Tensor, positions: Tensor, long_rope: Tensor, spans: list[Span]
    ) -> Tensor:
        segments = segment_rows([(span.adapter, span.count) for span in spans])
        embedded = self._backend.linear_ops.embed(token_ids, self._decoder.weights, segments)
        token_ids = base_token_ids(token_ids, self._vocab, segments)
        return self._backend.forward(Inputs(embedded, token_ids, positions, long_rope), spans)

    def _logits(self, hidden: Tensor, segments: list[Segment]) -> Tensor:
        def head(rows: Tensor) -> Tensor:
            return self._backend.linear_ops.logits(rows, self._decoder.weights.head, segments)

        return self._decoder.logits(hidden, head)

    def _with_added_logits(self, hidden: Tensor, logits: Tensor, segments: list[Segment]) -> Tensor:
        head = partial(self._backend.linear_ops.added_logits, segments=segments)
        return self._vocabularies.join(logits, self._decoder.logits(hidden, head), segments)

    def _score_prompts(self, batch: ScheduledBatch) -> list[tuple[Sequence, PendingLogprobs]]:
        parts, row = [], 0
        for chunk in batch.chunks:
            sequence = chunk.sequence
            for start in chunk.scored[::SCORED_ROWS]:
                count = min(SCORED_ROWS, chunk.scored.stop - start)
                hidden = self._hidden[row + start - chunk.start :][:count]
                segments = [Segment(_adapter(chunk), 0, count)]
                logits, unknown = self._logits(hidden, segments), self._unknown
                if self._vocabularies.has_one(sequence):
                    logits = self._with_added_logits(hidden, logits, segments)
                    unknown = self._vocabularies.unknown(sequence)
                logprobs = log_softmax(logits)
                del logits
                (following,) = upload(self._device, sequence.prompt[start + 1 : start + 1 + count])
                alternatives = _prompt_alternatives(sequence.sampling)
                ranked = sequence.sampling.prompt_top_logprobs is not None
                part = PendingLogprobs.take(
                    logprobs, following, alternatives, unknown, ranked=ranked
                )
                parts.append((sequence, part))
            row += chunk.end - chunk.start
        return parts


def _adapter(chunk: Chunk) -> PlacedAdapter | None:
    entry = chunk.adapter
    return entry.placed if entry else None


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
