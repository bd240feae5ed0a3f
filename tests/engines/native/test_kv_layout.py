"""Sliding windows save KV memory, and the layers of a group never overlap in it."""

import json

import pytest
import torch

from engines.native.build import prepare
from engines.native.execution.kv_cache import KVCache
from engines.native.execution.kv_layout import KVLayout, choose_layout
from engines.native.weights.layers import Attention, AttentionSpec
from engines.protocol import EngineConfig
from tests.engines.native.driver import Driver, random_tokens
from tests.engines.native.models.families import GEMMA4, make_family
from tests.support.models import make_model
from tests.support.oracle import Oracle


def layers(*kinds):
    """Each kind is (count, KV heads, head_dim, window)."""
    specs = [AttentionSpec(h, h, dim, 1.0, w) for count, h, dim, w in kinds for _ in range(count)]
    return [Attention(spec, index) for index, spec in enumerate(specs)]


@pytest.mark.parametrize(
    ("count", "heads", "window"), [(26, 1, 512), (34, 4, 1024), (48, 8, 1024), (62, 16, 1024)]
)
def test_gemma3_at_32000_tokens_takes_under_a_third(count, heads, window, tmp_path):
    """These are the layers of the published sizes, with narrower heads."""
    config = {"model_type": "gemma3_text", "num_hidden_layers": count, "sliding_window": window}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": 8}
    config |= {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    limits = {"max_model_len": 32_000, "max_num_seqs": 1, "max_num_batched_tokens": 2048}
    setup = prepare(EngineConfig(model=str(tmp_path), device="cpu", **limits), print, print)
    budgets = setup.split_memory()
    assert budgets.kv_tokens == budgets.max_length == 32_000
    assert budgets.kv_bytes < 32_000 * count * 2 * heads * 8 * 4 / 3


def test_a_window_that_the_context_never_passes_changes_nothing():
    attentions = layers((5, 2, 16, 4096), (1, 2, 16, None))
    assert choose_layout(attentions, 4096, 16, 512) == KVLayout.plain(attentions)


def test_a_layer_that_is_also_read_without_a_window_keeps_all_its_kv():
    sliding, other, full = layers((2, 2, 16, 32), (1, 2, 16, None))
    layout = choose_layout([sliding, other, Attention(full.spec, 0)], 4096, 16, 64)
    assert [layout.windows[layout.group_of(layer)] for layer in (0, 1)] == [None, 32]


def test_heads_of_two_widths_share_pages_without_overlapping_and_are_copied_whole():
    attentions, size = layers((10, 2, 8, 32), (2, 1, 16, None)), 4
    layout = choose_layout(attentions, 4096, size, 64)
    assert set(layout.parts) == {1, 2}
    cache = KVCache(attentions, torch.empty(0), layout.groups + 1, size, 4096, layout=layout)

    def page_of(layer, page):
        first = page * layout.parts[layout.group_of(layer)] * size
        return cache.layers[layer][:, :, first : first + size]

    for layer in range(12):
        page_of(layer, layout.group_of(layer)).fill_(layer)
    for layer in range(12):
        cache.copy_pages(torch.tensor([layout.group_of(layer)]), torch.tensor([layout.groups]))
        assert page_of(layer, layout.groups).unique().tolist() == [layer]


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral with a window", "ministral"])
def test_a_context_that_would_not_fit_without_windows_answers_rightly(name, device, tmp_path):
    model, prompt = make_family(name, tmp_path), random_tokens(900)
    if name == "gemma4":  # Its sliding layers have narrower heads, and so share their lanes.
        kinds = {"layer_types": [*["sliding_attention"] * 3, "full_attention"], "pad_token_id": 0}
        make_model(model, "gemma4_text", **GEMMA4 | kinds)
    flags = {"device": device, "max_num_batched_tokens": 48, "max_model_len": 1024}
    attentions = prepare(EngineConfig(model=str(model)), print, print).model.trace.attentions
    whole = 1024 * 4 * KVLayout.plain(attentions).values_per_token
    engine = Driver(model, kv_cache_memory=int(0.9 * whole), **flags)
    answer = engine.one(prompt, max_tokens=70)
    Oracle(model).check_greedy(prompt, answer.tokens, answer.logprobs)
    assert engine.one([*prompt, *answer.tokens], max_tokens=1).summary.cached_tokens == 960
