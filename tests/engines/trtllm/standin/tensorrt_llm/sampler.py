"""The three samplers: 1.2's two, and 1.3's (sampler.py, and sampler/ on 1.3)."""

import math
from collections import Counter

import torch
from llguidance import LLMatcher
from tensorrt_llm.result import Logprob, Response
from tensorrt_llm.version import OLD, SEEDS_EVERY_ROW


class Sampler:
    def __init__(self, cpp, tokenizer):
        self.cpp = cpp
        # The default sampler of 1.2 ignores penalties, bans and min_p (TensorRT-LLM#9442), and has
        # one generator for all requests.
        self._complete = cpp or not OLD
        self._tokenizer = tokenizer
        self._shared = torch.Generator().manual_seed(42)
        self._first_row = None

    def check_batch(self, sequences):
        # The PyTorch sampler fails on some mixed batches (TensorRT-LLM#17890).
        biased = [sequence.params.embedding_bias is not None for sequence in sequences]
        assert self.cpp or biased[-1] or not any(biased), "embedding_bias has the wrong size"

    def sample(self, sequence, logits, row):
        params = sequence.params
        if row == 0:
            self._first_row = params.seed or 0, sequence.generated
        if params.logits_processor:
            params.logits_processor(0, logits.view(1, 1, -1), [sequence.tokens], None, None)
        self._guide(sequence, logits)
        if params.embedding_bias is not None:
            logits += params.embedding_bias
        if self._complete:
            _penalise(sequence, logits)
            logits[params.bad_token_ids or []] = -math.inf
        # Only the end token is held back (kernels/penaltyKernels.cu, sampler/token_ban.py).
        if sequence.generated < (params.min_tokens or 0) and not params.ignore_eos:
            logits[params.end_id] = -math.inf
        tempered = logits / (params.temperature or 1.0)
        token = int(logits.argmax()) if params.greedy else self._draw(sequence, tempered, row)
        if sequence.matcher and not sequence.matcher.is_stopped():
            sequence.matcher.consume_token(token)
        sequence.tokens.append(token)

        response = Response([token], cached_tokens=sequence.cached)
        # Release 1.2 takes 0 to mean none (sampling_params.py). Its C++ sampler measures after the
        # temperature (layers/penaltyLayer.cpp).
        if params.logprobs or (params.logprobs == 0 and not OLD):
            response.logprobs = [self._logprobs(tempered if self.cpp else logits, token, params)]
        if token == params.end_id and not params.ignore_eos:
            response.finish_reason = "stop"
            if self.cpp:  # The end token is not counted (kernels/stopCriteriaKernels.cu).
                response.tokens, response.logprobs = [], []
        elif sequence.generated >= sequence.max_tokens:
            response.finish_reason = "length"
        # On 1.3 `ignore_eos` drops the stop tokens too (executor/base_worker.py).
        elif token in (params.stop_token_ids or ()) and (OLD or not params.ignore_eos):
            response.finish_reason, response.stop_reason = "stop", token
        return response

    def _guide(self, sequence, logits):
        if not (guide := sequence.params.guided_decoding):
            return
        if sequence.matcher is None:
            read = LLMatcher.grammar_from_lark
            text = read(guide.grammar) if guide.grammar else None
            text = text or LLMatcher.grammar_from_json_schema(guide.json)
            sequence.matcher = LLMatcher(self._tokenizer, text, log_level=0)
        if sequence.matcher.is_error():  # This fails the whole step (grammar_matcher.py).
            raise ValueError(f"LLGuidance matcher error: {sequence.matcher.get_error()}")
        allowed = torch.tensor(list(sequence.matcher.compute_logit_bias()))
        logits[allowed[: len(logits)] == 0] = -math.inf

    def _draw(self, sequence, logits, row):
        params = sequence.params
        ranked, ids = logits.softmax(-1).sort(descending=True)
        if self._complete:
            ranked[ranked < (params.min_p or 0) * ranked[0]] = 0
        if params.top_k:
            ranked[params.top_k :] = 0
        ranked /= ranked.sum()
        ranked[ranked.cumsum(0) - ranked >= (params.top_p or 1.0)] = 0
        return int(ids[torch.multinomial(ranked, 1, generator=self._generator(sequence, row))])

    def _generator(self, sequence, row):
        if not self.cpp and (OLD or sequence.params.seed is None):
            return self._shared
        # A request's own numbers start afresh, whatever its prompt (sampler/seed_manager.py).
        if self.cpp or SEEDS_EVERY_ROW:
            return sequence.random
        # Early builds of 1.3 draw each row from its number and the first row's seed and position
        # (TensorRT-LLM#17172).
        return torch.Generator().manual_seed(hash((*self._first_row, row)))

    def _logprobs(self, logits, token, params):
        values = logits.log_softmax(-1)
        # The C++ sampler lists only the sampled token, and the default sampler of 1.2 may leave
        # that out (TensorRT-LLM#9374).
        ids = [] if self.cpp else values.topk(params.logprobs).indices.tolist()
        if self._complete and token not in ids:
            ids.insert(0, token)
        return {id_: Logprob(float(values[id_])) for id_ in ids}


def _penalise(sequence, logits):
    """The prompt counts, except for `prompt_ignore_length` (TensorRT-LLM#8127)."""
    params = sequence.params
    if penalty := params.repetition_penalty:
        seen = list(set(sequence.tokens))
        logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(sequence.tokens[params.prompt_ignore_length or 0 :]).items():
            logits[token] -= (params.presence_penalty or 0) + count * (
                params.frequency_penalty or 0
            )
