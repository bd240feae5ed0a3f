"""This module defines the fields that completions and chat share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from app.api import limits
from app.api.schemas.base import (
    Addressed,
    Count,
    Items,
    Penalty,
    Share,
    Wire,
    Word,
    expecting,
    listed,
)
from app.api.schemas.structured_outputs import StructuredOutputFields
from app.generation.params import SamplingParams
from app.generation.truncation import WHAT_FITS, Truncation

Choices = Annotated[int, Field(ge=1, le=limits.CHOICES_PER_PROMPT)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Stop = Annotated[
    Word | Annotated[Items[Word], Field(max_length=limits.STOP_STRINGS)],
    expecting(
        f"a string or up to {limits.STOP_STRINGS} strings, "
        f"each of at most {limits.WORD_CHARS} characters"
    ),
]
AllowedTokenIds = Annotated[Items[int], Field(min_length=1, max_length=limits.ALLOWED_TOKEN_IDS)]
PromptLogprobs = Annotated[TopLogprobs, expecting(f"0 to {limits.TOP_LOGPROBS} alternatives")]
KeptTokens = Annotated[
    Annotated[int, Field(ge=1)] | Annotated[int, Field(ge=WHAT_FITS, le=WHAT_FITS)],
    expecting("a number of tokens of 1 or more, or -1 for as many as fit"),
]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31)]
BadWords = Annotated[Items[Word], Field(max_length=limits.BAD_WORDS)]


def _check_bias_count(biases: Any) -> Any:
    """Count the biases first. pydantic would check each one before it counts them."""
    if isinstance(biases, dict) and len(biases) > limits.BIASED_TOKENS:
        raise ValueError("There are too many")
    return biases


LogitBias = Annotated[
    dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")],
        Annotated[float, Field(ge=-100, le=100)],
    ],
    Field(max_length=limits.BIASED_TOKENS),
    BeforeValidator(_check_bias_count),
    expecting(f"up to {limits.BIASED_TOKENS} token ids, each with a bias from -100 to 100"),
]


class StreamOptions(Wire):
    inert = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class RepetitionDetection(Wire):
    """vLLM ends a choice that loops. That is off unless `max_pattern_size` is set."""

    inert = frozenset({"min_pattern_size", "min_count"})
    refused: ClassVar[Mapping[str, str]] = {
        "max_pattern_size": "There is no `repetition_detection`: use a penalty, or `max_tokens`."
    }
    harmless: ClassVar[Mapping[str, object]] = {"max_pattern_size": 0}


class SamplingBody(StructuredOutputFields, Addressed):
    inert = frozenset(
        {
            "guided_decoding_backend",
            "mm_payload",
            "request_id",
            "return_mm_kwargs",
            "return_token_offsets",
            "session_id",
            "spaces_between_special_tokens",
            "stream_interval",
            "user",
        }
    )
    refused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ("use_beam_search", "length_penalty", "early_stopping"),
            "There is no beam search: sample with `n` or `best_of`.",
        ),
        **dict.fromkeys(
            ("prompt_embeds", "mm_processor_kwargs", "media_io_kwargs", "ec_transfer_params"),
            "This server reads only text and token ids. Remove the field.",
        ),
        **dict.fromkeys(
            ("vllm_xargs", "logits_processors"),
            "There are no plug-ins: use `logit_bias`, `allowed_token_ids` or structured output.",
        ),
        "kv_transfer_params": "This server computes every prompt itself. Remove the field.",
        "watermarking": "This server adds no watermark. Remove the field.",
        "return_weight_versions": "`batching.adapter_digest` says which adapter answered.",
        "routed_experts_prompt_start": "The choice of experts is not reported. Remove the field.",
    }
    harmless: ClassVar[Mapping[str, object]] = {
        "use_beam_search": False,
        "length_penalty": 1,
        "early_stopping": False,
        "prompt_embeds": [],
        "mm_processor_kwargs": {},
        "media_io_kwargs": {},
        "ec_transfer_params": {},
        "vllm_xargs": {},
        "logits_processors": [],
        "kv_transfer_params": {},
        "watermarking": False,
        "return_weight_versions": False,
        "routed_experts_prompt_start": 0,
    }

    n: Choices = 1
    seed: Annotated[int, Field(ge=-(2**63), le=2**63 - 1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Share = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Share = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: LogitBias = {}
    bad_words: BadWords = []
    stop: Stop = []
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.STOP_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Count = 0
    allowed_token_ids: AllowedTokenIds | None = None
    logprob_token_ids: Annotated[Items[int], Field(max_length=limits.LOGPROB_TOKEN_IDS)] = []
    prompt_logprobs: PromptLogprobs | None = None
    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Literal["left", "right"] = "left"
    priority: Priority = 0
    repetition_detection: RepetitionDetection | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Word | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling_params(self) -> SamplingParams:
        """Translate this body into the parameters that the generation code takes.

        Call this in a thread if there is a `grammar_field`, since a grammar may need converting.
        """
        kept = self.truncate_prompt_tokens
        return SamplingParams(
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            bad_words=listed(self.bad_words),
            stop=listed(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
            logprob_token_ids=tuple(dict.fromkeys(self.logprob_token_ids)),
            prompt_logprobs=self.prompt_logprobs,
            priority=self.priority,
            truncation=Truncation(kept, self.truncation_side) if kept else None,
            grammar=self.requested_grammar(),
            grammar_field=self.grammar_field or "tools",
        )
