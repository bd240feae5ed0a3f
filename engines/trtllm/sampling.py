"""This module translates `Sampling` into upstream's `SamplingParams`.

It refuses what upstream would ignore or distort.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from engines.protocol import EngineConfig, Feature, InvalidRequestError, Sampling
from engines.trtllm.arguments import LlmArguments
from engines.trtllm.grammar import for_upstream

_REMEDY = "Leave it out, or use --engine native."


@dataclass(frozen=True)
class Translation:
    params: dict[str, Any]
    """These are the keyword arguments of `SamplingParams`, all but the seed."""
    stops: frozenset[int]


class AddBias:
    """This logits processor adds a bias. It is pickled and sent to the workers.

    It stands in for `embedding_bias`, with which the PyTorch sampler fails on some mixed batches.
    """

    def __init__(self, bias: dict[int, float]) -> None:
        self._ids = torch.tensor(list(bias))
        self._values = torch.tensor(list(bias.values()), dtype=torch.float32)

    def __call__(self, req_id: int, logits: torch.Tensor, *_: object, **__: object) -> None:
        self._ids, self._values = self._ids.to(logits.device), self._values.to(logits)
        logits[..., self._ids] += self._values


class AllowOnly(AddBias):
    """This logits processor also bans every token that has no bias."""

    def __call__(self, req_id: int, logits: torch.Tensor, *_: object, **__: object) -> None:
        super().__call__(req_id, logits)
        allowed = logits[..., self._ids]
        logits.fill_(-math.inf)
        logits[..., self._ids] = allowed


class Translator:
    def __init__(self, config: EngineConfig, arguments: LlmArguments, *, seeded: bool) -> None:
        self._config = config
        self._arguments = arguments
        self._name = arguments.runtime.name
        self._cpp = arguments.runtime.release.cpp_sampler
        # Only the C++ sampler masks unknown ids. The PyTorch sampler would walk the ban list in
        # Python, for each sequence in each step.
        self.unmasked = frozenset(() if self._cpp else config.unknown_token_ids)
        lacks: dict[Feature, str] = {
            "prompt_logprobs": "cannot score a prompt in bounded memory",
            "prompt_top_logprobs": "cannot score a prompt in bounded memory",
            "logprob_token_ids": "gives no log-probabilities for tokens of the client's choice",
            "classify": "takes no head from an adapter",
            "added_tokens": "takes no rows of the embedding from an adapter",
        }
        if self._cpp:
            lacks["top_logprobs"] = "gives the log-probability of the sampled token only"
        if not seeded:
            lacks["seed"] = "ignores the seeds of requests that share a batch"
        if arguments.model.build or arguments.kwargs.get("guided_decoding_backend") != "llguidance":
            lacks["guide"] = "cannot constrain the output with this tokenizer, backend or options"
        self.unsupported = {name: f"{self._name} {why}. {_REMEDY}" for name, why in lacks.items()}

    def translate(self, sampling: Sampling, prompt_length: int) -> Translation:
        self._check(sampling)
        stops = sampling.stop_token_ids
        if sampling.guide is not None:  # A grammar constrains nothing after its end token.
            stops |= frozenset(self._config.eos_token_ids)
        bans = {word[0] for word in sampling.bad_words}
        min_tokens = sampling.min_tokens if stops else 0
        # Upstream's `min_tokens` suppresses only `end_id`, and not the other stop tokens.
        if min_tokens and len(stops) > 1:
            if min_tokens < sampling.max_tokens or sampling.guide is not None:
                raise self._refusal("min_tokens with several stop tokens, unless it is max_tokens")
            bans, min_tokens = bans | stops, 0
        if sampling.allowed_token_ids:
            biases = self._allow_only(sampling, bans, stops if min_tokens else frozenset())
        else:
            biases = self._biases(sampling.logit_bias, bans)
        greedy = sampling.temperature == 0
        params: dict[str, Any] = {
            "max_tokens": max(1, sampling.max_tokens),
            "min_tokens": min_tokens,
            "temperature": 1.0 if greedy else sampling.temperature,
            "top_k": 1 if greedy else min(sampling.top_k, self._arguments.model.vocab_size),
            "top_p": 1.0 if greedy else sampling.top_p,
            "detokenize": False,
            "include_stop_str_in_output": True,
            **self._stopping(stops, sampling),
            **biases,
        }
        if sampling.min_p and not greedy:
            params["min_p"] = sampling.min_p
        if _penalised(sampling):
            params["presence_penalty"] = sampling.presence_penalty
            params["frequency_penalty"] = sampling.frequency_penalty
            params["repetition_penalty"] = sampling.repetition_penalty
            params["prompt_ignore_length"] = prompt_length
        if sampling.logprobs is not None:
            # Release 1.2 takes 0 to mean no log-probabilities at all.
            params["logprobs"] = max(1, sampling.logprobs)
        if grammar := sampling.guide:
            key = "grammar" if grammar.kind == "lark" else "json"
            params["guided_decoding"] = {key: for_upstream(grammar).text}
        return Translation(params, stops)

    def _stopping(self, stops: frozenset[int], sampling: Sampling) -> dict[str, Any]:
        # The C++ sampler keeps a stop word and its log-probability, but not those of `end_id`.
        if not stops or (self._cpp and sampling.logprobs is not None):
            return {"end_id": 0, "ignore_eos": True, "stop_token_ids": sorted(stops) or None}
        end_id, *others = sorted(stops)
        return {"end_id": end_id, "stop_token_ids": others or None}

    def _biases(self, bias: dict[int, float], bans: set[int]) -> dict[str, Any]:
        if not self._cpp:
            bias = bias | dict.fromkeys(bans, -math.inf)
            return {"logits_processor": AddBias(bias)} if bias else {}
        bans = bans.union(self._config.unknown_token_ids)
        params: dict[str, Any] = {"bad_token_ids": sorted(bans) or None}
        if bias:
            params["embedding_bias"] = dense = torch.zeros(self._arguments.model.vocab_size)
            dense[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32)
        return params

    def _allow_only(
        self, sampling: Sampling, bans: set[int], held_back: frozenset[int]
    ) -> dict[str, Any]:
        """Bias the allowed tokens and ban all others. `min_tokens` bans `held_back` at first."""
        allowed = set(sampling.allowed_token_ids) - bans
        # Upstream has no error for a row without a token, which could harm the whole batch.
        if allowed <= held_back:
            raise InvalidRequestError(
                "`bad_words` or `min_tokens` bans all of `allowed_token_ids`. Allow more tokens."
            )
        if sampling.guide is not None:
            raise self._refusal("allowed_token_ids together with structured output")
        bias = {token: sampling.logit_bias.get(token, 0.0) for token in allowed}
        if not self._cpp:
            return {"logits_processor": AllowOnly(bias)}
        dense = torch.full((self._arguments.model.vocab_size,), -math.inf)
        dense[list(bias)] = torch.tensor(list(bias.values()), dtype=torch.float32)
        return {"embedding_bias": dense}

    def _check(self, sampling: Sampling) -> None:
        asked: dict[Feature, object] = {
            "prompt_logprobs": sampling.prompt_logprobs,
            "logprob_token_ids": sampling.logprob_token_ids,
            "top_logprobs": sampling.logprobs,
            "guide": sampling.guide,
        }
        for feature, value in asked.items():
            if value and feature in self.unsupported:
                raise InvalidRequestError(self.unsupported[feature])
        if any(len(word) > 1 for word in sampling.bad_words):
            raise self._refusal("bad_words of more than one token")
        if sampling.logprobs is None:
            return
        gathers_logits = self._arguments.kwargs.get("gather_generation_logits")
        if self._arguments.model.build and not gathers_logits:
            raise InvalidRequestError(
                f"On {self._name}, a prebuilt engine gives log-probabilities only with "
                "--engine-option gather_generation_logits=true."
            )
        # Upstream takes log-probabilities after these have changed the logits, but the protocol
        # promises the model's own.
        distorting = {
            "penalties": _penalised(sampling),
            "logit_bias": sampling.logit_bias,
            "bad_words": sampling.bad_words,
            "allowed_token_ids": sampling.allowed_token_ids,
            "min_tokens": sampling.min_tokens,
            "structured output": sampling.guide,
            "a temperature other than 0 or 1": self._cpp and sampling.temperature not in (0, 1),
        }
        for name, used in distorting.items():
            if used:
                raise self._refusal(f"log-probabilities (logprobs, best_of) together with {name}")

    def _refusal(self, what: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._name} cannot honour {what}. {_REMEDY}")


def _penalised(sampling: Sampling) -> bool:
    counted = sampling.presence_penalty or sampling.frequency_penalty
    return bool(counted) or sampling.repetition_penalty != 1
