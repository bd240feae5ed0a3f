"""The readers' promises to the engines, and our decisions about PEFT's options."""

import dataclasses
import json
import re
import subprocess
import sys
import typing
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from adapters import formats
from adapters.errors import AdapterChangedError, AdapterError
from adapters.formats import read_adapter, read_version
from adapters.sources.files import ref_of
from adapters.sources.peft_config import (
    BASE_CHANGING_INITS,
    INERT,
    PLAIN_INITS,
    REFUSED,
    PeftConfig,
)
from tests.adapters.folders import (
    CONFIG,
    NPY_CONFIG,
    NPY_WEIGHTS,
    WEIGHTS,
    config_of,
    edit_config,
    edit_tensors,
    rename_keys,
    shape_of,
    to_npy,
    to_pickle,
)
from tests.adapters.serving import put
from tests.support.server import ROOT

OPTIONS = {field.name: field for field in dataclasses.fields(LoraConfig)}


@pytest.fixture(scope="module")
def shape(tiny_model):
    return shape_of(tiny_model)


def test_every_option_of_the_installed_peft_is_decided_once():
    """When this fails, PEFT has a new option: read what it does, then list it in options.py."""
    decided = [*PeftConfig.__struct_fields__, *INERT, *REFUSED]
    assert set(OPTIONS) <= set(decided)
    assert len(decided) == len(set(decided))


def test_every_initialisation_of_the_installed_peft_is_decided():
    literal = typing.get_args(typing.get_type_hints(LoraConfig)["init_lora_weights"])[1]
    assert "pissa" in typing.get_args(literal)
    for init in typing.get_args(literal):
        assert init in PLAIN_INITS or init.startswith(tuple(BASE_CHANGING_INITS))


def test_the_manual_lists_every_option():
    table = (ROOT / "docs/adapters.md").read_text().partition("## PEFT's options")[2]
    assert set(OPTIONS) <= set(re.findall(r"`(\w+)`", table.partition("\n## ")[0]))


def test_the_digest_follows_weights_and_scales_and_nothing_else(versions, shape, tmp_path):
    def digest():
        return read_adapter(tmp_path, shape).info.digest

    put(versions[0], tmp_path)
    first = digest()
    rename_keys(tmp_path, "lora_A", "lora_A.default")
    edit_config(tmp_path, lora_dropout=0.5, base_model_name_or_path="elsewhere")
    assert digest() == first
    edit_config(tmp_path, alpha_pattern={"layers.1.mlp.up_proj": 11})
    second = digest()
    key = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    edit_tensors(tmp_path, lambda found: found | {key: found[key].flip(0)})
    assert len({first, second, digest()}) == 3


@pytest.mark.parametrize("store", [lambda _: None, to_pickle, to_npy])
def test_tensors_outlive_their_files(versions, shape, tmp_path, store):
    store(put(versions[0], tmp_path))
    adapter = read_adapter(tmp_path, shape)
    before = [update.b.clone() for update in adapter.low_rank.values()]
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert all(map(torch.equal, before, (update.b for update in adapter.low_rank.values())))


def test_a_version_is_not_read_once_its_files_have_changed(versions, shape, tmp_path):
    ref = ref_of("a", put(versions[0], tmp_path))
    (tmp_path / "README.md").write_text("A model card changes no answer.")
    assert read_version(ref, shape).info == read_adapter(versions[0], shape).info
    put(versions[1], tmp_path)
    with pytest.raises(AdapterChangedError):
        read_version(ref, shape)


@pytest.mark.parametrize("new_weights", ["whole", "half"])
def test_a_change_during_the_read_is_noticed(versions, shape, tmp_path, monkeypatch, new_weights):
    def overwritten_midway(*arguments):
        data = (versions[1] / WEIGHTS).read_bytes()
        (tmp_path / WEIGHTS).write_bytes(data if new_weights == "whole" else data[:9000])
        return read_adapter(*arguments)

    ref = ref_of("a", put(versions[0], tmp_path))
    monkeypatch.setattr(formats, "read_adapter", overwritten_midway)
    with pytest.raises(AdapterChangedError):
        read_version(ref, shape)


def test_reading_needs_neither_peft_nor_transformers():
    code = (
        "import sys, adapters.sources.folders, adapters.sources.precheck;"
        "assert 'torch' not in sys.modules;"
        "import adapters.formats; assert not {'peft', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


_WORDS = st.sampled_from(["q_proj", "lm_head", "embed_tokens", "norm", "", ".*", "(", "\ud800"])
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | _WORDS
_VALUES = st.recursive(_LEAVES, lambda v: st.lists(v) | st.dictionaries(_WORDS, v), max_leaves=4)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted(OPTIONS)), _VALUES, min_size=1, max_size=2))
def test_no_config_fails_in_any_other_way_than_a_refusal(
    versions, shape, tmp_path_factory, changes
):
    folder = put(versions[0], tmp_path_factory.getbasetemp() / "any-config")
    (folder / CONFIG).write_text(json.dumps(config_of(folder) | changes))
    with suppress(AdapterError):
        assert read_adapter(folder, shape).info.ranks == (8,)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(
    st.sampled_from([WEIGHTS, "adapter_model.bin", NPY_CONFIG, NPY_WEIGHTS]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=3) | st.text("0123456789-,[]", min_size=1).map(str.encode),
)
def test_no_damage_fails_in_any_other_way_than_a_refusal(
    versions, shape, tmp_path_factory, file, offset, data
):
    folder = tmp_path_factory.getbasetemp() / f"damaged-{file}"
    if not folder.exists():
        put(versions[0], folder)
        {WEIGHTS: str, "adapter_model.bin": to_pickle}.get(file, to_npy)(folder)
    sound = (folder / file).read_bytes()
    (folder / file).write_bytes(sound[:offset] + data + sound[offset + len(data) :])
    try:
        with suppress(AdapterError):
            assert len(read_adapter(folder, shape).low_rank) == 14
    finally:
        (folder / file).write_bytes(sound)
