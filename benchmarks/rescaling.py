"""Measure what AWQ's and SmoothQuant's rescaling does to adapters trained on the original model.

    python -m benchmarks.rescaling

Both methods multiply each input column of a projection by a scale, and divide the norm or the
projection before it by the same scale. The model's function is unchanged, but an adapter now reads
inputs that it was not trained on. This runs SmolLM2 and the example adapters with transformers and
PEFT, in float32 on the CPU, and takes a few minutes.

The AWQ search here is a small one. It minimises the error of the rescaled projections' own outputs,
where AWQ's authors use the whole attention or MLP block's, and it does not clip weights.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parents[1] / "examples" / "adapters"
GROUP_SIZE = 64
"""The usual 128 does not divide this model's 576 inputs."""
CALIBRATION_SHAPE = (8, 256)
EXPONENTS = [step / 10 for step in range(10)]
ANSWER_TOKENS = 24
# Neither adapter was trained on these.
PROMPTS = (
    "Write a limerick about a forgetful cat.",
    "Draft a thank-you note for my piano teacher.",
    "What is the capital of Peru?",
    "Who painted the Sistine Chapel?",
    "Why do leaves change colour in autumn?",
    "How do I reverse a linked list in C?",
    "My SQL query returns duplicate rows. How do I fix it?",
    "What is 17 times 23?",
    "Solve 3x + 5 = 20 for x.",
    "Translate 'good evening' into Italian.",
    "How do you say 'library' in German?",
    "Summarise this: the match was postponed because the pitch was flooded.",
    "What should I cook for dinner tonight?",
    "Plan a weekend in Lisbon for me.",
    "How can I sleep better?",
    "Hello! How has your day been?",
)


@dataclass(frozen=True)
class Site:
    """A site is a place where a scale can move from one module's output into others' weights."""

    source: Any
    readers: list[nn.Linear]

    def weight(self) -> Tensor:
        return torch.cat([reader.weight for reader in self.readers])


@dataclass(frozen=True)
class Answers:
    """These are greedy answers on the original model, which every other model then scores."""

    tokens: Tensor
    attended: Tensor
    is_answer: Tensor
    """This covers the generated columns of `tokens`. It is false after an answer's end."""


def find_sites(model: Any) -> Iterator[Site]:
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield Site(layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj])
        # With grouped-query attention, several inputs of o_proj share one output of v_proj.
        if attention.v_proj.out_features == attention.o_proj.in_features:
            yield Site(attention.v_proj, [attention.o_proj])
        yield Site(layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj])
        yield Site(mlp.up_proj, [mlp.down_proj])


def round_to_int4(weight: Tensor) -> Tensor:
    """Round each group of inputs to the nearest of 16 levels, with a scale and a zero point."""
    groups = weight.reshape(-1, GROUP_SIZE)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-8)
    zero = (-low / step).round().clamp(0, 15)
    levels = ((groups / step).round() + zero).clamp(0, 15)
    return ((levels - zero) * step).reshape(weight.shape)


def awq_scales(site: Site, inputs: Tensor) -> Tensor:
    """Return the power of the inputs' mean size that leaves the least error after rounding."""
    weight, size, gram = site.weight(), inputs.abs().mean(0), inputs.T @ inputs

    def squared_error(scales: Tensor) -> float:
        difference = round_to_int4(weight * scales) / scales - weight
        return float((difference @ gram * difference).sum())

    powers = [size.pow(exponent).clamp(min=1e-4) for exponent in EXPONENTS]
    return min((power / (power.max() * power.min()).sqrt() for power in powers), key=squared_error)


def smoothquant_scales(site: Site, inputs: Tensor, strength: float) -> Tensor:
    """Return SmoothQuant's scales. It rescales only what follows a norm."""
    if isinstance(site.source, nn.Linear):
        return torch.ones(inputs.shape[1])
    largest_input, largest_weight = inputs.abs().amax(0), site.weight().abs().amax(0)
    return (largest_input**strength / largest_weight ** (1 - strength)).clamp(min=1e-5)


def rescaled(original: Any, tokens: Tensor, choose: Callable[[Site, Tensor], Tensor]) -> Any:
    """Return a copy of the model with the scales that `choose` finds on calibration tokens."""
    chosen: list[Tensor] = []

    def watch(site: Site) -> Any:
        return site.readers[0].register_forward_pre_hook(
            lambda _, inputs: chosen.append(choose(site, inputs[0].flatten(0, 1)))
        )

    hooks = [watch(site) for site in find_sites(original)]
    original.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    model = copy.deepcopy(original)
    for site, scales in zip(find_sites(model), chosen, strict=True):
        for reader in site.readers:
            reader.weight.mul_(scales)
        for parameter in site.source.parameters():
            parameter.div_(scales if parameter.dim() == 1 else scales[:, None])
    return model


def rounded(original: Any) -> Any:
    model = copy.deepcopy(original)
    for module in model.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.weight.copy_(round_to_int4(module.weight))
    return model


def variants(original: Any, calibration: Tensor) -> Iterator[tuple[str, Any]]:
    yield "Rounded to 4 bits", rounded(original)
    awq = rescaled(original, calibration, awq_scales)
    yield "AWQ's scales, not rounded", awq
    yield "AWQ's scales, rounded to 4 bits", rounded(awq)
    # The paper's default strength is 0.5, and llm-compressor's examples use 0.8.
    for strength in (0.5, 0.8):
        smoothed = rescaled(original, calibration, partial(smoothquant_scales, strength=strength))
        yield f"SmoothQuant's scales at strength {strength}, not rounded", smoothed


def with_each_adapter(model: Any) -> Iterator[tuple[str, Any]]:
    yield "no adapter", model
    for folder in sorted(ADAPTERS.iterdir()):
        adapted: Any = PeftModel.from_pretrained(model, folder)
        yield folder.name, adapted
        adapted.unload()
        vars(model).pop("peft_config", None)


def generate(model: Any, prompts: Any, end: int) -> Answers:
    tokens = model.generate(**prompts, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    is_end = tokens[:, prompts.input_ids.shape[1] :] == end
    is_answer = is_end.cumsum(1) - is_end.long() == 0
    return Answers(tokens, torch.cat([prompts.attention_mask, is_answer], 1), is_answer)


def score(model: Any, answers: Answers) -> tuple[Tensor, int]:
    """Return each answer token's log-probability, and how many answers the model would repeat."""
    length, attended = answers.is_answer.shape[1], answers.attended[:, :-1]
    positions = (attended.cumsum(1) - 1).clamp(min=0)
    logits = model(
        answers.tokens[:, :-1],
        attention_mask=attended,
        position_ids=positions,
        logits_to_keep=length,
    ).logits
    expected = answers.tokens[:, -length:]
    logprobs = logits.log_softmax(-1).gather(2, expected[..., None])[..., 0]
    differs = (logits.argmax(-1) != expected) & answers.is_answer
    return logprobs[answers.is_answer], int((~differs.any(1)).sum())


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    rows, length = CALIBRATION_SHAPE
    # Python's own manual is English text that every installation has.
    texts = sorted(topics.values(), key=len)[-rows:]
    calibration = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt")
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    prompts = tokenizer.apply_chat_template(chats, padding=True, **options)
    example = tokenizer.apply_chat_template(chats[2], **options)

    def show_example(model: Any) -> str:
        tokens = generate(model, example, tokenizer.eos_token_id).tokens
        return repr(
            tokenizer.decode(tokens[0, example.input_ids.shape[1] :], skip_special_tokens=True)
        )

    print(f"Mean log-probability error, answers unchanged, and the answer to {PROMPTS[2]!r}")
    print("Original")
    answers, exact = {}, {}
    for name, model in with_each_adapter(original):
        answers[name] = generate(model, prompts, tokenizer.eos_token_id)
        exact[name], _ = score(model, answers[name])
        print(f"  {name:12}{len(exact[name])} tokens  {show_example(model)}", flush=True)
    for title, base in variants(original, calibration.input_ids):
        print(title)
        for name, model in with_each_adapter(base):
            logprobs, same = score(model, answers[name])
            error = (logprobs - exact[name]).abs().mean()
            figures = f"{error:.3f}  {same:2} of {len(PROMPTS)}"
            print(f"  {name:12}{figures}  {show_example(model)}", flush=True)


if __name__ == "__main__":
    main()
