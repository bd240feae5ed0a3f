"""Tinker's names for the head and for the parts of `in_proj_qkv` are read as PEFT's are."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from adapters.errors import AdapterError
from adapters.formats import read_adapter
from adapters.formats.peft import preview_peft, write_peft
from adapters.formats.peft.expert_order import is_peft_layout
from adapters.sources.files import find_files
from adapters.sources.peft_config import read_peft_config
from engines.native.models.config import read_spec
from tests.adapters.folders import CONFIG, WEIGHTS, edit_config
from tests.engines.native.models.families import make_family
from tests.support.models import make_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5 with vision"])
def model(request, tmp_path_factory):
    return make_family(request.param, tmp_path_factory.mktemp("hybrid"))


def changes(folder, model):
    updates = read_adapter(folder, read_spec(model)).low_rank
    return {module: one.scale * one.b @ one.a for module, one in updates.items()}


def as_tinker_saves(folder, keep_whole=False):
    tensors = {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        if "in_proj_qkv" in name:
            # Each part gets factors of its own, with the same product.
            pieces = tensor.split([24, 24, 32]) if "lora_B" in name else [tensor] * 3
            for part, piece, factor in zip("qkv", pieces, (1, 2, 4), strict=True):
                own = piece * factor if "lora_B" in name else piece / factor
                tensors[name.replace("in_proj_qkv", f"in_proj_{part}")] = own
        if "lora_" in name and (keep_whole or "in_proj_qkv" not in name):
            tensors[name.replace("lm_head", "model.unembed_tokens")] = tensor
    save_file(tensors, folder / WEIGHTS)
    edit_config(folder, target_modules="all-linear")


def test_tinkers_names_give_the_same_changes_and_convert_to_pefts(model, tmp_path):
    targets = ["in_proj_qkv", "in_proj_z", "q_proj", "lm_head"]
    folder = make_adapter(model, tmp_path / "own", r=4, target_modules=targets)
    expected = changes(folder, model)
    as_tinker_saves(folder)
    torch.testing.assert_close(changes(folder, model), expected)
    assert not is_peft_layout(load_file(folder / WEIGHTS), read_peft_config(folder / CONFIG))
    assert "lm_head" in preview_peft(find_files(folder))[0].low_rank

    spec = read_spec(model)
    write_peft(read_adapter(folder, spec), tmp_path / "clean", spec, base_model=str(model))
    torch.testing.assert_close(changes(tmp_path / "clean", model), expected)


def test_an_update_of_the_whole_beside_those_of_its_parts_is_refused(model, tmp_path):
    folder = make_adapter(model, tmp_path, target_modules=["in_proj_qkv"])
    as_tinker_saves(folder, keep_whole=True)
    with pytest.raises(AdapterError, match="has its own update too"):
        changes(folder, model)
