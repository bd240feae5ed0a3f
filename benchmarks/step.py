"""Time one decoder layer on the GPU, for batches like those of the workloads.

    python -m benchmarks.step [--shape NAME] [--kernels] [--weights FORMAT] [--fp8-kv]
                              [--no-deterministic] [--model-impl NAME] [SETTINGS ...]

Each SETTINGS, such as `tile_rows=32,gate_blocks=8`, is a line that overrides fields of the
kernels' `Tuning`. The layers far exceed the L2 cache.
"""

import argparse
import statistics
import tempfile
from array import array
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from benchmarks.make_model import shard_weights, write_json
from benchmarks.shapes import DEVICE, SHAPES, Shape
from engines.native.backends.cuda.buckets import Buckets
from engines.native.backends.cuda.card import Card, prefer_shared_memory
from engines.native.backends.cuda.compiling import try_cublas
from engines.native.backends.cuda.determinism import forbid_split_k
from engines.native.backends.cuda.graphs import GraphedDecoder
from engines.native.backends.cuda.ops import CudaOps
from engines.native.backends.cuda.tuning import tune
from engines.native.execution.batch import Inputs, Span
from engines.native.execution.kv_cache import KVCache, KVScales
from engines.native.execution.state_cache import BLOCK_TOKENS, StateCache
from engines.native.lora.arena import Arena
from engines.native.lora.packing import PackedAdapter, PlacedAdapter, pack
from engines.native.lora.trial import trial_adapter
from engines.native.models.config import ModelConfig, read_config
from engines.native.models.decoder import Decoder
from engines.native.models.families import choose_decoder
from engines.native.models.loader import load_model
from engines.native.models.transformers_decoder import TransformersDecoder, move_to_device
from engines.native.quantization.at_load import ToNf4
from engines.native.quantization.stored import StoredModule
from engines.native.scheduling.state_slots import StateSlots
from engines.native.weights.dense import LayOut, for_torch
from engines.native.weights.fp8 import BLOCK, FP8, BlockFp8Weight, Fp8Weight
from engines.native.weights.int4 import Int4Weight
from engines.native.weights.layers import Weights
from engines.native.weights.nibbles import pack_nibbles
from engines.native.weights.weight import Weight
from engines.protocol import EngineConfig

PAGE = 64
PAGES = 2048
MAX_LENGTH = 16384


def as_block_fp8(matrix: torch.Tensor) -> Weight:
    scale = matrix.abs().max().float() / 448
    scales = scale.expand(matrix.shape[0] // BLOCK, matrix.shape[1] // BLOCK).contiguous()
    return BlockFp8Weight((matrix.float() / scale).to(FP8), scales, matrix.dtype, True)


def as_int4(matrix: torch.Tensor) -> Weight:
    (outputs, inputs), scale = matrix.shape, matrix.std() / 3
    words = pack_nibbles((matrix / scale + 8).round().clamp(0, 15).byte())
    groups = matrix.new_tensor([float(scale), 8]).repeat(inputs // 128, outputs, 1)
    return Int4Weight(words, groups, inputs, 128, matrix.dtype)


def as_nf4(matrix: torch.Tensor) -> Weight:
    return ToNf4().read(StoredModule("random", {"weight": matrix}), matrix.device, matrix.dtype)


FORMATS: dict[str, LayOut] = {
    "bf16": for_torch,
    "fp8": partial(Fp8Weight.quantize, dtype=torch.bfloat16),
    "fp8-block": as_block_fp8,
    "int4": as_int4,
    "nf4": as_nf4,
}


def random_decoder(shape: Shape, model_impl: Any, lay_out: LayOut) -> tuple[ModelConfig, Decoder]:
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), shape.config())
        config = EngineConfig(model=folder, model_impl=model_impl)
        model = read_config(config)
    tensors = {}
    for shard in range(shape.num_hidden_layers + 2):
        tensors |= shard_weights(shard, shape)
    loaded, device = load_model(tensors, model, torch.bfloat16, print), torch.device(DEVICE)
    if family := choose_decoder(config, model):
        return model, family(loaded, model, device, torch.bfloat16, lay_out, MAX_LENGTH)
    experts = move_to_device(loaded, model, device)
    return model, TransformersDecoder(loaded, model, lay_out, MAX_LENGTH, experts)


def pack_adapter(base: Weights, rank: int) -> PackedAdapter:
    kinds = "linear", "experts"
    modules = [
        name
        for name, module in base.spec.modules.items()
        if module.kind in kinds and not module.router and name != base.spec.head
    ]
    return pack(trial_adapter(base.spec, modules, base.weight, rank=rank, strength=0.1), base)


def batches(adapters: dict[int, list[PlacedAdapter]]) -> dict[str, list[Span]]:
    """64 uniform draws from 32 adapters meet 28 of them."""

    def spans(
        shapes: list[tuple[int, int]], placed: list[PlacedAdapter] | list[None]
    ) -> list[Span]:
        made, page = [], 0
        for index, (start, count) in enumerate(shapes):
            pages = array("i", range(page, page := page + (start + count) // PAGE + 1))
            made.append(Span(start, count, pages, placed[index * len(placed) // len(shapes)]))
        return made

    decoding = [(512 + 2 * index, 1) for index in range(64)]
    prompts = [(0, 497) if index % 16 == 0 else pair for index, pair in enumerate(decoding)]
    ranks = [placed for same in adapters.values() for placed in same[:7]]
    shared = [
        Span(2080, 1, array("i", [*range(i // 8 * 32, i // 8 * 32 + 32), 256 + i]), ranks[7])
        for i in range(64)
    ]
    return {
        "1 base": spans(decoding[32:33], [None]),
        "1 lora": spans(decoding[32:33], adapters[16]),
        "64 base": spans(decoding, [None]),
        "64 lora": spans(decoding, adapters[16]),
        "64 ranks": spans(decoding, ranks),
        "64 fanout": shared,
        "2048 base": spans(prompts, [None]),
        "2048 lora": spans(prompts, adapters[16]),
        "2048 ranks": spans(prompts, ranks),
        "2048 long": spans([(7000, 2044), *[(16000, 1)] * 4], adapters[16][:5]),
        "8 long": spans([(16000, 1)] * 8, adapters[16][:8]),
        "1 of 64 long": spans([(16000, 1), *decoding[1:]], adapters[16]),
    }


class Rig:
    def __init__(
        self, shape: Shape, model_impl: str, weights: str, fp8_kv: bool, deterministic: bool
    ) -> None:
        model, self.model = random_decoder(shape, model_impl, FORMATS[weights])
        self.layers, self.deterministic = shape.num_hidden_layers, deterministic
        self.weights, like = self.model.weights, self.model.weights.embedding
        recurrent = None
        if model.trace.delta_nets:
            recurrent = StateCache(list(model.trace.delta_nets.values()), like, 64, BLOCK_TOKENS)
            for tensor in *recurrent.histories, *recurrent.pending, *recurrent.states:
                tensor.normal_()
        scales: KVScales | None = {} if fp8_kv else None
        self.kv_cache = KVCache(
            model.trace.attentions, like, PAGES, PAGE, MAX_LENGTH, scales, recurrent
        )
        for cache in self.kv_cache.layers.values():
            cache.copy_(torch.randn_like(cache, dtype=like.dtype))
        self.inputs = replace(Inputs.zeros(2048, like), embedded=like[:2048])
        counts = {8: 7, 16: 28, 32: 7, 64: 7}
        packed = {rank: pack_adapter(self.weights, rank) for rank in counts}
        self.arena = Arena(self.weights, sum(packed[r].nbytes * (counts[r] + 1) for r in counts))
        placed = {r: [self.arena.put(packed[r]) for _ in range(counts[r])] for r in counts}
        self.batches = batches(placed)
        for spans in self.batches.values() if recurrent else ():
            spans[:] = (structs.replace(s, state=StateSlots(i, i)) for i, s in enumerate(spans))

    def decoder(self, settings: str, sizes: tuple[int, ...] = (1, 8, 64, 2048)) -> GraphedDecoder:
        pairs = (pair.split("=") for pair in settings.split(",") if pair)
        changes = {name: int(value) for name, value in pairs}
        usual = partial(tune, card=Card.current(), deterministic=self.deterministic)
        buckets = Buckets(
            self.weights,
            self.kv_cache,
            list(sizes),
            256,
            lambda rows: replace(usual(rows), **changes),
        )
        ops = CudaOps(self.weights, self.kv_cache, self.arena.memory, buckets)
        try_cublas(ops, self.weights)
        decoder = GraphedDecoder(self.model, ops)
        decoder.capture()
        return decoder

    def run(self, decoder: GraphedDecoder, spans: list[Span]) -> torch.Tensor:
        return decoder(self.inputs.first_rows(sum(span.count for span in spans)), spans)

    def microseconds(self, decoder: GraphedDecoder, spans: list[Span]) -> float:
        """For one layer: the median of steps that are queued back to back."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
        for event in events:
            self.run(decoder, spans)
            event.record()
        torch.cuda.synchronize()
        steps = [first.elapsed_time(second) for first, second in zip(events[2:], events[3:])]  # noqa: B905, RUF007
        return 1000 * statistics.median(steps) / self.layers

    def kernels(self, decoder: GraphedDecoder, spans: list[Span]) -> str:
        """Microseconds a layer in each kernel. Those on the side stream overlap the rest."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(3):
                self.run(decoder, spans)
            torch.cuda.synchronize()
        each = 3 * self.layers
        times = [(e.device_time_total / each, e.key[:32]) for e in profile.key_averages()]
        return ", ".join(f"{name} {time:.1f}" for time, name in sorted(times)[::-1] if time > 0.6)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=[""])
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--kernels", action="store_true", help="also profile each batch")
    parser.add_argument("--model-impl", choices=["fused", "transformers"], default="fused")
    parser.add_argument("--weights", choices=FORMATS, default="bf16")
    parser.add_argument("--fp8-kv", action="store_true")
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    prefer_shared_memory()
    if options.deterministic:
        forbid_split_k()
    shape = replace(SHAPES[options.shape], num_hidden_layers=options.layers, vocab_size=4096)
    rig = Rig(shape, options.model_impl, options.weights, options.fp8_kv, options.deterministic)
    print(*(f"{name:>12}" for name in rig.batches), "difference from the first")
    first = None
    for settings in options.settings:
        decoder = rig.decoder(settings)
        outputs = torch.cat([rig.run(decoder, spans).float() for spans in rig.batches.values()])
        first = outputs if first is None else first
        times = [rig.microseconds(decoder, spans) for spans in rig.batches.values()]
        difference = ((outputs - first).norm(dim=1) / first.norm(dim=1)).max()
        print(*(f"{time:12.1f}" for time in times), f"{difference:.3f}", settings, flush=True)
        for name, spans in rig.batches.items() if options.kernels else ():
            print(f"{name}: {rig.kernels(decoder, spans)}")


if __name__ == "__main__":
    main()
