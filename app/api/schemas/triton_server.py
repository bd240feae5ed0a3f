"""This module defines the body of Triton's generate routes, as its TensorRT-LLM back end does."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, model_validator

from app.api.schemas.base import Count, Json, Penalty, Share, Wire, Word, expecting, listed
from app.api.schemas.sampling import BadWords, Choices, RepetitionPenalty, Stop
from app.generation.params import SamplingParams

_BY_NAME = 'Put the adapter\'s folder under --adapters and send "lora": "<folder name>".'


class GenerateBody(Wire):
    # This server pads nothing, and a length penalty matters only in beam search.
    inert = frozenset({"pad_id", "length_penalty", "len_penalty"})
    refused: ClassVar[Mapping[str, str]] = {
        "lora_task_id": _BY_NAME,
        "lora_weights": f"{_BY_NAME} Triton's two .npy files load as they are.",
        "lora_config": f"{_BY_NAME} Triton's two .npy files load as they are.",
        "beam_width": "There is no beam search: sample with `num_return_sequences`.",
        "return_context_logits": "Use `echo` with `logprobs` on /v1/completions.",
        "return_generation_logits": "Use `logprobs` on /v1/completions.",
        "embedding_bias_words": "Use `logit_bias` on /v1/completions.",
        "embedding_bias_weights": "Use `logit_bias` on /v1/completions.",
        "accumulate_tokens": "Join the events' `text_output` in the client.",
    }
    harmless: ClassVar[Mapping[str, object]] = {
        "beam_width": 1,
        "return_context_logits": False,
        "return_generation_logits": False,
        "accumulate_tokens": False,
    }

    id: Word | None = None
    text_input: str
    max_tokens: Count
    lora: Word | None = None
    stop_words: Stop = []
    bad_words: Annotated[Word | BadWords, expecting("a string or a list of strings")] = []
    end_id: Annotated[int, Field(ge=-1)] | None = Field(None, description="-1 for no end token.")
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Count = 0
    top_p: Share = 0.0
    min_p: Share = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    min_tokens: Count = Field(0, validation_alias=AliasChoices("min_tokens", "min_length"))
    random_seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = Field(
        None, validation_alias=AliasChoices("random_seed", "seed")
    )
    num_return_sequences: Choices = 1
    return_log_probs: bool = False
    exclude_input_in_output: bool | None = Field(None, description="True by default in a stream.")
    stream: bool | None = None
    parameters: Json = Field({}, description="Any of the other fields may stand in here.")

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(nested := data.get("parameters"), dict):
            return nested | {k: v for k, v in data.items() if v is not None} | {"parameters": {}}
        return data

    def sampling_params(self) -> SamplingParams:
        """Translate this body into the parameters that the generation code takes."""
        seed = self.random_seed
        if seed is not None and seed >= 2**63:
            # Triton's seeds are unsigned, and the engines' are signed.
            seed -= 2**64
        top_p = self.top_p
        # Triton reads 0 as unset. With neither top_p nor top_k it is greedy at any temperature.
        if top_p == 0 and self.top_k > 0:
            top_p = 1.0
        return SamplingParams(
            seed=seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            min_tokens=self.min_tokens,
            bad_words=listed(self.bad_words),
            stop=listed(self.stop_words),
            include_stop_str_in_output=True,
            ignore_eos=self.end_id == -1,
            stop_token_ids=() if self.end_id is None or self.end_id == -1 else (self.end_id,),
            logprobs_field="return_log_probs",
        )
