"""Tiny seeded models and PEFT adapters, written as the real libraries write them."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.support.oracle import auto_class, load_base

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_SIZE = 320
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": TOKENIZER_SIZE,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tokenizer():
    """Byte-level BPE: ids 0 to 2 are special, and any text can be written."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "the quick brown fox jumps over the lazy dog while one server answers many requests "
        "with different adapters in the same forward pass and every user gets their own result"
    )
    tokenizer.train_from_iterator([text], trainer)
    assert tokenizer.get_vocab_size() == TOKENIZER_SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def make_model(folder, family="llama", *, seed=0, shard_size="1GB", **config):
    """A random model whose norms and biases are not the trivial ones they start as.

    With a `text_config` it is a vision checkpoint, and the tiny sizes go into that.
    """
    torch.manual_seed(seed)
    if "text_config" in config:
        config["text_config"] = TINY | config["text_config"]
    else:
        config = TINY | config
    config = AutoConfig.for_model(family, **copy.deepcopy(config))
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # As it starts, the state would be forgotten at once.
                parameter.sub_(5)
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_adapter(model, folder, *, seed=0, strength=0.05, **lora):
    """A PEFT folder in which every trainable tensor has moved, so that B is not zero."""
    base = load_base(model)
    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(base, LoraConfig(**defaults | lora))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(strength * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder
