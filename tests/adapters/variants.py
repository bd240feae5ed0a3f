"""Every valid kind of adapter folder, for any tiny model of two or more layers.

`VARIANTS[name](model, folder)` writes `folder` and returns the folder to give to the oracle. That
is `folder` itself where PEFT can read it, and else a clean twin, which is hidden inside it.
`PLAIN` names those that are only low-rank updates of the seven projections.
"""

import shutil
import zlib

import numpy as np
import torch
from peft import EvaConfig
from peft.tuners.lora.config import BdLoraConfig, MontecloraConfig, VeloraConfig

from tests.adapters.folders import (
    CONFIG,
    NPY_CONFIG,
    NPY_WEIGHTS,
    PROJECTIONS,
    cast,
    edit_config,
    edit_npy,
    edit_tensors,
    rename_keys,
    resave_config,
    tensors_of,
    to_npy,
    to_pickle,
    train,
    write_npy,
)

VARIANTS = {}
PLAIN = set()
EMBEDDING, HEAD = "embed_tokens", "lm_head"
TOKENS = [5, 9, 17, 200, 319]
"""The rows that variants with trainable tokens change. A prompt should hold some of them."""


def variant(name, *, plain=True, then=None, respell=None, **options):
    """`then` changes the folder for PEFT too. `respell` must leave the answers as they are."""

    def write(model, folder):
        train(model, folder, seed=zlib.crc32(name.encode()), **options)
        if then:
            then(folder)
        if not respell:
            return folder
        twin = folder / ".clean"
        shutil.copytree(folder, twin, ignore=shutil.ignore_patterns(twin.name))
        respell(folder)
        return twin

    VARIANTS[name] = write
    if plain:
        PLAIN.add(name)


# Ranks, targets and scales

for rank in (1, 8, 20, 256):
    variant(f"rank-{rank}", r=rank, lora_alpha=16)
variant("some-projections", target_modules=["q_proj", "v_proj"])
variant("default-targets", target_modules=None)
variant("first-layer", target_modules=PROJECTIONS, layers_to_transform=[0], layers_pattern="layers")
variant("second-layer", target_modules=PROJECTIONS, layers_to_transform=1)
variant("regex-targets", target_modules=r".*\.0\.(mlp\.(up|down)|self_attn\.k)_proj")
variant("excluded-modules", exclude_modules=["o_proj", "layers.1.mlp.up_proj"])
variant("excluded-layer", exclude_modules=r".*\.layers\.1\..*")
variant(
    "target-parameters",
    target_modules=[],
    target_parameters=["v_proj.weight", "up_proj.weight"],
    alpha_pattern={"up_proj.weight": 40, "v_proj": 2},
)
variant("rslora", use_rslora=True, r=16, lora_alpha=8)
variant("fractional-alpha", lora_alpha=5.5)
variant("rank-pattern", rank_pattern={"q_proj": 2, r"layers\.1\.mlp\..*": 12})
variant(
    "alpha-pattern",
    # The first match wins, a match begins at a dot, and it must reach the end of the name.
    alpha_pattern={r"^model\.layers\.0\.mlp\.up_proj": 64, "(up|v)_proj": 3, "proj": 99, "mlp": 99},
)
variant("rslora-patterns", use_rslora=True, lora_alpha=4, rank_pattern={"v_proj": 3},
        alpha_pattern={"down_proj": 1})  # fmt: skip
variant(
    "block-diagonal",
    use_bdlora=BdLoraConfig(["o_proj", "down_proj"], PROJECTIONS[:3], 2, match_strict=False),
)

# Options that act in training only

variant("dropout", lora_dropout=0.3)
for init in (False, "gaussian", "orthogonal", "mica", "nora"):
    variant(f"init-{str(init).lower()}", init_lora_weights=init, lora_alpha=4)
variant("init-eva", init_lora_weights="eva", eva_config=EvaConfig())
variant("velora", velora_config=VeloraConfig(num_groups=4))
variant("monteclora", monteclora_config=MontecloraConfig())
variant("qalora-on-an-unquantised-base", use_qalora=True)
variant("fan-in-fan-out", then=lambda folder: edit_config(folder, fan_in_fan_out=True))
variant("no-task-type", task_type=None)

# More than low-rank updates of the projections

for name, options in {
    "dora": {"use_dora": True},
    "dora-rslora-patterns": {"use_dora": True, "use_rslora": True, "rank_pattern": {"k_proj": 2}},
    "dora-embedding-and-head": {"use_dora": True, "target_modules": [EMBEDDING, HEAD, "v_proj"]},
    "dora-and-biases": {"use_dora": True, "bias": "all"},
    "lora-bias": {"lora_bias": True},
    "lora-bias-on-head": {"lora_bias": True, "target_modules": [HEAD, "o_proj"]},
    "all-biases": {"bias": "all", "target_modules": ["q_proj"]},
    "biases-of-targets": {"bias": "lora_only", "target_modules": ["v_proj", "up_proj"]},
    "lora-on-embedding": {"target_modules": [EMBEDDING]},
    "lora-on-head": {"target_modules": [HEAD]},
    "lora-on-both": {"target_modules": [EMBEDDING, HEAD, "q_proj"]},
    "lora-on-both-tables-not-saved": {
        "target_modules": [EMBEDDING, HEAD],
        "save": {"save_embedding_layers": False},
    },
    "lora-tied": {"target_modules": [EMBEDDING, "q_proj"], "ensure_weight_tying": True},
    "lora-tied-from-head": {"target_modules": [HEAD], "ensure_weight_tying": True},
    "lora-on-moved-embedding": {"target_modules": [EMBEDDING], "move_tables": True},
    "dora-on-moved-head": {"target_modules": [HEAD], "use_dora": True, "move_tables": True},
    "moved-tables": {"move_tables": True, "save": {"save_embedding_layers": True}},
    "saved-norms": {"modules_to_save": ["input_layernorm", "post_attention_layernorm", "norm"]},
    "saved-one-norm": {"modules_to_save": ["layers.1.input_layernorm", "q_norm", "k_norm"]},
    "saved-head": {"modules_to_save": [HEAD]},
    "saved-embedding": {"modules_to_save": [EMBEDDING]},
    "saved-both": {"modules_to_save": [EMBEDDING, HEAD]},
    "saved-tied": {"modules_to_save": [EMBEDDING], "ensure_weight_tying": True},
    "saved-head-and-moved-tables": {
        "modules_to_save": [HEAD],
        "move_tables": True,
        "save": {"save_embedding_layers": True},
    },
    "saved-head-lora-on-embedding": {"modules_to_save": [HEAD], "target_modules": [EMBEDDING]},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens-of-head": {"trainable_token_indices": {HEAD: TOKENS}},
    "tokens-of-both": {"trainable_token_indices": {EMBEDDING: TOKENS, HEAD: TOKENS}},
    "tokens-apart": {"trainable_token_indices": {EMBEDDING: TOKENS[:3], HEAD: TOKENS[2:]}},
    "tokens-and-moved-tables": {
        "trainable_token_indices": TOKENS,
        "move_tables": True,
        "save": {"save_embedding_layers": True},
    },
}.items():
    variant(name, plain=False, **options)

# Storage

for dtype in (torch.float16, torch.bfloat16, torch.float64):
    variant(str(dtype).removeprefix("torch."), then=lambda folder, dtype=dtype: cast(folder, dtype))
variant("pickle", save={"safe_serialization": False})
variant("legacy-pickle", then=lambda f: to_pickle(f, _use_new_zipfile_serialization=False))
variant("stale-pickle-beside-safetensors", then=lambda f: torch.save({}, f / "adapter_model.bin"))

# Names of tensors


def _leave_name_in(folder, name="default"):
    for role in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"):
        rename_keys(folder, role, f"{role}.{name}")
    rename_keys(folder, "lora_magnitude_vector", f"lora_magnitude_vector.{name}.weight")
    rename_keys(folder, ".norm.weight", f".norm.modules_to_save.{name}.weight")


variant("name-left-in", respell=_leave_name_in)
variant("own-name-left-in", plain=False, respell=lambda f: _leave_name_in(f, "sql-v2"),
        use_dora=True, target_modules=["q_proj", EMBEDDING], modules_to_save=["norm"])  # fmt: skip
for name, prefix in {
    "no-prefix": "model.",
    "bare-layers": "",
    "distributed": "module.base_model.model.model.",
    "compiled": "_orig_mod.base_model.model.model.",
    "wrapped-twice": "base_model.model.base_model.model.model.",
    "value-head-wrapper": "pretrained_model.base_model.model.model.",
    "multimodal-shell": "base_model.model.model.language_model.",
}.items():
    variant(name, respell=lambda f, new=prefix: rename_keys(f, "base_model.model.model.", new))
variant(
    "fsdp-wrappers",
    respell=lambda f: rename_keys(
        f, ".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."
    ),
)
_VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
variant("value-head", then=lambda f: edit_tensors(f, lambda found: found | _VALUE_HEAD))

# Configs

_OLD_KEYS = ["peft_type", "r", "lora_alpha", "target_modules", "task_type", "lora_dropout", "bias"]
variant(
    "old-peft",
    respell=lambda f: edit_config(f, keep=_OLD_KEYS, enable_lora=None, merge_weights=False),
)
variant(
    "newer-peft", respell=lambda f: edit_config(f, use_future=False, future_config=None, note="x")
)
variant(
    "edited-by-hand", respell=lambda f: edit_config(f, r=8.0, lora_alpha="16", peft_type="LORA ")
)
variant("trainer-notes", respell=lambda f: edit_config(f, unsloth_fixed=True, lorap_lr_ratio=16.0))
variant("four-keys-in-bfloat16", then=lambda f: cast(f, torch.bfloat16),
        respell=lambda f: edit_config(f, keep=_OLD_KEYS[:4]))  # fmt: skip
variant("only-alpha", r=12, respell=lambda f: edit_config(f, keep=["lora_alpha"]))
variant(
    "dora-unannounced", plain=False, use_dora=True, respell=lambda f: edit_config(f, keep=_OLD_KEYS)
)
variant("nulls", respell=lambda f: edit_config(f, rank_pattern=None, use_rslora=None, bias=None))
variant("all-linear-left-in", then=lambda f: edit_config(f, target_modules="all-linear"))
variant("more-targets-than-tensors", target_modules=["q_proj", "up_proj"],
        then=lambda f: edit_config(f, target_modules=PROJECTIONS))  # fmt: skip
for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
    variant(f"saved-as-{encoding}", respell=lambda f, encoding=encoding: resave_config(f, encoding))

# What else is in the folder


def _clutter(folder):
    (folder / "checkpoint-500").mkdir()
    shutil.copy(folder / CONFIG, folder / "checkpoint-500")
    for name in ("training_args.bin", "optimizer.pt", "._adapter_model.safetensors", ".DS_Store"):
        (folder / name).write_bytes(b"\0\1")
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")


def _link_to_blobs(folder):
    (folder / ".blobs").mkdir()
    for file in list(folder.glob("adapter_*")):
        file.rename(folder / ".blobs" / file.name)
        file.symlink_to(f".blobs/{file.name}")


variant("trainer-output", respell=_clutter)
variant("links-to-blobs", then=_link_to_blobs)

# Triton's .npy pair


def _fuse_qkv(folder):
    """One A for q, k and v, as in adapters that were trained on a fused projection."""
    edit_tensors(folder, lambda found: {
        name: found[name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")]
        if "lora_A" in name else tensor
        for name, tensor in found.items()
    })  # fmt: skip


def _to_fused_npy(folder):
    found = tensors_of(folder)
    layers = range(len(found) // 6)
    names = [f"base_model.model.model.layers.{layer}.self_attn" for layer in layers]
    weights = [
        torch.cat([
            found[f"{name}.q_proj.lora_A.weight"].flatten(),
            *(2 * found[f"{name}.{p}_proj.lora_B.weight"].flatten() for p in "qkv"),
        ])
        for name in names
    ]  # fmt: skip
    for file in list(folder.glob("adapter_*")):
        file.unlink()
    write_npy(folder, [[0, layer, 8] for layer in layers], weights)


def _patch_by_hand(folder):
    to_npy(folder, columns=3, batch=False)
    edit_npy(folder, NPY_CONFIG, lambda rows: np.hstack([rows, np.zeros((len(rows), 1))]))
    edit_npy(folder, NPY_WEIGHTS, lambda rows: np.asfortranarray(rows.astype(">f8")))


for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for columns, batch in ((3, True), (4, True), (3, False), (4, False)):
        variant(
            f"npy-{str(dtype).removeprefix('torch.')}-{columns}{'' if batch else '-unbatched'}",
            then=lambda folder, dtype=dtype: cast(folder, dtype),
            respell=lambda f, d=dtype, c=columns, b=batch: to_npy(f, dtype=d, columns=c, batch=b),
        )
variant("npy-mixed-ranks", rank_pattern={"q_proj": 2, "down_proj": 20}, respell=to_npy)
variant(
    "npy-one-layer", target_modules=["k_proj", "up_proj"], layers_to_transform=[0], respell=to_npy
)
variant("npy-dora", plain=False, use_dora=True, respell=to_npy)
variant("npy-fused-qkv", target_modules=PROJECTIONS[:3], then=_fuse_qkv, respell=_to_fused_npy)
variant("npy-patched-by-hand", respell=_patch_by_hand)
