"""At every start, the transformers decoder proves itself against transformers' own forward pass.

Two short sequences, one on the base model and one with a random adapter, first run the ordinary
way. Then they run through the engine, packed together and in uneven chunks. A family that keeps
state that we do not know of, or mixes positions in some other way, gives different logits.
"""

import math
from array import array
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from engines.native.execution.batch import Span
from engines.native.execution.kv_cache import KVScales
from engines.native.execution.runner import ModelRunner
from engines.native.lora.packing import PlacedAdapter
from engines.native.lora.trial import trial_adapter
from engines.native.memory import Budgets
from engines.native.models.config import ModelConfig
from engines.native.models.errors import UnsupportedModelError
from engines.native.models.quantized_linear import QuantizedLinear
from engines.native.proof_hooks import applied, in_float32, lent, rounding_cache
from engines.native.scheduling.state_slots import NO_SLOT, StateSlots
from engines.native.weights.experts import Experts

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
                    changes.enter_context(lent(one, updates, loaded))
                if adapted:
                    changes.enter_context(applied(self.adapter, spec, loaded))
                expected = rounded = run().logits[0]
                if fp8_scales is not None:
                    cache = rounding_cache(fp8_scales)
                    rounded = run(use_cache=True, past_key_values=cache).logits[0]
                if embedding.dtype != torch.float32:
                    changes.enter_context(in_float32(loaded))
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
