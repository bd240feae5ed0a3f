"""Every kind of folder that is refused, with the words that its refusal must hold.

`BROKEN[name]` is `(write, words)`, and `write(model, folder)` makes the folder.
"""

import json
import os
import shutil
import warnings
from fractions import Fraction

import numpy as np
import torch
from peft import IA3Config, PromptTuningConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.adapters.folders import (
    CONFIG,
    NPY_CONFIG,
    NPY_WEIGHTS,
    WEIGHTS,
    cast,
    edit_config,
    edit_npy,
    edit_tensors,
    rename_keys,
    to_npy,
    to_pickle,
    train,
)
from tests.support.models import make_model

BROKEN = {}
Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
PICKLE = "adapter_model.bin"


def broken(name, words, *changes, base=None, **options):
    """Train on the model, or on one with the settings in `base`; then apply `changes`."""

    def write(model, folder):
        trained_on = make_model(folder / ".base", **base) if base else model
        train(trained_on, folder, **options)
        for change in changes:
            change(folder)

    BROKEN[name] = write, words


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


def tensor(name, value):
    """Set one tensor, or with None drop it."""
    return lambda f: edit_tensors(
        f, lambda found: {k: v for k, v in (found | {name: value}).items() if v is not None}
    )


def content(file, data):
    return lambda folder: (folder / file).write_bytes(data)


def cut(file, size):
    return lambda folder: content(file, (folder / file).read_bytes()[:size])(folder)


def remove(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def npy(file, index, value):
    def change(array):
        array[index] = value
        return array

    return lambda folder: edit_npy(folder, file, change)


# Tensors that do not fit

broken(
    "no-such-module",
    [WEIGHTS, "qkv_proj", "matches nothing"],
    lambda f: rename_keys(f, "q_proj", "qkv_proj"),
)
broken(
    "other-architecture",
    ["transformer.h.0"],
    lambda f: rename_keys(f, "model.layers", "transformer.h"),
)
broken(
    "vision-tower",
    ["vision_tower"],
    tensor(A.replace("model.layers", "vision_tower.layers"), torch.ones(8, 64)),
)
broken("not-peft-names", ["lora_a", "PEFT's format"], lambda f: rename_keys(f, "lora_A", "lora_a"))
broken(
    "wider-model",
    [WEIGHTS, "[8, 96]", "needs [8, 64]"],
    base={"hidden_size": 96},
    target_modules=["q_proj"],
)
broken("other-kv-heads", ["k_proj", "needs [32, 8]"], base={"num_key_value_heads": 4})
broken("deeper-model", ["layers.2", "has 2 layers"], base={"num_hidden_layers": 3})
broken(
    "shallower-model",
    ["for 1 layers", "has 2"],
    base={"num_hidden_layers": 1},
    target_modules=["q_proj"],
)
broken(
    "nan",
    [WEIGHTS, B, "NaN"],
    tensor(B, torch.zeros(64, 8).index_fill(0, torch.tensor(40), torch.nan)),
)
broken(
    "infinity", [A, "infinity"], tensor(A, torch.full((8, 64), -torch.inf, dtype=torch.bfloat16))
)
broken("half-a-pair", [A, "lora_B"], tensor(B, None))
broken("ungathered-empty", [A, "ZeRO-3"], tensor(A, torch.zeros(0)))
broken("ungathered-flat", [A, "FSDP"], tensor(A, torch.ones(512)))
broken("transposed", [A, "[64, 8]"], tensor(A, torch.ones(64, 8)))
broken("integers", ["'I8'", "float32"], lambda f: cast(f, torch.int8))
broken("float8", ["F8_E4M3", "float32"], lambda f: cast(f, torch.float8_e4m3fn))
broken(
    "two-adapters", ["set the same thing"], tensor(f"{Q}.lora_A.other.weight", torch.ones(8, 64))
)
broken("no-tensors", ["holds no tensors"], lambda f: save_file({}, f / WEIGHTS))
broken(
    "whole-projection",
    ["o_proj", "modules_to_save", "Merge"],
    target_modules=["q_proj"],
    modules_to_save=["o_proj"],
)
broken(
    "bias-the-model-lacks",
    ["k_proj.bias", "matches nothing"],
    base={"attention_bias": True},
    bias="all",
    target_modules=["q_proj"],
)
broken(
    "stray-token-rows",
    ["trainable_tokens_delta", "not used"],
    config(trainable_token_indices=None),
    trainable_token_indices=[4],
)

# A config that belongs to other weights

broken("other-rank", ["has rank 8", "gives it 16"], config(r=16))
broken("other-targets", ["leaves out", "PEFT would ignore"], config(target_modules=["q_proj"]))
broken(
    "other-layers",
    ["layers.1", "leaves out"],
    config(layers_to_transform=[0]),
    target_modules=["q_proj"],
)
broken("dora-without-magnitudes", ["lacks", "use_dora"], config(use_dora=True))
broken(
    "magnitudes-without-dora",
    ["lora_magnitude_vector", "use_dora"],
    config(use_dora=False),
    use_dora=True,
)
broken("lora-bias-missing", ["lacks", "lora_bias"], config(lora_bias=True))
broken(
    "saved-module-missing",
    ["lm_head.weight", "modules_to_save"],
    config(modules_to_save=["lm_head"]),
)
broken("token-rows-missing", ["trainable_token_indices"], config(trainable_token_indices=[4]))

# Added tokens

_MORE = {"vocab_size": 322}
broken(
    "resized-without-tokenizer",
    ["322 tokens", "Save the tokenizer"],
    base=_MORE,
    modules_to_save=["embed_tokens", "lm_head"],
)
broken(
    "resized-lora-on-head",
    ["no row of model.embed_tokens"],
    base=_MORE,
    target_modules=["lm_head"],
    save={"save_embedding_layers": False},
)
broken(
    "shrunk-below-the-tokenizer",
    ["300 tokens", "needs 320"],
    base={"vocab_size": 300},
    modules_to_save=["lm_head"],
)
broken(
    "new-trainable-token",
    ["token 320", "save_embedding_layers"],
    base=_MORE,
    trainable_token_indices=[321],
)


def _add_token(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(train(model, folder))


BROKEN["tokenizer-adds-tokens"] = _add_token, ["<tool>", "no rows"]

# Methods and options that are not served

broken("pissa", ["PiSSA", "path_initial_model_for_weight_conversion"], init_lora_weights="pissa")
broken("olora", ["OLoRA", "path_initial_model_for_weight_conversion"], init_lora_weights="olora")
for init, method in {
    "pissa_niter_4": "PiSSA", "corda": "CorDA", "astra": "Astra", "lora_ga": "LoRA-GA",
    "loftq": "LoftQ", "future": "does not know",
}.items():  # fmt: skip
    broken(f"init-{init}", ["init_lora_weights", method], config(init_lora_weights=init))
_INVOKED = config(alora_invocation_tokens=[4, 5])
broken("activated-dora", ["alora_invocation_tokens", "DoRA"], _INVOKED, use_dora=True)
broken("activated-norm", ["fully trained model.norm"], _INVOKED, modules_to_save=["model.norm"])
broken("activated-embedding", ["LoRA on the embedding"], _INVOKED, target_modules=["embed_tokens"])
broken("activated-by-no-token", ["token 999", "has 320"], config(alora_invocation_tokens=[999]))
broken("replicated-layers", ["layer_replication"], config(layer_replication=[[0, 2], [0, 2]]))
broken("arrow", ["arrow_config"], config(arrow_config={"top_k": 3}))
broken("kasa", ["kasa_config"], config(kasa_config={"beta": 0.1}))
broken("pooled-qalora", ["use_qalora"], tensor(A, torch.ones(8, 4)), use_qalora=True)
broken("unknown-switch", ["use_future"], config(use_future=True))
broken("unknown-variant", ["future_config"], config(future_config={"blocks": 2}))
broken("token-classifier", ["TOKEN_CLS", "SEQ_CLS"], config(task_type="TOKEN_CLS"))
_SCORE = "base_model.model.score"
broken("classifier-without-head", ["score.weight", "CAUSAL_LM"], config(task_type="SEQ_CLS"))
broken("classifier-too-wide", ["[2, 96]", "64]"], tensor(f"{_SCORE}.weight", torch.ones(2, 96)))
broken("classifier-lost", ["SEQ_CLS"], tensor(f"{_SCORE}.lora_A.weight", torch.ones(8, 64)))


def _other_method(peft_config):
    def write(model, folder):
        with warnings.catch_warnings(action="ignore"):
            base = AutoModelForCausalLM.from_pretrained(model)
            get_peft_model(base, peft_config).save_pretrained(folder)

    return write


BROKEN["ia3"] = _other_method(IA3Config(task_type="CAUSAL_LM")), ["IA3", "Merge"]
BROKEN["prompt-tuning"] = (
    _other_method(PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)),
    ["PROMPT_TUNING", "Train it as LoRA"],
)

# Configs that an editor spoiled

broken("trailing-comma", [CONFIG, "not valid JSON", "line 2"], content(CONFIG, b'{"r": 8,\n}'))
broken("config-cut-short", [CONFIG, "not valid JSON"], cut(CONFIG, 100))
broken("config-is-a-list", ["not a PEFT configuration"], content(CONFIG, b"[]"))
broken("config-nested-deep", ["not valid JSON"], content(CONFIG, b"[" * 100_000))
broken("quoted-false", ["use_rslora", "bool"], config(use_rslora="false"))
broken("rank-in-part", ["$.r"], config(r=8.5))
broken("rank-zero", ["$.r"], config(r=0))
broken("alpha-nan", ["lora_alpha", "finite"], config(lora_alpha=float("nan")))
broken("bad-regex", ["regular expression", "q_proj("], config(alpha_pattern={"q_proj(": 4}))

# Clones, downloads and copies

_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
broken("lfs-pointer", [WEIGHTS, "git lfs pull"], content(WEIGHTS, _POINTER))
broken("web-page", [WEIGHTS, "web page"], content(WEIGHTS, b"<!DOCTYPE html>\n<html></html>"))
broken("empty-file", [WEIGHTS, "is empty"], content(WEIGHTS, b""))
broken("cut-in-header", [WEIGHTS, "cut short"], cut(WEIGHTS, 50))
broken("cut-in-data", [WEIGHTS, "cut short", "promises"], cut(WEIGHTS, -1))
broken("allocated-not-written", [WEIGHTS, "not a safetensors file"], content(WEIGHTS, bytes(9000)))
broken(
    "no-config",
    [CONFIG, "missing", ".json.txt"],
    lambda f: (f / CONFIG).rename(f / f"{CONFIG}.txt"),
)
broken(
    "renamed-by-browser",
    ["adapter_model (1)"],
    lambda f: (f / WEIGHTS).rename(f / "adapter_model (1).safetensors"),
)
broken(
    "dangling-link",
    [WEIGHTS, "cp -rL"],
    remove(WEIGHTS),
    lambda f: (f / WEIGHTS).symlink_to("../blobs/0"),
)
broken("pipe", [WEIGHTS, "not a regular file"], remove(WEIGHTS), lambda f: os.mkfifo(f / WEIGHTS))
broken("one-level-down", ["checkpoint-9", "one level down"],
       lambda f: shutil.copytree(f, f / "checkpoint-9"), remove(CONFIG, WEIGHTS))  # fmt: skip
broken("mlx", ["MLX"], content(CONFIG, json.dumps({"lora_parameters": {}}).encode()),
       lambda f: (f / WEIGHTS).rename(f / "adapters.safetensors"))  # fmt: skip
BROKEN["merged-model"] = shutil.copytree, ["whole model"]
BROKEN["empty-folder"] = lambda _, folder: folder.mkdir(), ["holds nothing"]
broken("pickle-cut-short", [PICKLE, "cut short"], to_pickle, cut(PICKLE, -100))
broken(
    "pickle-with-objects",
    [PICKLE, "run code"],
    remove(WEIGHTS),
    lambda f: torch.save({A: Fraction(1)}, f / PICKLE),
)
broken(
    "pickle-of-a-checkpoint",
    [PICKLE, "names to tensors"],
    remove(WEIGHTS),
    lambda f: torch.save({"step": 9}, f / PICKLE),
)

# Triton's .npy pair

broken("npy-alone", [NPY_CONFIG, "missing"], to_npy, remove(NPY_CONFIG))
broken("npy-cut-short", [NPY_WEIGHTS, "cut short"], to_npy, cut(NPY_WEIGHTS, -4))
broken(
    "npy-of-objects",
    [NPY_CONFIG, "plain .npy"],
    to_npy,
    lambda f: np.save(f / NPY_CONFIG, np.array([{}])),
)
broken(
    "npy-two-columns",
    ["3 or 4 columns"],
    to_npy,
    lambda f: edit_npy(f, NPY_CONFIG, lambda a: a[..., :2]),
)
broken(
    "npy-not-a-pair",
    ["13 rows", "not a pair"],
    to_npy,
    lambda f: edit_npy(f, NPY_CONFIG, lambda a: a[:, 1:]),
)
broken(
    "npy-integers",
    [NPY_WEIGHTS, "int16"],
    to_npy,
    lambda f: edit_npy(f, NPY_WEIGHTS, lambda a: a.astype("i2")),
)
broken("npy-nan", [NPY_WEIGHTS, "NaN"], to_npy, npy(NPY_WEIGHTS, (0, 3, 3), np.nan))
broken("npy-experts", ["row 2", "module id 13"], to_npy, npy(NPY_CONFIG, (0, 2, 0), 13))
broken("npy-rank-zero", ["row 2", "positive rank"], to_npy, npy(NPY_CONFIG, (0, 2, 2), 0))
broken("npy-repeated-row", ["repeats"], to_npy, npy(NPY_CONFIG, (0, ..., 1), 0))
broken("npy-deeper-model", ["layer 2", "has 2 layers"], to_npy, base={"num_hidden_layers": 3})
broken("npy-wider-model", [NPY_WEIGHTS, "the model needs"], to_npy, base={"hidden_size": 96})
broken("npy-narrower-model", [NPY_WEIGHTS, "the model needs"], to_npy, base={"hidden_size": 32})
broken("npy-dora-flag-dropped", ["the model needs"], lambda f: to_npy(f, columns=3), use_dora=True)


def _divide_magnitudes(folder):
    edit_tensors(folder, lambda found: {
        name: 1 + 0.01 * value if "magnitude" in name else value for name, value in found.items()
    })  # fmt: skip


broken(
    "npy-divided-magnitudes", ["normalize_weights.py"], _divide_magnitudes, to_npy, use_dora=True
)
