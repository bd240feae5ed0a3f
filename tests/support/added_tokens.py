"""Adapters that add tokens, trained and loaded as PEFT's documentation does it."""

import copy
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from tests.support.models import TOKENIZER_SIZE
from tests.support.oracle import Oracle, load_base

TOOL, WORD = TOKENIZER_SIZE, TOKENIZER_SIZE + 1
"""These are the ids of the tokens that `tool_and_word` adds."""
TABLES = ["embed_tokens", "lm_head"]


def tool_and_word(tokenizer):
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.add_tokens(["loraplex"])


def padding(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})


class TokenAdapter(Oracle):
    """The oracle is PEFT on a fresh base model, with the files that were saved.

    `add` changes the tokenizer. `rows` is the tables' new size: by default the tokenizer's. With
    False they are not resized.
    """

    def __init__(self, model, folder, add=tool_and_word, *, rows=None, save="auto", seed=0, **lora):
        self.folder, self.device = folder, "cpu"
        tokenizer = AutoTokenizer.from_pretrained(model)
        add(tokenizer)
        tokenizer.save_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

        def resized():
            base = load_base(model)
            if rows is not False:
                base.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
            return base

        torch.manual_seed(seed)
        defaults = {
            "r": 4,
            "lora_alpha": 8,
            "target_modules": "all-linear",
            "task_type": "CAUSAL_LM",
        }
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            adapted = get_peft_model(resized(), LoraConfig(**defaults | copy.deepcopy(lora)))
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(0.05 * torch.randn_like(parameter))
            adapted.save_pretrained(folder, save_embedding_layers=save)
            # The new rows of this model start from other random values.
            self.model = PeftModel.from_pretrained(resized(), folder).eval()
