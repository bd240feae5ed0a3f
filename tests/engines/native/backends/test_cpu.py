"""The C kernels against the PyTorch ops, and the engine on a machine that cannot build them."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from engines.native.backends import selfcheck
from engines.native.backends.cpu import backend as cpu
from engines.native.backends.cpu.build import Library, UnavailableError
from engines.native.backends.cpu.ops import CpuOps
from engines.native.backends.op_calls import list_op_calls
from engines.native.lora.packing import PlacedAdapter
from engines.native.weights.dense import in_panels
from engines.protocol import StartupError
from tests.engines.native.backends.decoders import load_decoder
from tests.engines.native.backends.spans import on_shuffled_pages
from tests.engines.native.driver import HAS_C_KERNELS, Driver, random_tokens
from tests.support.models import make_adapter, make_model
from tests.support.oracle import Oracle

pytestmark = pytest.mark.skipif(not HAS_C_KERNELS, reason="needs gcc and AVX2")

SHAPES = {
    "deep products": ("qwen2", {"hidden_size": 256, "intermediate_size": 1540}),
    "normed heads": ("qwen3", {"head_dim": 32, "attention_bias": True}),
    "more heads than a tile": (
        "llama",
        {"head_dim": 6, "hidden_size": 52, "num_attention_heads": 26, "num_key_value_heads": 1},
    ),
    "odd sizes and a window": (
        "mistral",
        {
            "head_dim": 22,
            "hidden_size": 69,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "intermediate_size": 101,
            "sliding_window": 37,
        },
    ),
}
BATCHES = [  # (adapter index or None, first position, rows)
    [(None, 0, 1)],
    [(None, 15, 1), (0, 16, 1), (0, 0, 1), (1, 400, 1), (1, 130, 3)],
    [(None, 5, 2), (0, 50, 200), (1, 90, 1), (1, 0, 70)],
]


@pytest.fixture(scope="module", params=[8, 16], ids="{} lanes".format)
def library(request):
    native = request.param == 16 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Library(request.param, "-mavx512f" if native else "-mavx2")


@pytest.fixture(autouse=True)
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def edit_weights(model, change):
    file = model / "model.safetensors"
    save_file({name: change(name, w) for name, w in load_file(file).items()}, file)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_kernel_matches_its_op(library, shape, stored, tmp_path):
    family, sizes = SHAPES[shape]
    model = make_model(tmp_path, family, num_hidden_layers=1, **sizes)
    edit_weights(model, lambda _, weight: weight.to(stored))
    panels = partial(in_panels, lanes=library.lanes)
    decoder, kv_cache = load_decoder(model, torch.device("cpu"), torch.float32, 16, panels)
    weights, calls = decoder.weights, list_op_calls(decoder)
    assert {linear.weight.panels.dtype for linear in weights.linears} == {stored}
    in_file = load_file(model / "model.safetensors")
    for module in (module for linear in weights.linears for module in linear.modules):
        assert torch.equal(weights.weight(module), in_file[f"{module}.weight"].float())
    ops = CpuOps(weights, kv_cache, library)
    adapters = [PlacedAdapter(one, one.data) for one in selfcheck.trial_adapters(calls, weights)]
    for batch in BATCHES:
        spans = on_shuffled_pages(batch, adapters, kv_cache)
        selfcheck.check_kernels(calls, ops, kv_cache, spans)
    x, head = torch.randn(7, weights.head.inputs), in_file["lm_head.weight"].float()
    torch.testing.assert_close(ops.linear_ops.logits(x, weights.head, []), x @ head.T)


def test_a_kernel_that_disagrees_stops_the_start(library, tiny_model, monkeypatch):
    monkeypatch.setattr(cpu, "for_this_machine", lambda: library)
    right = CpuOps.gate_up_silu
    monkeypatch.setattr(CpuOps, "gate_up_silu", lambda *arguments: 1.01 * right(*arguments))
    with pytest.raises(StartupError, match="gate_up_silu kernel disagrees with PyTorch"):
        Driver(tiny_model)


def test_a_model_with_pruned_rows_passes_the_start_up_check(tmp_path):
    model, prompt = make_model(tmp_path), random_tokens(9)
    first = torch.tensor([0])
    edit_weights(model, lambda name, w: w.index_fill(0, first, 0) if "proj" in name else w)
    answer = Driver(model).one(prompt)
    Oracle(model).check_greedy(prompt, answer.tokens, answer.logprobs)


def test_without_a_compiler_the_plain_ops_answer(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu, "for_this_machine", lambda: Library(8, "-mavx2"))
    engine, prompt = Driver(tiny_model), random_tokens(40)
    assert "no-such-compiler cannot be run; install gcc" in capsys.readouterr().out
    assert not engine.info.deterministic
    adapter = make_adapter(tiny_model, tmp_path / "adapter")
    answer = engine.one(prompt, adapter)
    Oracle(tiny_model, adapter).check_greedy(prompt, answer.tokens, answer.logprobs)


def test_a_failing_compiler_is_quoted():
    with pytest.raises(UnavailableError, match=r"failed: .*error.*-mno-such-target"):
        Library(8, "-mno-such-target")


def test_a_damaged_cache_is_not_in_the_way(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "loraplex").write_text("not a folder")
    product, out = torch.tensor([[2.0, 3.0]]), torch.empty(1, 1)
    Library(8, "-mavx2").kernels.swiglu(out.data_ptr(), product.data_ptr(), 1, 1)
    assert out.item() == pytest.approx(6 * torch.tensor(2.0).sigmoid().item())
