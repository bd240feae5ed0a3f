"""A large batch gives its last rows, and every key and value, as if no row had skipped a layer."""

import pytest
import torch
from msgspec.structs import replace

from engines.native.backends.cuda.graphs import GraphedDecoder
from engines.native.backends.cuda.last_layer import LastLayerApart, graphed
from engines.native.execution.batch import Inputs
from engines.native.execution.runner import ModelRunner
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from tests.engines.native.backends.cuda_bench import GPU, Bench
from tests.engines.native.driver import Driver, random_tokens, request
from tests.engines.native.models.families import HAS_EXPERTS, HYBRID
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from lanes that are masked

DTYPE = torch.bfloat16 if GPU else torch.float16
HAS_HYBRIDS = pytest.mark.skipif(not HAS_EXPERTS, reason="transformers has no Qwen3.5")


def hybrid(*layers):
    return "qwen3_5_text", HYBRID | {"num_hidden_layers": len(layers), "layer_types": list(layers)}


@torch.inference_mode()
@pytest.mark.parametrize(
    "shape",
    [
        "odd sizes and a window",
        pytest.param(hybrid("linear_attention", "full_attention"), marks=HAS_HYBRIDS),
    ],
)
def test_the_last_rows_and_the_cache_are_those_of_a_whole_pass(shape, tmp_path):
    bench = Bench(tmp_path, shape, DTYPE, prefill_rows=64)
    spans, last_rows = bench.spans((None, 0, 1), (1, 0, 21)), [0, 21]
    if bench.kv_cache.recurrent:
        spans = [replace(span, state=StateSlots(NO_SLOT, i)) for i, span in enumerate(spans)]
    inputs = Inputs.zeros(22, bench.weights.embedding)
    inputs.embedded.normal_()

    def run(decoder, every_row):
        for cache in bench.kv_cache.layers.values():
            cache.zero_()
        hidden = decoder(inputs, [replace(span, every_row=every_row) for span in spans]).clone()
        return hidden, [cache.clone() for cache in bench.kv_cache.layers.values()]

    expected, caches = run(GraphedDecoder(bench.decoder, bench.ops), True)
    apart, tolerance = graphed(bench.decoder, bench.ops), 0 if GPU else 1e-2
    if GPU:
        apart.capture()
    for every_row, rows in (False, last_rows), (True, slice(None)):
        hidden, stored = run(apart, every_row)
        found, wanted = (hidden[rows], stored), (expected[rows], caches)
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
        assert hidden[2].equal(expected[2]) == every_row


@HAS_HYBRIDS
@torch.inference_mode()
def test_every_row_goes_through_a_last_layer_that_is_recurrent(tmp_path):
    bench = Bench(tmp_path, hybrid("full_attention", "linear_attention"), DTYPE)
    assert not isinstance(graphed(bench.decoder, bench.ops), LastLayerApart)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_runner_reads_only_the_rows_that_it_asked_for(device, tmp_path, monkeypatch):
    run, spoilt = ModelRunner._run, []

    def spoil_the_others(self, token_ids, positions, long_rope, spans):
        hidden = run(self, token_ids, positions, long_rope, spans)
        for span, rows in zip(spans, hidden.split([span.count for span in spans]), strict=True):
            if not span.every_row:
                spoilt.append(rows[:-1].fill_(torch.nan))
        return hidden

    monkeypatch.setattr(ModelRunner, "_run", spoil_the_others)
    model = make_model(tmp_path / "model", "qwen3")
    adapter, prompt = make_adapter(model, tmp_path / "own"), random_tokens(300)
    engine, oracle = Driver(model, device=device, dtype="float32"), Oracle(model, adapter)
    spoilt.clear()  # The engine has warmed up.
    (plain,) = engine.run(request(prompt, adapter, max_tokens=3, logprobs=0))
    oracle.check_greedy(prompt, plain.tokens, plain.logprobs)
    assert sum(map(len, spoilt)) == 299
    (scored,) = engine.run(request(prompt, adapter, prompt_logprobs=True, logprobs=0))
    found = [entry.logprob for entry in scored.prompt_logprobs[-299:]]
    assert found == pytest.approx(oracle.logprobs(prompt[:1], prompt[1:]), abs=1e-3)
