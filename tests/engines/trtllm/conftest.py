import json
import shutil

import pytest

from adapters.sources.files import ref_of
from tests.engines.trtllm.standin import VERSIONS
from tests.support.models import TINY


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def colours(tiny_adapters):
    """By name: red has rank 4, green 8 and blue 20."""
    return {folder.name: ref_of(folder.name, folder) for folder in tiny_adapters.iterdir()}


@pytest.fixture(scope="session")
def prebuilt(tiny_model, tmp_path_factory):
    """`tiny_model` as `trtllm-build` lays it out, with the tokenizer's files copied in."""
    folder = tmp_path_factory.mktemp("prebuilt")
    for file in [*tiny_model.glob("tokenizer*"), *tiny_model.glob("chat_template*")]:
        shutil.copy(file, folder)
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    heads = ("num_attention_heads", "num_key_value_heads")
    modules = ["attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"]
    config = {
        "version": "1.2.1",
        "pretrained_config": {
            "architecture": "LlamaForCausalLM",
            "dtype": "float16",
            "head_size": TINY["head_dim"],
            "mapping": {"world_size": 1},
            **{name: TINY[name] for name in (*sizes, *heads)},
        },
        "build_config": {
            "max_seq_len": 256,
            "max_batch_size": 8,
            "max_num_tokens": 128,
            "plugin_config": {"lora_plugin": "auto", "use_paged_context_fmha": False},
            "lora_config": {"lora_target_modules": modules, "max_lora_rank": 8},
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "rank0.engine").write_text(str(tiny_model))
    return folder
