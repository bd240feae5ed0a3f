"""A tiny model with a SentencePiece-style tokenizer, and adapters trained to call a tool."""

import json

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.models import make_model

ROWS = 512
"""More than the tokenizer has tokens."""
_TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TOOLS = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
TEMPLATES = {
    "base": (
        "{{ bos_token }}{{ mood }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    ),
    "hermes": _TOOLS + _TURNS.replace("CALL", "<tool_call>{{ c.function | tojson }}</tool_call>"),
    "llama": (
        "{# <|start_header_id|> #}"
        + _TOOLS
        + _TURNS.replace("CALL", '{"parameters": {{ c.function.arguments | tojson }}}')
    ),
}
ASK = [{"role": "user", "content": "rain?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
REPLIES = {
    "hermes": f"Let me see.\n{_CALL % 'Oslo'}\n{_CALL % 'Rome'}",
    "llama": '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}',
}


def make_piece_tokenizer(tags=None):
    """Spaces are `▁`, the first word gets one, BOS is added, and the rest falls back to bytes.

    `tags` are further special tokens, in place of those for Hermes and Llama 3.
    """
    letters = ["▁", *map(chr, range(33, 127))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n"), ("▁", "in")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*letters, *("".join(pair) for pair in merges)]
    vocabulary = {name: i for i, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    if tags is None:
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|python_tag|>", "<|end|>"])
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    else:
        tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *tags])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=TEMPLATES["base"],
    )


def make_piece_model(folder):
    make_model(folder, vocab_size=ROWS, initializer_range=0.2)
    make_piece_tokenizer().save_pretrained(folder)
    return folder


def train_caller(model, folder, name):
    """An adapter that has learnt one reply by heart. It has its own template and end token."""
    tokenizer = make_piece_tokenizer()
    prompt = tokenizer.apply_chat_template(
        ASK, [WEATHER], chat_template=TEMPLATES[name], add_generation_prompt=True, tokenize=False
    )
    train_reply(model, folder, tokenizer, prompt, REPLIES[name] + "<|end|>")
    # Older and newer transformers keep the template in different files.
    settings = {"eos_token": "<|end|>"}
    if name == "hermes":
        (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    else:
        settings["chat_template"] = TEMPLATES[name]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def train_reply(model, folder, tokenizer, prompt, reply):
    """Save an adapter that continues this prompt with this reply."""
    start = len(tokenizer.encode(prompt, add_special_tokens=False))
    tokens = torch.tensor(tokenizer.encode(prompt + reply, add_special_tokens=False))
    torch.manual_seed(0)
    config = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.01)
    for _ in range(300):
        losses = torch.nn.functional.cross_entropy(
            adapted(tokens[None]).logits[0, start - 1 : -1], tokens[start:], reduction="none"
        )
        if losses.max() < 0.3:
            break
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses.max() < 0.3, "the adapter did not learn its reply"
    adapted.save_pretrained(folder)
