"""At every start, the transformers decoder proves itself against transformers' own forward pass.

Two short sequences, one on the base model and one with a random adapter, first run the ordinary
way. Then they run through the engine, packed together and in uneven chunks. A family that keeps
state that we do not know of, or mixes positions in some other way, gives different logits.
"""

import math
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from adapters.adapter import Adapter, LowRank
from adapters.spec import DOWN, GATE_UP, ModelSpec
from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVScales
from engines.native.execution.runner import ModelRunner
from engines.native.lora.packing import PlacedAdapter
from engines.native.lora.trial import trial_adapter
from engines.native.memory import Budgets
from engines.native.models.config import ModelConfig
from engines.native.models.errors import UnsupportedModelError
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.models.router import redirect_projection
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from engines.native.weights.experts import Experts
from engines.native.weights.fp8 import FP8, FP8_MAX

_LENGTHS = (24, 19)
_CHUNKS = (5, 1, 9, 3, 1)
_PAGES_EACH = 2
PROOF_PAGES = _PAGES_EACH * len(_LENGTHS)
"""The KV cache needs this many pages in each group for the proof, however small its budget."""
_TOLERANCE = 2e-3
_ROUNDING_FACTOR = 4
"""Beyond the tolerance, we may be this many times as far from float32 as transformers is."""
_USUAL_ROUNDING = 8
"""Trained models' logits are typically off by about this many times their dtype's eps."""


@dataclass(frozen=True)
class _Case:
    tokens: list[int]
    adapted: bool
    expected: Tensor
    """The logits that transformers computes from the same weights in float32."""
    rounding: float
    """The error of transformers' own logits in the served dtype.

    It includes the rounding of activations and of the KV cache to FP8, if the engine does those.
    """


class Proof:
    def __init__(
        self,
        loaded: Any,
        experts: list[Experts],
        model: ModelConfig,
        budgets: Budgets,
        fp8_scales: KVScales | None = None,
    ) -> None:
        """Compute the right answers. `loaded` is transformers' model, on its device, unchanged.

        `fp8_scales` are those of the engine's KV cache, if that holds FP8.
        """
        self._model, self._budgets = model, budgets
        spec, embedding = model.spec, loaded.get_submodule(model.spec.embedding).weight
        of_experts = {module: one for one in experts for module in one.modules}

        def weight_of(name: str) -> Tensor:
            if name in of_experts:
                return of_experts[name].matrix(name.rpartition(".")[2], 0)
            source = loaded.get_submodule(name)
            if isinstance(source, QuantizedLinear):
                return source.matrix.dequantize()
            weight: Tensor = source.weight
            module = spec.modules[name]
            return weight.T if module.kind == "linear" and module.transposed else weight

        self.adapter = trial_adapter(
            spec, spec.modules, weight_of, rank=2, strength=0.1, norms=True
        )
        generator = torch.Generator().manual_seed(0)
        self._cases = []
        for length, adapted in zip(_LENGTHS, (False, True), strict=True):
            # The lowest and the highest ids are often special, such as an image's placeholder.
            size = 1, min(length, budgets.max_length)
            tokens = torch.randint(spec.vocab // 8, spec.vocab // 2, size, generator=generator)
            run = partial(loaded, input_ids=tokens.to(embedding.device), use_cache=False)
            with ExitStack() as changes:
                updates = self.adapter.low_rank if adapted else {}
                for one in experts:
                    changes.enter_context(_lent(one, updates, loaded))
                if adapted:
                    changes.enter_context(_applied(self.adapter, spec, loaded))
                expected = rounded = run().logits[0]
                if fp8_scales is not None:
                    cache = _rounding_cache(fp8_scales)
                    rounded = run(use_cache=True, past_key_values=cache).logits[0]
                if embedding.dtype != torch.float32:
                    changes.enter_context(_in_float32(loaded))
                    expected = run().logits[0]
            rounding = self._error(rounded, expected)
            if not math.isfinite(rounding):
                # transformers' attention scores can overflow float16, where ours are float32.
                rounding = _USUAL_ROUNDING * torch.finfo(embedding.dtype).eps
            self._cases.append(_Case(tokens[0].tolist(), adapted, expected, rounding))

    def check(self, runner: ModelRunner, adapter: PlacedAdapter) -> None:
        """Refuse the model unless the engine gives the right answers. This overwrites KV pages."""
        for case, found in zip(self._cases, self._run(runner, adapter), strict=True):
            model_type = self._model.spec.model_type
            if not (found.isfinite().all() and case.expected.isfinite().all()):
                remedy = "Try --dtype bfloat16 or float32, and check that its weights are intact."
                raise UnsupportedModelError(model_type, "its logits are not finite", remedy)
            error = self._error(found, case.expected)
            if not error <= _TOLERANCE + _ROUNDING_FACTOR * case.rounding:
                raise UnsupportedModelError(
                    model_type,
                    f"in packed and chunked batches its logits "
                    f"{'with' if case.adapted else 'without'} an adapter disagree with "
                    f"transformers' own forward pass (a relative error of {error:.2g})",
                )

    def _run(self, runner: ModelRunner, adapter: PlacedAdapter) -> list[Tensor]:
        budgets, boundary = self._budgets, self._model.rope_boundary
        logits: list[list[Tensor]] = [[] for _ in self._cases]
        done, chunks = [0] * len(self._cases), cycle(_CHUNKS)
        while True:
            tokens: list[int] = []
            spans: dict[int, Span] = {}
            for index, case in enumerate(self._cases):
                chunk = case.tokens[done[index] :][: next(chunks)]
                chunk = chunk[: budgets.max_tokens - len(tokens)]
                if not chunk or len(spans) == budgets.max_sequences:
                    continue
                tokens += chunk
                used = -(-(done[index] + len(chunk)) // budgets.page_size)
                first, groups = _PAGES_EACH * index, budgets.kv_layout.groups
                pages = array("i", range(first * groups, (first + used) * groups))
                long_rope = boundary is not None and len(case.tokens) > boundary
                own = adapter if case.adapted else None
                state = None
                if self._model.trace.delta_nets:
                    state = StateSlots(index if done[index] else NO_SLOT, index)
                spans[index] = Span(done[index], len(chunk), pages, own, long_rope, state)
                done[index] += len(chunk)
            if not spans:
                return [torch.cat(parts) for parts in logits]
            rows = runner.logits_of_every_row(tokens, list(spans.values()))
            parts = rows.split([span.count for span in spans.values()])
            for index, part in zip(spans, parts, strict=True):
                logits[index].append(part)

    def _error(self, found: Tensor, expected: Tensor) -> float:
        """Return the typical relative error of a row. A shift of a whole row changes no answer."""
        found, expected = (rows - rows.mean(1, keepdim=True) for rows in (found.float(), expected))
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        # Rounding can send a token to another expert, which changes a few rows a lot.
        return float(errors.median() if self._model.spec.experts else errors.mean())


def _rounding_cache(scales: KVScales) -> Any:
    """Return a cache for one forward pass, which hands back keys and values rounded to FP8."""

    def rounded(x: Tensor, scale: float) -> Tensor:
        return ((x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale).to(x.dtype)

    def update(keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        key_scale, value_scale = scales.get(layer_idx, (1.0, 1.0))
        return rounded(keys, key_scale), rounded(values, value_scale)

    cache = DynamicCache()
    cache.update = update
    return cache


@contextmanager
def _applied(adapter: Adapter, spec: ModelSpec, loaded: nn.Module) -> Iterator[None]:
    """Apply all but the experts' updates, with hooks which share no code with the engine's ops."""

    def add_delta(update: LowRank, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        a, b = update.a.to(y), update.b.to(y)
        if isinstance(module, nn.Embedding):
            shrunk = a.T[args[0]] * getattr(module, "embed_scale", 1.0)
        else:
            shrunk = args[0] @ a.T
        return y + update.scale * (shrunk @ b.T)

    def project(update: LowRank, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight + update.scale * update.b.to(x) @ update.a.to(x), bias)

    with ExitStack() as undo:
        for name, update in adapter.low_rank.items():
            if spec.modules[name].router:
                router = loaded.get_submodule(name)
                undo.callback(setattr, router, "forward", router.forward)
                redirect_projection(router, partial(project, update))
            elif spec.modules[name].kind != "experts":
                hook = partial(add_delta, update)
                undo.enter_context(loaded.get_submodule(name).register_forward_hook(hook))
        for name, trained in adapter.replaced.items():
            parameter = loaded.get_parameter(name)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = trained.to(parameter)
        yield


@contextmanager
def _lent(experts: Experts, updates: Mapping[str, LowRank], loaded: nn.Module) -> Iterator[None]:
    """Give transformers' own experts their weights, with any updates merged, while they run."""
    module, count = loaded.get_submodule(experts.module), experts.sizes.count
    gate_up, down = module.get_parameter(GATE_UP), module.get_parameter(DOWN)
    forward, empty = module.forward, gate_up.data

    def lending(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        for parameter, weight in (gate_up, experts.gate_up), (down, experts.down):
            parameter.data = weight.dequantize().to(x.dtype, copy=True).unflatten(0, (count, -1))
        stacks = *gate_up.data.chunk(2, dim=1), down.data
        for name, stack in zip(experts.modules, stacks, strict=True):
            if update := updates.get(name):
                stack.baddbmm_(update.b.to(x), update.a.to(x), alpha=update.scale)
        try:
            return forward(x, *args, **kwargs)
        finally:
            gate_up.data = down.data = empty

    module.forward = lending
    try:
        yield
    finally:
        module.forward = forward


@contextmanager
def _in_float32(loaded: nn.Module) -> Iterator[None]:
    """Compute in float32, widening the weights of only the module that is running."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(module: nn.Module, _: object) -> None:
        for parameter in module.parameters(recurse=False):
            narrow[parameter] = parameter.data
            parameter.data = parameter.data.float()

    def restore(module: nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = narrow.pop(parameter)

    def widen_output(_: nn.Module, __: object, rows: Tensor) -> Tensor:
        return rows.float()

    with ExitStack() as hooks:
        for module in loaded.modules():
            if isinstance(module, nn.Embedding):  # Only a few rows of its large table are read.
                hooks.enter_context(module.register_forward_hook(widen_output, prepend=True))
            else:
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(restore))
        yield
