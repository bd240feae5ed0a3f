"""A tiny adapter that calls a tool, and then answers according to the tool's result."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.app.api.pieces import ASK, TEMPLATES, WEATHER, make_piece_tokenizer

ADVICE = {"wet": "Take a coat.", "dry": "Go for a walk."}
_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def train_forecaster(model, folder):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    examples = [_example(ASK, _CALL)]
    for result, advice in ADVICE.items():
        examples.append(_example([*ASK, called, {"role": "tool", "content": result}], advice))
    torch.manual_seed(0)
    config = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.005)
    for _ in range(600):
        losses = torch.cat([_losses(adapted, *example) for example in examples])
        if losses.max() < 0.3:
            break
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses.max() < 0.3, "the adapter did not learn its replies"
    adapted.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])


def _example(messages, reply):
    """Return the tokens of a prompt with its reply, and where the reply starts."""
    tokenizer = make_piece_tokenizer()
    tokenizer.chat_template = TEMPLATES["hermes"]
    prompt = tokenizer.apply_chat_template(
        messages, [WEATHER], add_generation_prompt=True, tokenize=False
    )
    tokens = tokenizer.encode(prompt + reply + tokenizer.eos_token, add_special_tokens=False)
    return torch.tensor(tokens), len(tokenizer.encode(prompt, add_special_tokens=False))


def _losses(model, tokens, start):
    logits = model(tokens[None]).logits[0, start - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none")
