"""Classifier and reward adapters as PEFT writes them, and transformers' scores for them."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification


def _base(model, rows=None, pad_token_id=None, **config):
    base = AutoModelForSequenceClassification.from_pretrained(model, dtype=torch.float32, **config)
    if pad_token_id is not None:
        base.config.pad_token_id = pad_token_id
    base.resize_token_embeddings(rows, mean_resizing=False)
    return base


def make_classifier(model, folder, *, labels, seed=0, rows=None, **lora):
    """With `rows`, the embedding is resized first."""
    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "SEQ_CLS"}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(
            _base(model, rows, num_labels=labels), LoraConfig(**defaults | lora)
        )
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
        adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def class_logits(model, adapter, prompts, *, labels, **config):
    """The logits of each prompt, taken alone. `config` changes the base model's."""
    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(_base(model, num_labels=labels, **config), adapter)
    return [adapted.eval()(input_ids=torch.tensor([p])).logits[0].tolist() for p in prompts]
