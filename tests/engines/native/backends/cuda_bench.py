"""A tiny model under the CUDA ops: interpreted on the CPU, and for real where there is a GPU."""

from dataclasses import replace

import torch

from engines.native.backends import selfcheck
from engines.native.backends.cuda.buckets import Buckets, bucket_sizes
from engines.native.backends.cuda.card import Card
from engines.native.backends.cuda.head import CudaLinear
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.tuning import tune
from engines.native.backends.op_calls import list_op_calls
from engines.native.lora.arena import Arena
from tests.engines.native.backends.decoders import load_decoder
from tests.engines.native.backends.spans import on_shuffled_pages
from tests.engines.native.models.families import FAMILIES
from tests.support.models import make_model
from tests.support.quantized import quantize_checkpoint

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
SHAPES = {
    "plain": ("qwen2", {"intermediate_size": 640, "num_hidden_layers": 1}),
    "normed heads": ("qwen3", {"head_dim": 32, "num_hidden_layers": 1}),
    "odd sizes and a window": (
        "mistral",
        {
            "head_dim": 24,
            "hidden_size": 72,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "intermediate_size": 100,
            "sliding_window": 70,
        },
    ),
}
for name in "gemma3", "gemma2", "gemma4", "gemma4, heads of 512", "granite with sinks", "phi":
    SHAPES[name] = FAMILIES[name][1:]


def this_card():
    return Card.current() if GPU else Card(False, 8, 227 * 1024, runs_ptx=False)


class Bench:
    """`format` is one of `FORMATS`, and any other keyword overrides a field of `Tuning`."""

    @torch.inference_mode()
    def __init__(
        self, folder, shape, dtype=torch.float32, *, format=None, fp8_scales=None, **tuning
    ):
        family, config = SHAPES[shape] if isinstance(shape, str) else shape
        model = make_model(folder / "plain", family, **config)
        if format:
            model = quantize_checkpoint(model, folder / format, format)
        decoder, self.kv_cache = load_decoder(model, DEVICE, dtype, 64, fp8_scales=fp8_scales)
        self.decoder = decoder
        self.weights, self.calls = decoder.weights, list_op_calls(decoder)
        self.arena = Arena(self.weights, 2**23)
        trials = selfcheck.trial_adapters(self.calls, self.weights)
        self.adapters = [self.arena.put(trial) for trial in trials]
        deterministic = tuning.pop("deterministic", True)
        float32 = GPU and dtype == torch.float32  # Small tiles only slow the interpreter.
        if not GPU:  # So do idle programs.
            tuning.setdefault("spare_programs", 4)

        def tuned(rows):
            return replace(tune(rows, this_card(), deterministic, float32), **tuning)

        self.buckets = Buckets(self.weights, self.kv_cache, bucket_sizes(320), 16, tuned)
        self.ops = CudaOps(self.weights, self.kv_cache, self.arena.memory, self.buckets)
        self.linear_ops = CudaLinear(tuned(1))

    def spans(self, *spans):
        """Each is (adapter index or None, first position, rows)."""
        return on_shuffled_pages(spans, self.adapters, self.kv_cache)

    @torch.inference_mode()
    def check(self, *spans, only=None):
        calls = [call for call in self.calls if only is None or call.op in only]
        assert calls
        selfcheck.check_kernels(calls, self.ops, self.kv_cache, self.spans(*spans))
